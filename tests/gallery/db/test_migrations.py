"""Opening galleries of every storage format."""

import base64
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.demo_data import load_sample_image
from app.services.search_service import ImageQuery
from gallery.db import schema
from gallery.encryption.keyring import Keyring
from gallery.maintenance import retention
from gallery.records import NO_FILTER
from gallery.repositories import api_keys, cameras, webhooks
from gallery.repositories.people import crops, identities
from gallery.repositories.tombstones import list_tombstones
from runtime.common.images import encode_jpeg
from runtime.common.records import Camera
from tests.gallery.helpers import (
    CAMERA_WITH_PASSWORD,
    FORMATS_DIRECTORY,
    create_sqlite_gallery,
    rank_by_similarity_to_ann,
    read_all_files,
)
from tests.support.factories import ANN, get_names_by_key, get_sightings_by_key, make_search_service, open_gallery

DATA_DIRECTORY = Path("data")


def assert_schema_is_current(connection):
    assert compare_metadata(MigrationContext.configure(connection), schema.tables) == []


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_released_format_migrates_without_data_loss(format_version):
    create_sqlite_gallery(format_version, DATA_DIRECTORY)
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        assert get_names_by_key(gallery) == {"ann": "Ann", "bob": None}
        sighting = get_sightings_by_key(gallery)["ann"]
        with gallery.read_transaction() as connection:
            assert_schema_is_current(connection)
            assert cameras.list_cameras(connection) == [Camera("door", "rtsp://127.0.0.1/door", paused=True)]
            assert identities.get_identity(connection, 1).name == "Ann"  # a merged id
            assert crops.get_frame_jpeg(connection, sighting.id) == b"frame of ann"
            assert crops.get_crop_jpeg(connection, 3) == b"photo of Ann"
            assert rank_by_similarity_to_ann(connection, gallery, 1) == {sighting.identity_id: 1}
            (match,) = make_search_service(gallery).search_identities(connection, ImageQuery(ANN), 1, 0.99, NO_FILTER)
            assert match.identity.id == sighting.identity_id


def test_format_4_opens_without_data_loss():
    create_sqlite_gallery(4, DATA_DIRECTORY)
    Keyring(DATA_DIRECTORY).add_key(base64.urlsafe_b64encode(bytes(32)))  # the key that the file was written with
    with closing(open_gallery(DATA_DIRECTORY)) as gallery, gallery.read_transaction() as connection:
        assert_schema_is_current(connection)
        assert get_names_by_key(gallery) == {"ann": "Ann", "bob": None}
        assert cameras.get_camera(connection, "gate") == CAMERA_WITH_PASSWORD
        assert webhooks.list_webhooks(connection)[0].secret == "whsec_AAAA"
        assert [tombstone.details["sighting_keys"] for tombstone in list_tombstones(connection)][-1] == ["cy"]


def test_format_3_migrates_on_postgresql(database_url):
    with psycopg.connect(database_url) as connection:
        connection.execute((FORMATS_DIRECTORY / "gallery-3-postgresql.sql").read_text())
    with closing(open_gallery(DATA_DIRECTORY, url=database_url)) as gallery, gallery.read_transaction() as connection:
        assert_schema_is_current(connection)
        assert cameras.list_cameras(connection) == [CAMERA_WITH_PASSWORD]
        assert "hunter2pass" not in str(connection.execute(sa.select(schema.cameras)).all())
        assert [tombstone.kind for tombstone in list_tombstones(connection)] == ["erasure", "erasure", "key_revocation"]


def test_migration_to_format_2_detects_monochrome_sightings():
    path = create_sqlite_gallery(1, DATA_DIRECTORY)
    color_image = load_sample_image()
    monochrome_image = color_image[..., [1, 1, 1]]
    with closing(sqlite3.connect(path)) as connection, connection:
        for key, image in (("ann", color_image), ("bob", monochrome_image)):
            for table in ("frames", "crops"):
                statement = f"UPDATE {table} SET jpeg = ? WHERE sighting_id = (SELECT id FROM sightings WHERE key = ?)"
                connection.execute(statement, [encode_jpeg(image), key])
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        monochrome_by_key = {key: sighting.monochrome for key, sighting in get_sightings_by_key(gallery).items()}
    assert monochrome_by_key == {"ann": False, "bob": True}


def test_migration_to_format_3_preserves_api_key():
    path = create_sqlite_gallery(2, DATA_DIRECTORY)
    key_digest = api_keys.hash_secret("old key")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("INSERT INTO facts VALUES ('api_key_sha256', ?)", [key_digest])
    with closing(open_gallery(DATA_DIRECTORY)) as gallery, gallery.read_transaction() as connection:
        assert api_keys.find_key_by_digest(connection, key_digest).role == "admin"


def test_retention_period_starts_at_migration_to_format_3():
    path = create_sqlite_gallery(2, DATA_DIRECTORY)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE sightings SET stored = 0")
    limits = retention.RetentionLimits(30, 365, None)
    with closing(open_gallery(DATA_DIRECTORY)) as gallery, gallery.read_transaction() as connection:
        for elapsed_days, expected_count in ((29, 0), (31, 2)):
            now = time.time() + elapsed_days * retention.SECONDS_PER_DAY
            assert len(retention.list_expired_sightings(connection, limits, now)) == expected_count
        assert retention.get_stored_bytes(connection) > 0


def test_migration_to_format_4_encrypts_plaintext_secrets():
    path = create_sqlite_gallery(3, DATA_DIRECTORY)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE cameras SET url = ?", [CAMERA_WITH_PASSWORD.url])
    with closing(open_gallery(DATA_DIRECTORY)) as gallery, gallery.read_transaction() as connection:
        assert cameras.get_camera(connection, "door").url == CAMERA_WITH_PASSWORD.url
        assert webhooks.list_webhooks(connection)[0].secret == "whsec_AAAA"
        assert not any(secret in read_all_files(DATA_DIRECTORY) for secret in (b"hunter2pass", b"whsec_AAAA"))
