"""The site model, fitted to synthetic embeddings."""

from contextlib import closing

import numpy as np
import pytest
import sqlalchemy as sa

from app.services.search_service import ImageQuery
from gallery.records import NO_FILTER, Sighting
from runtime.common.embeddings import l2_normalize
from tests.support.factories import (
    HOUR,
    THRESHOLDS,
    make_identity_service,
    make_search_service,
    make_sighting_update,
    open_gallery,
    store_updates,
)
from tracking.association.associator import IdentityAssociator
from tracking.association.config import AssociationConfig
from tracking.association.site.site_model import SiteModel

DIMENSIONS = 128
TRANSIT_SECONDS = 45


def make_random_embeddings(count, seed=0):
    return l2_normalize(np.random.default_rng(seed).normal(size=(count, DIMENSIONS)))


def make_sighting(identity_id, embedding, camera, start):
    embedding = l2_normalize(embedding)
    return Sighting(0, "", camera, start, start + 5, False, embedding, 3, identity_id, None, None, "automatic", False)


def make_transit_sightings(person_count, interval_seconds):
    """Each person passes the door, and the hall TRANSIT_SECONDS later. Arrivals are irregular."""
    sightings = []
    for index, embedding in enumerate(make_random_embeddings(person_count)):
        jitter = index * 0.618 % 1
        start = interval_seconds * (index + jitter)
        sightings.append(make_sighting(index, embedding, "door", start))
        sightings.append(make_sighting(index, embedding, "hall", start + TRANSIT_SECONDS))
    return sightings


@pytest.fixture
def gallery(tmp_path):
    with closing(open_gallery(tmp_path, dimensions=DIMENSIONS)) as gallery:
        yield gallery


def test_camera_bias_is_subtracted_after_many_people():
    camera_biases = dict(zip(("door", "hall"), make_random_embeddings(2, seed=1), strict=True))
    sightings = [
        make_sighting(index, embedding + bias, camera, 60 * index)
        for index, embedding in enumerate(make_random_embeddings(300))
        for camera, bias in camera_biases.items()
    ]
    ann_at_door, ann_in_hall, bob_at_door = SiteModel(sightings, THRESHOLDS).center_embeddings(sightings[:3])
    assert sightings[0].embedding @ sightings[1].embedding < 0.6
    assert ann_at_door @ ann_in_hall > 0.95
    assert ann_at_door @ bob_at_door < 0.25


def test_camera_with_few_distinct_people_is_not_centered():
    embeddings = make_random_embeddings(3)
    sightings = [make_sighting(index % 3, embeddings[index % 3], "door", 60 * index) for index in range(200)]
    (centered_embedding,) = SiteModel(sightings, THRESHOLDS).center_embeddings([sightings[0]])
    assert centered_embedding == pytest.approx(sightings[0].embedding, abs=1e-6)


