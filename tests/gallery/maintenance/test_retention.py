"""Deleting sightings by age and by total size."""

import time

import numpy as np
import pytest

from app.services.background_tasks import remove_expired_batch
from gallery.db import schema
from gallery.maintenance.retention import SECONDS_PER_DAY, RetentionLimits, get_stored_bytes
from gallery.repositories.people import identities
from runtime.common.errors import NotFoundError
from tests.support.factories import (
    ANN,
    BOB,
    CY,
    DIMENSIONS,
    get_sightings_by_key,
    make_identity_service,
    make_sighting_update,
    register_identity,
    store_updates,
)


def set_storage_ages(gallery, **days_by_key):
    with gallery.write_transaction() as connection:
        for key, days in days_by_key.items():
            stored_time = time.time() - days * SECONDS_PER_DAY
            connection.execute(schema.sightings.update().filter_by(key=key).values(stored=stored_time))


def test_sightings_expire_by_storage_time_unless_held(gallery):
    store_updates(
        gallery,
        make_sighting_update("a", ANN),
        make_sighting_update("b", BOB),
        make_sighting_update("c", CY),
        make_sighting_update("d", CY, start=10),
    )
    ann = register_identity(gallery, "Ann", ANN)
    sightings_by_key = get_sightings_by_key(gallery)
    make_identity_service(gallery).set_sighting_hold(sightings_by_key["c"].id, True)
    set_storage_ages(gallery, a=31, b=31, c=31, d=29)
    remove_expired_batch(gallery, RetentionLimits(0, 365, None))
    assert len(get_sightings_by_key(gallery)) == 4
    remove_expired_batch(gallery, RetentionLimits(30, 365, None))
    assert (sorted(get_sightings_by_key(gallery)), len(gallery.index)) == (["c", "d"], 3)
    with gallery.read_transaction() as connection:
        assert identities.get_identity(connection, ann.id).name == "Ann"
        with pytest.raises(NotFoundError):
            identities.get_identity(connection, sightings_by_key["b"].identity_id)


def test_merged_id_resolves_after_its_sighting_expires(gallery):
    store_updates(gallery, make_sighting_update("a", ANN), make_sighting_update("b", BOB, start=10, is_open=True))
    merged_id = get_sightings_by_key(gallery)["b"].identity_id
    store_updates(gallery, make_sighting_update("b", ANN, start=10, end=20))
    set_storage_ages(gallery, b=31)
    remove_expired_batch(gallery, RetentionLimits(30, 365, None))
    target_id = get_sightings_by_key(gallery)["a"].identity_id
    assert target_id != merged_id
    with gallery.read_transaction() as connection:
        assert identities.get_identity(connection, merged_id).id == target_id


def test_size_limit_deletes_oldest_sightings_except_holds_and_enrollment_images(gallery):
    embeddings = np.eye(DIMENSIONS, dtype=np.float32)
    updates = [make_sighting_update(key, embeddings[index], start=10 * index) for index, key in enumerate("abcde")]
    store_updates(gallery, *updates)
    register_identity(gallery, "Ann", ANN)
    make_identity_service(gallery).set_sighting_hold(get_sightings_by_key(gallery)["a"].id, True)
    set_storage_ages(gallery, a=5, b=1, c=4, d=3, e=2)
    with gallery.read_transaction() as connection:
        bytes_per_sighting = get_stored_bytes(connection) / len(updates)
    remove_expired_batch(gallery, RetentionLimits(30, 365, 3.5 * bytes_per_sighting))
    assert sorted(get_sightings_by_key(gallery)) == ["a", "b", "e"]
    remove_expired_batch(gallery, RetentionLimits(30, 365, 1))
    assert (list(get_sightings_by_key(gallery)), len(gallery.index)) == (["a"], 2)
