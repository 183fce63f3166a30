"""Replay labeled scenes through association, and print identity, separation and naming accuracy as one table.

SCENES_DIRECTORY holds a directory for each scene. The first run tracks each scene and caches the result, keyed by the
weights; later runs take seconds. The replay uses the product's associator and a temporary gallery.

- Revised IDF1 is that of `crosscam track`, and first-announced IDF1 that of `crosscam track --ids announced`.
- For names, half of the people are registered from three crops of one camera, and the other cameras are replayed.
  This is repeated for every camera and both halves.
- "Strangers named" repeats those rounds without the registered people's sightings, so that every name is wrong.
- The mixed site runs scenes with disjoint people concurrently. Misassigned time is in an identity whose majority is
  from another scene. Spanning time is the total time of the identities that have any misassigned time.
"""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import numpy as np

from app.bootstrap import load_models
from app.services import ingest_loop
from app.settings import Settings
from benchmarks.accuracy.identification_accuracy import associate_chunks
from benchmarks.accuracy.scene_cache import Scene, load_scene
from runtime.process_setup import configure_environment
from tracking.engines import offline
from tracking.engines.offline import ResultChunk
from tracking.evaluation.metrics import evaluate_tracking
from tracking.evaluation.mot_format import IdMode, build_mot_rows
from tracking.pipeline.model_bundle import ModelBundle

LOOSE_SCENE_PREFIXES = ("terrace", "wisenet", "caviar")  # Their ground-truth boxes are loose.
LOOSE_IOU = 0.3
DEFAULT_IOU = 0.5
MAX_REGISTERED_FRACTION = 0.2  # Of the boxes of a sighting that counts as a stranger's.
NAMING_SCENES = ("terrace", "wisenet-5", "pets09-multi")
MIXED_SCENES = ("terrace", "pets09-multi", "wisenet-5", "mot16-09")


def merge_chunks(
    chunks: Iterable[ResultChunk], flush_interval_seconds: float, cameras: Mapping[str, str]
) -> list[ResultChunk]:
    """Merge the chunks of each `flush_interval_seconds`. `cameras` maps the selected cameras to their new names."""
    merged_chunks: dict[int, ResultChunk] = defaultdict(ResultChunk)
    for chunk in chunks:
        merged_chunk = merged_chunks[math.floor(chunk.end / flush_interval_seconds)]
        merged_chunk.end = chunk.end
        for camera in chunk.camera_results.keys() & cameras.keys():
            merged_chunk.camera_results[cameras[camera]].extend(chunk.camera_results[camera])
        selected_updates = [update for update in chunk.updates if update.camera in cameras]
        latest_updates = {update.key: update for update in merged_chunk.updates}
        latest_updates |= {update.key: replace(update, camera=cameras[update.camera]) for update in selected_updates}
        merged_chunk.updates = list(latest_updates.values())
    return list(merged_chunks.values())


def score_identities(scene: Scene, models: ModelBundle, id_mode: IdMode) -> dict[str, float]:
    writer = ingest_loop if id_mode == "announced" else offline
    flush_interval_seconds = writer.FLUSH_INTERVAL_SECONDS
    chunks = merge_chunks(scene.chunks, flush_interval_seconds, {camera: camera for camera in scene.labels})
    results, sightings = associate_chunks(chunks, scene.labels, models, {})
    with TemporaryDirectory() as directory:
        for camera, camera_results in results.items():
            rows = build_mot_rows(camera_results, sightings, id_mode)
            np.savetxt(Path(directory, f"{camera}.txt"), rows, "%d,%d,%.1f,%.1f,%.1f,%.1f,%.2f")
        min_iou = LOOSE_IOU if scene.directory.name.startswith(LOOSE_SCENE_PREFIXES) else DEFAULT_IOU
        return evaluate_tracking(scene.directory, Path(directory), min_iou)


def score_names(scene: Scene, models: ModelBundle) -> tuple[float, float]:
    """Return the fraction of registered people's time with the correct name, and of named time with a wrong one."""
    counts: Counter[str] = Counter()
    for enrollment_camera, crops in scene.enrollment_crops.items():
        cameras = {camera: camera for camera in scene.labels if camera != enrollment_camera}
        chunks = merge_chunks(scene.chunks, offline.FLUSH_INTERVAL_SECONDS, cameras)
        for parity in (0, 1):
            enrollments = {str(person): crops[person] for person in sorted(crops)[parity::2]}
            _, sightings = associate_chunks(chunks, cameras, models, enrollments)
            names = {sighting.key: sighting.name for sighting in sightings}
            labels = [(person, key) for camera in cameras for person, key in scene.labels[camera] if key in names]
            for person, key in labels:
                counts["registered"] += str(person) in enrollments
                counts["named"] += names[key] is not None
                counts["correct"] += names[key] == str(person)
    return counts["correct"] / counts["registered"], (counts["named"] - counts["correct"]) / max(1, counts["named"])