def test_thresholds_rise_where_concurrent_people_are_similar():
    def fit_site_model(uniform_weight):
        """People pass in groups of 8, which alternate between two uniforms."""
        group_indices = np.arange(400) // 8
        uniform_embeddings = make_random_embeddings(2, seed=1)[group_indices % 2]
        embeddings = make_random_embeddings(400) + uniform_embeddings * uniform_weight
        sightings = [
            make_sighting(index, embedding, "door", index // 8 * 20 * HOUR)
            for index, embedding in enumerate(embeddings)
        ]
        return SiteModel(sightings, THRESHOLDS)

    queries = [make_sighting(0, make_random_embeddings(1)[0], "door", 0)]
    baseline_model = fit_site_model(uniform_weight=0)
    uniform_model = fit_site_model(uniform_weight=3)
    assert uniform_model.name_threshold > baseline_model.name_threshold + 0.05
    baseline_threshold = baseline_model.compute_association_thresholds(queries, queries)
    assert uniform_model.compute_association_thresholds(queries, queries) > baseline_threshold + 0.1


def test_name_threshold_rises_with_person_count():
    large_site_model = SiteModel(make_transit_sightings(400, 60), THRESHOLDS)
    small_site_model = SiteModel(make_transit_sightings(8, 60), THRESHOLDS)
    assert large_site_model.name_threshold > small_site_model.name_threshold + 0.05


def test_transit_time_and_direction_are_learned():
    site_model = SiteModel(make_transit_sightings(200, 23), THRESHOLDS)
    (embedding,) = make_random_embeddings(1)
    door_sightings = [make_sighting(0, embedding, "door", 0)]
    hall_starts = (TRANSIT_SECONDS, 8, -TRANSIT_SECONDS, HOUR)
    hall_sightings = [make_sighting(0, embedding, "hall", start) for start in hall_starts]
    typical_threshold, *other_thresholds = site_model.compute_association_thresholds(door_sightings, hall_sightings)[0]
    assert typical_threshold == pytest.approx(THRESHOLDS.association_threshold, abs=0.01)
    assert min(other_thresholds) > typical_threshold + 0.05


@pytest.mark.parametrize(("history_size", "expected_link"), [(8000, True), (0, False)])
def test_busy_site_learns_transit_times_longer_than_its_sample(gallery, history_size, expected_link):
    config = AssociationConfig(
        bulk_update_threshold=0, site_sample_size=8, transition_batch_size=10, transition_history_size=history_size
    )
    associator = IdentityAssociator(gallery, THRESHOLDS, config=config)
    sightings = sorted(make_transit_sightings(120, 7), key=lambda sighting: sighting.start)
    updates = [
        make_sighting_update(str(index), sighting.embedding, sighting.camera, sighting.start)
        for index, sighting in enumerate(sightings)
    ]
    for offset in range(0, len(updates), 10):
        associator.store_updates(updates[offset : offset + 10])

    door_embedding, orthogonal_embedding = np.eye(2, DIMENSIONS, dtype=np.float32)
    hall_embedding = l2_normalize(0.65 * door_embedding + 0.76 * orthogonal_embedding)
    (door_sighting,) = associator.store_updates([make_sighting_update("door", door_embedding, "door", 900)])
    (hall_sighting,) = associator.store_updates([make_sighting_update("hall", hall_embedding, "hall", 945)])
    assert (door_sighting.identity_id == hall_sighting.identity_id) == expected_link


def test_centering_improves_image_search(gallery):
    embeddings = make_random_embeddings(60)
    (camera_bias,) = make_random_embeddings(1, seed=1)
    impostor_embeddings = l2_normalize(embeddings[1:] + 1.5 * camera_bias)
    ann_embedding = l2_normalize(embeddings[0] + 0.3 * camera_bias)
    query_embedding = l2_normalize(0.8 * embeddings[0] + 1.5 * camera_bias)
    assert query_embedding @ ann_embedding < max(impostor_embeddings @ query_embedding)

    impostor_updates = [
        make_sighting_update(str(index), embedding, start=20 * HOUR * index)
        for index, embedding in enumerate(impostor_embeddings)
    ]
    store_updates(gallery, *impostor_updates)
    store_updates(gallery, make_sighting_update("ann", ann_embedding, start=-20 * HOUR))
    search_service = make_search_service(gallery)
    with gallery.read_transaction() as connection:
        (match,) = search_service.search_identities(connection, ImageQuery(query_embedding), 1, -1, NO_FILTER)
    assert match.sightings[0].key == "ann"


def test_write_cost_does_not_grow_with_gallery_age(gallery):
    associator = IdentityAssociator(gallery, THRESHOLDS)
    embeddings = make_random_embeddings(20)
    progress_calls = []

    def install_counter(driver_connection, *_):
        driver_connection.set_progress_handler(lambda: progress_calls.append(1), 10)

    def measure_write_cost(day):
        """Store a day's sightings, and return SQLite's instructions for the last of them, in tens."""
        *earlier_updates, last_update = (
            make_sighting_update(f"{day} {index}", embedding, start=24 * HOUR * day + 30 * index)
            for index, embedding in enumerate(embeddings)
        )
        make_identity_service(gallery).register_identity(
            earlier_updates[0].crops, allow_duplicate=True, name=f"visitor of day {day}"
        )
        associator.store_updates(earlier_updates)
        with gallery.read_transaction() as connection:
            associator.get_site_model(connection)
        progress_calls.clear()
        associator.store_updates([last_update])
        return len(progress_calls)

    sa.event.listen(gallery.database._engine, "checkout", install_counter)
    costs = [measure_write_cost(day) for day in range(60)]
    assert costs[-1] < 1.2 * costs[3]
