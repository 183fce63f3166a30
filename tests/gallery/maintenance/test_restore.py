"""A restore must not undo erasures or revocations, or reuse ids."""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from gallery.db import schema
from gallery.maintenance import retention
from gallery.maintenance.backup import create_backup, restore_backup
from gallery.repositories import api_keys, change_log, webhooks
from gallery.repositories.people import identities
from runtime.common.errors import UserError
from tests.gallery.helpers import create_sqlite_gallery, list_identity_names, read_all_files
from tests.support.factories import (
    ANN,
    BOB,
    CY,
    get_names_by_key,
    get_sightings_by_key,
    make_identity_service,
    make_sighting_update,
    open_gallery,
    register_identity,
    store_updates,
)

SOURCE_DIRECTORY = Path("source")
RESTORED_DIRECTORY = Path("restored")
BACKUP_PATH = Path("monday.db")


def erase_identity(gallery, identity_id):
    with gallery.write_transaction(erasing=True) as connection:
        identities.erase_identity(connection, identity_id)


@pytest.mark.parametrize("source_state", ["intact", "corrupt", "postgresql", "later_backup"])
def test_restore_applies_later_erasures_and_revocations(source_state, request):
    url = request.getfixturevalue("database_url") if source_state == "postgresql" else None
    with closing(open_gallery(SOURCE_DIRECTORY, url=url)) as gallery:
        store_updates(
            gallery, make_sighting_update("ann", ANN), make_sighting_update("bob", BOB), make_sighting_update("cy", CY)
        )
        ann = register_identity(gallery, "Annabel", ANN)
        bob = register_identity(gallery, "Robert", BOB)
        register_identity(gallery, "Cy", CY)
        with gallery.write_transaction() as connection:
            key, _ = api_keys.create_key(connection, "desk", "viewer", "test")
            webhook = webhooks.create_webhook(connection, "http://127.0.0.1/hook", [])
        create_backup(SOURCE_DIRECTORY, url, BACKUP_PATH)
        erase_identity(gallery, ann.id)
        with gallery.write_transaction() as connection:
            identities.unregister_identity(connection, bob)
            api_keys.revoke_key(connection, key.id, "test")
            webhooks.delete_webhook(connection, webhook.id)
            future_time = time.time() + 1000 * retention.SECONDS_PER_DAY
            retention.trim_histories(connection, retention.RetentionLimits(30, 365, None), future_time)
    previous_locations = []
    if source_state == "corrupt":
        (SOURCE_DIRECTORY / "gallery.db").write_bytes(b"corrupt" * 1000)
    if source_state == "later_backup":
        create_backup(SOURCE_DIRECTORY, url, Path("tuesday.db"))
        shutil.rmtree(SOURCE_DIRECTORY)
        previous_locations = ["tuesday.db"]

    assert restore_backup(BACKUP_PATH, RESTORED_DIRECTORY, None, previous_locations).applied_tombstone_count == 4
    content = read_all_files(RESTORED_DIRECTORY)
    assert not any(value in content for value in (b"Annabel", b"crop of ann", b"Robert"))
    with closing(open_gallery(RESTORED_DIRECTORY)) as gallery:
        store_updates(gallery, make_sighting_update("ann", ANN))  # a replayed update
        assert get_names_by_key(gallery) == {"bob": None, "cy": "Cy"}
        with gallery.read_transaction() as connection:
            assert api_keys.list_keys(connection) == []
            assert api_keys.is_key_revoked(connection, key.digest)
            assert webhooks.list_webhooks(connection) == []