def score_absent_names(scene: Scene, models: ModelBundle) -> float:
    """Return the fraction of unregistered people's time that has a name, when no registered person is on the site."""
    counts: Counter[str] = Counter()
    for enrollment_camera, crops in scene.enrollment_crops.items():
        cameras = {camera: camera for camera in scene.labels if camera != enrollment_camera}
        chunks = merge_chunks(scene.chunks, offline.FLUSH_INTERVAL_SECONDS, cameras)
        people_by_key: dict[str, Counter[int]] = defaultdict(Counter)
        for camera in cameras:
            for person, key in scene.labels[camera]:
                people_by_key[key][person] += 1
        for parity in (0, 1):
            registered_people = sorted(crops)[parity::2]
            stranger_keys = {
                key
                for key, people in people_by_key.items()
                if sum(people[person] for person in registered_people) <= MAX_REGISTERED_FRACTION * people.total()
            }
            stranger_chunks = [
                replace(chunk, updates=[update for update in chunk.updates if update.key in stranger_keys])
                for chunk in chunks
            ]
            enrollments = {str(person): crops[person] for person in registered_people}
            _, sightings = associate_chunks(stranger_chunks, cameras, models, enrollments)
            for sighting in sightings:
                counts["named" if sighting.name else "unnamed"] += people_by_key[sighting.key].total()
    return counts["named"] / counts.total()


def score_mixed_site(scenes: Sequence[Scene], models: ModelBundle) -> tuple[float, float]:
    """Return the fractions of sighting time that are misassigned and spanning."""
    chunks = []
    all_cameras: dict[str, str] = {}
    for scene in scenes:
        cameras = {camera: f"{scene.directory.name}/{camera}" for camera in scene.labels}
        chunks += merge_chunks(scene.chunks, offline.FLUSH_INTERVAL_SECONDS, cameras)
        all_cameras |= {camera: camera for camera in cameras.values()}
    chunks = merge_chunks(sorted(chunks, key=lambda chunk: chunk.end), offline.FLUSH_INTERVAL_SECONDS, all_cameras)
    seconds: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    _, sightings = associate_chunks(chunks, all_cameras, models, {})
    for sighting in sightings:
        seconds[sighting.identity_id][sighting.camera.partition("/")[0]] += sighting.end - sighting.start
    durations = [list(scene_seconds.values()) for scene_seconds in seconds.values()]
    total_seconds = sum(map(sum, durations))
    misassigned_seconds = total_seconds - sum(map(max, durations))
    spanning_seconds = sum(sum(parts) for parts in durations if len(parts) > 1)
    return misassigned_seconds / total_seconds, spanning_seconds / total_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes_directory", type=Path)
    parser.add_argument("scenes", nargs="*", help="all by default")
    parser.add_argument("--cache", type=Path, default=Path(gettempdir(), "crosscam-scene-cache"))
    parser.add_argument("--skip-names", action="store_true")
    options = parser.parse_args()
    configure_environment()
    models = load_models(Settings())
    scene_names = options.scenes or sorted(path.name for path in options.scenes_directory.iterdir() if path.is_dir())
    print(
        "| Scene | IDF1 | First announced | Identities / people | Correctly named | Wrong, of named | Strangers named |"
    )
    print("|---" * 7 + "|")
    scenes = {}
    for name in scene_names:
        scene = load_scene(options.scenes_directory / name, models, options.cache)
        scenes[name] = scene
        is_multi_camera = len(scene.labels) > 1
        scores = score_identities(scene, models, "global" if is_multi_camera else "camera")
        announced_idf1 = score_identities(scene, models, "announced")["IDF1"] if is_multi_camera else ""
        name_cells = ["", "", ""]
        if name in NAMING_SCENES and not options.skip_names:
            fractions = [*score_names(scene, models), score_absent_names(scene, models)]
            name_cells = [f"{fraction:.1%}" for fraction in fractions]
        cells = [name, scores["IDF1"], announced_idf1, f"{scores['ids']} / {scores['people']}", *name_cells]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    if scenes.keys() >= set(MIXED_SCENES):
        misassigned_fraction, spanning_fraction = score_mixed_site([scenes[name] for name in MIXED_SCENES], models)
        print(f"\n{', '.join(MIXED_SCENES)} as a single site:")
        print(f"{misassigned_fraction:.1%} misassigned, {spanning_fraction:.1%} spanning")


if __name__ == "__main__":
    main()
