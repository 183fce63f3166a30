"""Scenarios that test_disk_space.py runs in a mount namespace, with a 24 MB file system as the working directory."""

import os
import shutil
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa

from app.services.background_tasks import remove_expired_batch
from gallery.maintenance import retention
from gallery.maintenance.eviction import Evictor
from gallery.repositories.people import identities, sightings
from tests.support.factories import (
    ANN,
    get_sightings_by_key,
    make_identity_service,
    make_sighting_update,
    open_gallery,
    register_identity,
)

DATA_DIRECTORY = Path("data")


def fill_disk(directory=Path()):
    with suppress(OSError), (directory / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    assert shutil.disk_usage(directory).free == 0


def store_sighting(gallery, index, embedding=ANN):
    """Store a sighting of 200 kB, with a new identity."""
    update = replace(make_sighting_update(str(index), embedding, start=10.0 * index), frame=os.urandom(200_000))
    with gallery.write_transaction() as connection:
        sightings.upsert_sightings(connection, [update])


def check_eviction():
    """Write 1.5 times the disk's size with default settings."""
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        evictor = Evictor(gallery, None)
        store_sighting(gallery, 0)
        make_identity_service(gallery).set_sighting_hold(get_sightings_by_key(gallery)["0"].id, True)
        for index in range(1, 180):
            store_sighting(gallery, index)
            while index % 5 == 0 and evictor.evict_batch():
                pass
            assert gallery.get_storage_problem() is None
        indexes = sorted(map(int, get_sightings_by_key(gallery)))
        assert indexes == [0, *range(indexes[1], 180)]
        assert 60 < len(indexes) < 120
        fill_disk()  # by another program, which must cost at most the sightings added since the last eviction
        while evictor.evict_batch():
            pass
        assert len(get_sightings_by_key(gallery)) >= len(indexes) - 5


def check_erasure_and_retention():
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        for index in range(20):
            store_sighting(gallery, index, ANN if index < 8 else -ANN)
        ann = register_identity(gallery, "Annabel", ANN)
    open_gallery(DATA_DIRECTORY).close()  # grows the ballast
    fill_disk()
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        assert "full" in gallery.get_storage_problem()
        with pytest.raises(sa.exc.OperationalError, match="full"):
            store_sighting(gallery, 20)
        fill_disk()
        with gallery.write_transaction(erasing=True) as connection:
            identities.erase_identity(connection, ann.id)
        assert not any(b"Annabel" in path.read_bytes() for path in DATA_DIRECTORY.glob("gallery.db*"))
        fill_disk()
        store_sighting(gallery, 20)  # fits in the erased pages
        assert len(get_sightings_by_key(gallery)) == 13
        while remove_expired_batch(gallery, retention.RetentionLimits(30, 365, max_bytes=1)):
            pass
        assert not get_sightings_by_key(gallery)


if __name__ == "__main__":
    {"eviction": check_eviction, "erasure": check_erasure_and_retention}[sys.argv[1]]()
