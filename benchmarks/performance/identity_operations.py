"""Time a merge against its size, and a write and a search against the number of registered people.

Run it from the repository root: python -m benchmarks.performance.identity_operations
Times are wall-clock, on one BLAS thread; on a busy machine, pass --cpu-time.
Embeddings are random, and the store is SQLite.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from app.services.identity_service import IdentityService
from app.services.search_service import ImageQuery, SearchService
from gallery.db import schema
from gallery.gallery import Gallery
from gallery.records import NO_FILTER
from gallery.repositories.people import crops, identities, sightings
from runtime.common.embeddings import l2_normalize
from runtime.common.records import Crop, SightingUpdate
from runtime.common.types import FloatArray
from runtime.model_files import Weights
from tracking.association.associator import IdentityAssociator
from tracking.association.thresholds import MatchThresholds
from tracking.pipeline.model_bundle import ModelBundle

DIMENSIONS = 512
THRESHOLDS = MatchThresholds(
    association_threshold=0.6, name_threshold=0.8, relaxed_threshold=0.7, association_window_seconds=12 * 3600
)
MODELS = ModelBundle(None, None, 0.5, THRESHOLDS)  # type: ignore[arg-type]
MAX_MERGE_RATIO = 15  # For ten times as many sightings.
CLOCK = time.thread_time if "--cpu-time" in sys.argv else time.perf_counter
RNG = np.random.default_rng(0)


def make_embedding(center: FloatArray | None = None) -> FloatArray:
    noise = l2_normalize(RNG.normal(size=DIMENSIONS))
    return noise if center is None else l2_normalize(center + 0.2 * noise)


def make_update(key: str, camera: str, start: float, embedding: FloatArray) -> SightingUpdate:
    return SightingUpdate(key, camera, start, start + 3, False, embedding, 3, (Crop(start, b"c", embedding),), b"f")


def measure_seconds(operation: Callable[[], object]) -> float:
    start = CLOCK()
    operation()
    return CLOCK() - start


@contextmanager
def open_temporary_gallery() -> Iterator[Gallery]:
    with tempfile.TemporaryDirectory() as directory:
        weights = Weights("random", Path("random"), "random")
        with closing(Gallery(Path(directory), weights, DIMENSIONS, None)) as gallery:  # type: ignore[arg-type]
            yield gallery


def measure_merge(sighting_count: int, is_target_named: bool) -> dict[str, float]:
    """Merge two identities of `sighting_count` interleaved sightings on one camera, and name the result."""
    center = make_embedding()
    with open_temporary_gallery() as gallery:
        associator = IdentityAssociator(gallery, THRESHOLDS)
        identity_service = IdentityService(gallery, associator, MODELS)
        with gallery.write_transaction() as connection:
            identity_ids = identities.create_unnamed_identities(connection, 2)
            for parity, identity_id in enumerate(identity_ids):
                starts = range(5 * parity, 10 * sighting_count, 10)
                updates = [make_update(str(start), "door", start, make_embedding(center)) for start in starts]
                new_sightings = sightings.upsert_sightings(connection, updates)
                assignments = [sightings.IdentityAssignment(sighting, identity_id, 0.9) for sighting in new_sightings]
                sightings.apply_assignments(connection, assignments, [sighting.id for sighting in new_sightings])
            if is_target_named:
                is_target = schema.identities.c.id == identity_ids[0]
                connection.execute(schema.identities.update().where(is_target).values(name="Ann"))
            associator.get_site_model(connection)
        merge_seconds = measure_seconds(partial(identity_service.merge_identities, identity_ids[0], identity_ids[1]))
        if is_target_named:
            return {"merge into a name": merge_seconds}
        name_seconds = measure_seconds(partial(identity_service.update_identity, identity_ids[0], name="Ann"))
        return {"merge": merge_seconds, "name": name_seconds}


def measure_write_and_search(person_count: int) -> dict[str, float]:
    """Return the medians of 30 writes of 5 sightings and 30 searches, with `person_count` people of 5 crops."""
    centers = [make_embedding() for _ in range(person_count)]
    with open_temporary_gallery() as gallery:
        associator = IdentityAssociator(gallery, THRESHOLDS)
        search_service = SearchService(gallery, associator, MODELS)
        with gallery.write_transaction() as connection:
            for index, center in enumerate(centers):
                identity_id = identities.create_identity(connection, name=f"person {index}")
                enrollment_crops = [(identity_id, Crop(0, b"crop", make_embedding(center))) for _ in range(5)]
                crops.add_crops(connection, enrollment_crops, "identity_id")
        associator.store_updates(
            [make_update(f"old {index}", "yard", -9000 + 5 * index, make_embedding()) for index in range(1500)]
        )

        def search_image() -> None:
            with gallery.read_transaction() as connection:
                search_service.search_identities(connection, ImageQuery(make_embedding(centers[0])), 5, -1, NO_FILTER)

        write_seconds = []
        search_seconds = []
        for second in range(30):
            updates = [make_update(f"{second} {index}", str(index), second, make_embedding()) for index in range(5)]
            write_seconds.append(measure_seconds(partial(associator.store_updates, updates)))
            search_seconds.append(measure_seconds(search_image))
    return {"write": statistics.median(write_seconds), "search": statistics.median(search_seconds)}


def main() -> None:
    small_timings = measure_merge(500, is_target_named=False) | measure_merge(500, is_target_named=True)
    large_timings = measure_merge(5000, is_target_named=False) | measure_merge(5000, is_target_named=True)
    slow_operations = []
    for operation, small_seconds in small_timings.items():
        large_seconds = large_timings[operation]
        ratio = large_seconds / small_seconds
        print(f"{operation}: 2 x 500 in {small_seconds:.3f} s, 2 x 5,000 in {large_seconds:.3f} s, ratio {ratio:.1f}")
        if ratio > MAX_MERGE_RATIO:
            slow_operations.append(operation)
    small_timings = measure_write_and_search(1)
    large_timings = measure_write_and_search(2000)
    for operation, small_seconds in small_timings.items():
        large_seconds = large_timings[operation]
        print(f"{operation}: {small_seconds * 1000:.0f} ms with 1 registration, {large_seconds * 1000:.0f} with 2,000")
    if slow_operations:
        raise SystemExit(f"the ratio exceeds {MAX_MERGE_RATIO} for: {', '.join(slow_operations)}")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