def test_restore_erases_by_assignments_at_erasure_time():
    with closing(open_gallery(SOURCE_DIRECTORY)) as gallery:
        store_updates(
            gallery,
            make_sighting_update("expired", ANN),
            make_sighting_update("impostor", ANN, start=10),
            make_sighting_update("merged", BOB, start=20),
        )
        ann = register_identity(gallery, "Ann", ANN)
        assert get_names_by_key(gallery) == {"expired": "Ann", "impostor": "Ann", "merged": None}
        create_backup(SOURCE_DIRECTORY, None, BACKUP_PATH)
        sightings = get_sightings_by_key(gallery)
        identity_service = make_identity_service(gallery)
        identity_service.split_identity(ann.id, [sightings["impostor"].id])
        identity_service.merge_identities(ann.id, sightings["merged"].identity_id)
        with gallery.write_transaction() as connection:
            retention.delete_sightings(connection, [sightings["expired"].id])
        erase_identity(gallery, ann.id)
    restore_backup(BACKUP_PATH, RESTORED_DIRECTORY, None, [])
    with closing(open_gallery(RESTORED_DIRECTORY)) as gallery:
        assert get_names_by_key(gallery) == {"impostor": None}


def test_restore_skips_issued_ids_and_preserves_undelivered_events():
    def issue_ids(gallery):
        store_updates(gallery, make_sighting_update("bob", BOB))
        register_identity(gallery, "Bob", BOB)
        with gallery.write_transaction() as connection:
            webhooks.create_webhook(connection, "http://127.0.0.1/hook", [])
            tables = schema.identities, schema.sightings, schema.crops, schema.changes, schema.webhooks
            return {(table.name, row_id) for table in tables for row_id in connection.scalars(sa.select(table.c.id))}

    with closing(open_gallery(SOURCE_DIRECTORY)) as gallery:
        store_updates(gallery, make_sighting_update("ann", ANN))
        create_backup(SOURCE_DIRECTORY, None, BACKUP_PATH)
        with gallery.read_transaction() as connection:
            backed_up_events = change_log.list_events(connection, 0, 100)
            backed_up_position = change_log.get_last_position(connection)
        source_ids = issue_ids(gallery)
    shutil.rmtree(SOURCE_DIRECTORY)
    assert restore_backup(BACKUP_PATH, RESTORED_DIRECTORY, None, []).applied_tombstone_count is None
    with closing(open_gallery(RESTORED_DIRECTORY)) as gallery:
        backed_up_ids = {(name, 1) for name in ("identities", "sightings", "crops")}
        backed_up_ids |= {("changes", position + 1) for position in range(backed_up_position)}
        assert issue_ids(gallery) & source_ids == backed_up_ids
        with gallery.read_transaction() as connection:
            assert change_log.list_events(connection, 0, len(backed_up_events)) == backed_up_events != []


def test_restore_ignores_tombstones_of_another_gallery():
    with closing(open_gallery(SOURCE_DIRECTORY)) as gallery:
        register_identity(gallery, "Ann", ANN)
    create_backup(SOURCE_DIRECTORY, None, BACKUP_PATH)
    shutil.rmtree(SOURCE_DIRECTORY)
    with closing(open_gallery(SOURCE_DIRECTORY)) as gallery:
        erase_identity(gallery, register_identity(gallery, "Bob", BOB).id)
    with pytest.raises(UserError, match="holds no record of the gallery"):
        restore_backup(BACKUP_PATH, RESTORED_DIRECTORY, None, [str(SOURCE_DIRECTORY)])
    restore_backup(BACKUP_PATH, RESTORED_DIRECTORY, None, [])
    with closing(open_gallery(RESTORED_DIRECTORY)) as gallery, gallery.read_transaction() as connection:
        assert list_identity_names(connection) == ["Ann"]


def test_format_3_erasure_applies_to_format_3_backup():
    source_path = create_sqlite_gallery(3, SOURCE_DIRECTORY)
    shutil.copy(source_path, BACKUP_PATH)
    with closing(sqlite3.connect(source_path)) as connection, connection:
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("DELETE FROM identities WHERE name = 'Ann'")
        connection.execute("INSERT INTO changes (time, kind, subject) VALUES (1.8e9, 'identity_erased', '3')")
    open_gallery(SOURCE_DIRECTORY).close()
    restore_backup(BACKUP_PATH, RESTORED_DIRECTORY, None, [str(SOURCE_DIRECTORY)])
    with closing(open_gallery(RESTORED_DIRECTORY)) as gallery:
        assert get_names_by_key(gallery) == {"bob": None}
