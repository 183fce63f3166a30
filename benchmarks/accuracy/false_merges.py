"""Track scenes that share no people as a single site, and print the sighting time of identities that span scenes."""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from app.bootstrap import load_models
from app.settings import Settings
from benchmarks.accuracy.identification_accuracy import track_sources
from runtime.process_setup import configure_environment
from tracking.video.source_discovery import find_sources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene_directories", type=Path, nargs="+", help="directories of video files")
    options = parser.parse_args()
    configure_environment()
    sources = [
        replace(source, camera=f"{directory.name}/{source.camera}")
        for directory in options.scene_directories
        for source in find_sources([str(directory)])
    ]
    _, sightings = track_sources(sources, load_models(Settings()), {})
    milliseconds: dict[int, Counter[str]] = defaultdict(Counter)  # By identity id and scene name.
    for sighting in sightings:
        scene_name = sighting.camera.partition("/")[0]
        milliseconds[sighting.identity_id][scene_name] += round(1000 * (sighting.end - sighting.start))
    total_time = sum(scene_times.total() for scene_times in milliseconds.values())
    spanning_time = sum(scene_times.total() for scene_times in milliseconds.values() if len(scene_times) > 1)
    print(f"Sighting time in identities that span scenes: {spanning_time / total_time:.1%}")


if __name__ == "__main__":
    main()
