"""Replay Market-1501's test people as the visitors of a month, and measure naming accuracy and write latency.

Each morning, 20 of the day's visitors are registered from a query image. A visitor arrives at a random time in a
10-hour day, and passes their cameras at one-minute intervals. A sighting consists of the visitor's gallery images
from one camera. The camera of the enrollment image is excluded.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from app.bootstrap import load_models, open_gallery
from app.services.identity_service import IdentityService
from app.settings import load_settings
from gallery.gallery import Gallery
from gallery.records import SightingFilter
from gallery.repositories.people import sightings
from reid.datasets.loaders import ReidDatasetConfig, Sample, read_test_splits
from runtime.common.embeddings import l2_normalize
from runtime.common.records import Crop, SightingUpdate
from runtime.common.types import FloatArray
from runtime.process_setup import configure_environment
from tracking.association.associator import IdentityAssociator
from tracking.pipeline.model_bundle import ModelBundle

DAY_COUNT = 30
SECONDS_PER_DAY = 86_400
ARRIVAL_WINDOW_SECONDS = 10 * 3600
REGISTRATIONS_PER_DAY = 20
REPORTED_DAY_RANGES = ((1, 30), (1, 1), (1, 10), (21, 30), (30, 30))

GroupedEmbeddings = dict[str, dict[str, list[FloatArray]]]  # By person and camera.


class DailyResult(NamedTuple):
    registered_sighting_count: int
    correct_name_count: int
    wrong_name_count: int
    milliseconds_per_write: float


def embed_samples(samples: Sequence[Sample], models: ModelBundle) -> GroupedEmbeddings:
    samples = [sample for sample in samples if sample.person != "0"]  # Person 0 labels the distractors.
    embeddings = models.embedder.embed_files([sample.path for sample in samples])
    grouped_embeddings: GroupedEmbeddings = defaultdict(lambda: defaultdict(list))
    for sample, embedding in zip(samples, embeddings, strict=True):
        grouped_embeddings[sample.person][sample.camera].append(embedding)
    return grouped_embeddings


def make_sighting_update(key: str, camera: str, start: float, embeddings: list[FloatArray]) -> SightingUpdate:
    crops = tuple(Crop(start, b"", embedding) for embedding in embeddings[:8])
    mean_embedding = l2_normalize(np.sum(embeddings, 0))
    return SightingUpdate(key, camera, start, start + 8, False, mean_embedding, 4, crops, b"")


def replay_days(
    gallery: Gallery,
    models: ModelBundle,
    query_embeddings: GroupedEmbeddings,
    gallery_embeddings: GroupedEmbeddings,
    visitors_per_day: int,
) -> Iterator[DailyResult]:
    associator = IdentityAssociator(gallery, models.thresholds)
    identity_service = IdentityService(gallery, associator, models)
    rng = np.random.default_rng(0)
    people = rng.permutation(sorted(query_embeddings)).tolist()
    for day in range(DAY_COUNT):
        day_start = day * SECONDS_PER_DAY
        updates = []
        registered_sighting_count = 0
        for visitor_index in range(visitors_per_day):
            person = people[(day * visitors_per_day + visitor_index) % len(people)]
            cameras = set(gallery_embeddings[person])
            if visitor_index < REGISTRATIONS_PER_DAY:
                enrollment_camera = rng.choice(sorted(query_embeddings[person]))
                enrollment_crop = Crop(day_start, b"", query_embeddings[person][enrollment_camera][0])
                identity_service.register_identity([enrollment_crop], allow_duplicate=True, name=person)
                cameras.discard(enrollment_camera)
                registered_sighting_count += len(cameras)
            arrival_time = day_start + rng.uniform(0, ARRIVAL_WINDOW_SECONDS)
            for camera_index, camera in enumerate(rng.permutation(sorted(cameras)).tolist()):
                key = f"{person} {camera} {day}"
                start = arrival_time + 60 * camera_index
                updates.append(make_sighting_update(key, camera, start, gallery_embeddings[person][camera]))
        start_time = time.perf_counter()
        for update in sorted(updates, key=lambda update: update.start):
            associator.store_updates([update])
        milliseconds_per_write = 1000 * (time.perf_counter() - start_time) / len(updates)
        with gallery.read_transaction() as connection:
            day_sightings = sightings.list_recent_sightings(connection, SightingFilter(since=day_start), len(updates))
        is_correct = [sighting.name == sighting.key.split()[0] for sighting in day_sightings if sighting.name]
        yield DailyResult(registered_sighting_count, sum(is_correct), is_correct.count(False), milliseconds_per_write)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market_directory", type=Path)
    parser.add_argument("visitor_counts", type=int, nargs="*", default=[25, 100], help="per day; above 25, they repeat")
    options = parser.parse_args()
    configure_environment()
    models = load_models(load_settings(None))
    dataset = ReidDatasetConfig(layout="market1501", directory=options.market_directory)
    query_samples, gallery_samples = read_test_splits(dataset)
    query_embeddings = embed_samples(query_samples, models)
    gallery_embeddings = embed_samples(gallery_samples, models)
    print("| Visitors per day | Days | Correctly named | Wrong, of named | ms per write |")
    print("|---" * 5 + "|")
    for visitor_count in options.visitor_counts:
        with TemporaryDirectory() as directory, open_gallery(Path(directory), models.embedder) as gallery:
            results = list(replay_days(gallery, models, query_embeddings, gallery_embeddings, visitor_count))
        for first_day, last_day in REPORTED_DAY_RANGES:
            registered, correct, wrong, milliseconds = np.array(results[first_day - 1 : last_day]).mean(0)
            rates = f"{correct / registered:.1%} | {wrong / (correct + wrong):.1%}"
            print(f"| {visitor_count} | {first_day} to {last_day} | {rates} | {milliseconds:.1f} |")


if __name__ == "__main__":
    main()
