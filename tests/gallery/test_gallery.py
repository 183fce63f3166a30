"""Opening a gallery, and the atomicity and durability of its writes."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa

from gallery.records import NO_FILTER, Page
from gallery.repositories.metadata import get_metadata_value, set_metadata_value
from gallery.repositories.people import identities, sightings
from runtime.common.errors import UserError
from runtime.common.records import Crop
from tests.gallery.helpers import SQLITE_ONLY
from tests.support.factories import ANN, get_sightings_by_key, make_sighting_update, open_gallery, store_updates
from tests.support.processes import REPOSITORY_ROOT

WRITER_SCRIPT = """
import itertools, pathlib, sys
from tests.support.factories import ANN, BOB, make_sighting_update, open_gallery, register_identity, store_updates
gallery = open_gallery(pathlib.Path(sys.argv[1]))
for index in itertools.count():
    store_updates(gallery, make_sighting_update(f"{sys.argv[2]}-{index}", ANN, start=10.0 * index, is_open=True))
    print(register_identity(gallery, "Bob", BOB).id, flush=True)
"""


def test_updates_are_idempotent_in_any_order(gallery):
    early = make_sighting_update("a", ANN, end=2, is_open=True)
    late = replace(early, end=9, open=False, crops=(*early.crops, Crop(8, b"second", ANN)))
    for update in (early, late, early, late):
        store_updates(gallery, update)
    (sighting,) = get_sightings_by_key(gallery).values()
    assert (sighting.end, sighting.open, len(gallery.index)) == (9, False, 2)


@SQLITE_ONLY
def test_reassociation_policy_filters_returned_sightings_but_not_stored_updates(gallery):
    calls = []

    def should_reassociate(update, previous_end):
        calls.append((update.key, previous_end))
        return update.key == "selected"

    first_updates = [make_sighting_update(key, ANN, end=2, is_open=True) for key in ("selected", "skipped")]
    later_updates = [make_sighting_update(key, ANN, end=4, is_open=True) for key in ("selected", "skipped", "new")]
    with gallery.write_transaction() as connection:
        sightings.upsert_sightings(connection, first_updates)
        changed = sightings.upsert_sightings(connection, later_updates, should_reassociate)
    assert [sighting.key for sighting in changed] == ["selected", "new"]
    assert calls == [("selected", 2), ("skipped", 2)]
    assert get_sightings_by_key(gallery)["skipped"].end == 4


def test_failed_write_is_rolled_back(gallery):
    def write_and_fail():
        with gallery.write_transaction() as connection:
            sightings.upsert_sightings(connection, [make_sighting_update("a", ANN)])
            raise KeyError

    with pytest.raises(KeyError):
        write_and_fail()
    assert (get_sightings_by_key(gallery), len(gallery.index)) == ({}, 0)


@SQLITE_ONLY
def test_index_failure_after_commit_does_not_fail_the_write(gallery, monkeypatch):
    def raise_connection_error():
        raise sa.exc.OperationalError(None, None, OSError("connection lost"))

    with monkeypatch.context() as patch, gallery.write_transaction() as connection:
        set_metadata_value(connection, "value", "stored")
        patch.setattr(gallery.index, "sync_index", raise_connection_error)
    with gallery.read_transaction() as connection:
        assert get_metadata_value(connection, "value") == "stored"


def test_acknowledged_writes_survive_sigkill(tmp_path):
    acknowledged_ids = set()
    for attempt, write_count in enumerate((1, 7, 20)):
        command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path, str(attempt)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=REPOSITORY_ROOT) as writer:
            acknowledged_ids |= {int(writer.stdout.readline()) for _ in range(write_count)}
            writer.kill()
        with closing(open_gallery(tmp_path)) as gallery:
            sightings_by_key = get_sightings_by_key(gallery)
            assert sightings_by_key.keys() >= {f"{attempt}-{index}" for index in range(write_count)}
            assert not any(sighting.open for sighting in sightings_by_key.values())
            with gallery.read_transaction() as connection:
                named_identities = identities.list_identities(connection, Page(1000), NO_FILTER, named=True)
            assert {identity.id for identity in named_identities} >= acknowledged_ids
            assert len(gallery.index) == len(sightings_by_key) + len(named_identities)


@SQLITE_ONLY
def test_locked_data_directory_is_refused(gallery):
    with pytest.raises(UserError, match="another crosscam is using"):
        open_gallery(gallery.data_directory)


@SQLITE_ONLY
def test_different_embedder_is_refused(gallery):
    store_updates(gallery, make_sighting_update("a", ANN))
    gallery.close()
    with pytest.raises(UserError, match="filled by other weights"):
        open_gallery(gallery.data_directory, "another-model")


@SQLITE_ONLY
def test_database_file_is_accessible_only_to_its_owner(gallery):
    assert (gallery.data_directory / "gallery.db").stat().st_mode & 0o077 == 0


@SQLITE_ONLY
def test_newer_format_is_refused(gallery):
    with gallery.write_transaction() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    gallery.close()
    with pytest.raises(UserError, match="newer crosscam"):
        open_gallery(gallery.data_directory)


def test_corrupt_database_file_is_refused(tmp_path):
    (tmp_path / "gallery.db").write_text("text" * 100)
    with pytest.raises(UserError, match="not a database"):
        open_gallery(tmp_path)
