"""Measure the rates of correct and wrong names on a labeled multi-camera scene.

In each round, half of the people are registered from a few crops of one camera, and the other cameras are tracked.
SCENE_DIRECTORY contains <camera>.mp4 and <camera>.txt (frame,id,x,y,w,h,counted).
"""

import argparse
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.optimize import linear_sum_assignment

from app.bootstrap import load_models, open_gallery
from app.services.identity_service import IdentityService
from app.settings import Settings
from gallery.records import NO_FILTER, Sighting
from gallery.repositories.people.sightings import iterate_sighting_batches
from runtime.common.boxes import compute_iou
from runtime.common.images import crop_image
from runtime.common.records import Crop
from runtime.process_setup import configure_environment
from tracking.association.associator import IdentityAssociator
from tracking.engines.offline import CameraResults, ResultChunk, process_sources, store_chunks
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.pipeline import Pipeline
from tracking.single_camera.sighting_builder import Observation, make_crop
from tracking.video.source_discovery import Source, find_sources

MIN_IOU = 0.3

LabeledObservation = tuple[int, Observation]  # The ground-truth person id, and the tracked box.


def match_labels(results: CameraResults, label_path: Path) -> list[LabeledObservation]:
    """Match tracked boxes one-to-one with the ground-truth boxes of each frame.

    Boxes that match an uncounted label are omitted, since the ids of such labels are not person ids.
    """
    rows = np.loadtxt(label_path, delimiter=",")
    matches = []
    for timestamp, group in groupby(results.observations, lambda observation: observation.time):
        observations = list(group)
        frame_number = np.searchsorted(results.times, timestamp) + 1
        frame_rows = rows[rows[:, 0] == frame_number]
        label_boxes = np.c_[frame_rows[:, 2:4], frame_rows[:, 2:4] + frame_rows[:, 4:6]]
        iou = compute_iou(np.stack([observation.box for observation in observations]), label_boxes)
        for observation_index, label_index in zip(*linear_sum_assignment(iou, maximize=True), strict=True):
            person_id = int(frame_rows[label_index, 1])
            is_counted = frame_rows[label_index, 6]
            if iou[observation_index, label_index] >= MIN_IOU and is_counted:
                matches.append((person_id, observations[observation_index]))
    return matches


def extract_enrollment_crops(
    source: Source, labeled_observations: Sequence[LabeledObservation], models: ModelBundle, crop_count: int
) -> dict[int, list[Crop]]:
    """Split each person's observations into `crop_count` segments, and crop the most confident box of each."""
    observations_by_person = defaultdict(list)
    for person_id, observation in labeled_observations:
        observations_by_person[person_id].append(observation)
    boxes_by_time = defaultdict(list)
    for person_id, observations in observations_by_person.items():
        for indices in np.array_split(np.arange(len(observations)), min(crop_count, len(observations))):
            best_observation = max((observations[index] for index in indices), key=lambda item: item.box[4])
            boxes_by_time[best_observation.time].append((person_id, best_observation.box))
    crops_by_person = defaultdict(list)
    for frame in source.read_frames(0):
        for person_id, box in boxes_by_time.get(frame.time, ()):
            image = crop_image(frame.to_image(), box)
            crops_by_person[person_id].append(make_crop(0, image, models.embedder.embed([image])[0]))
    return dict(crops_by_person)


def associate_chunks(
    chunks: Iterable[ResultChunk], cameras: Collection[str], models: ModelBundle, enrollments: Mapping[str, list[Crop]]
) -> tuple[dict[str, CameraResults], list[Sighting]]:
    """Register `enrollments` by name in a temporary gallery, and store `chunks`. Return the boxes and sightings."""
    with TemporaryDirectory() as directory, open_gallery(Path(directory), models.embedder) as gallery:
        associator = IdentityAssociator(gallery, models.thresholds)
        identity_service = IdentityService(gallery, associator, models)
        for name, crops in enrollments.items():
            identity_service.register_identity(crops, allow_duplicate=True, name=name)
        results = store_chunks(associator, cameras, chunks)
        with gallery.read_transaction() as connection:
            return results, list(chain.from_iterable(iterate_sighting_batches(connection, NO_FILTER)))


def track_sources(
    sources: Sequence[Source], models: ModelBundle, enrollments: Mapping[str, list[Crop]]
) -> tuple[dict[str, CameraResults], list[Sighting]]:
    """Register `enrollments` by name, and track `sources`. Return the boxes by camera, and the sightings."""
    start_times = {source.camera: 0.0 for source in sources}
    chunks = process_sources(Pipeline(models), sources, start_times, Settings().max_fps, threading.Event())
    return associate_chunks(chunks, start_times, models, enrollments)


def count_named_boxes(
    scene_directory: Path, sources: Sequence[Source], models: ModelBundle, enrollments: Mapping[str, list[Crop]]
) -> Counter[str]:
    """Track `sources`, and count the labeled boxes: "all", "registered", "correct" and "wrong"."""
    results, sightings = track_sources(sources, models, enrollments)
    names_by_key = {sighting.key: sighting.name for sighting in sightings}
    counts: Counter[str] = Counter()
    for camera, camera_results in results.items():
        for person_id, observation in match_labels(camera_results, scene_directory / f"{camera}.txt"):
            if observation.key in names_by_key:
                name = names_by_key[observation.key]
                expected_name = str(person_id)
                counts["all"] += 1
                counts["registered"] += expected_name in enrollments
                counts["correct"] += name == expected_name
                counts["wrong"] += name not in (None, expected_name)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene_directory", type=Path)
    parser.add_argument("--photos", dest="crop_count", type=int, default=3, help="enrollment crops per person")
    options = parser.parse_args()
    configure_environment()
    models = load_models(Settings())
    sources = find_sources([str(options.scene_directory)])
    results, _ = track_sources(sources, models, {})
    counts: Counter[str] = Counter()
    for source in sources:
        labeled_observations = match_labels(results[source.camera], options.scene_directory / f"{source.camera}.txt")
        crops = extract_enrollment_crops(source, labeled_observations, models, options.crop_count)
        other_sources = [other_source for other_source in sources if other_source != source]
        for parity in (0, 1):
            enrollments = {str(person_id): crops[person_id] for person_id in sorted(crops)[parity::2]}
            counts += count_named_boxes(options.scene_directory, other_sources, models, enrollments)
    print(f"Registered people's sighting time with the correct name: {counts['correct'] / counts['registered']:.1%}")
    print(f"All sighting time with a wrong name: {counts['wrong'] / counts['all']:.1%}")
    print(f"Named time with a wrong name: {counts['wrong'] / max(1, counts['wrong'] + counts['correct']):.1%}")


if __name__ == "__main__":
    main()
