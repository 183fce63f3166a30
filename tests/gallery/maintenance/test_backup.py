"""Backup, restore, and the move to PostgreSQL."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from resource import RLIMIT_FSIZE, setrlimit

import numpy as np
import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from app.cli.main import cli
from gallery.db import schema
from gallery.db.database import Database
from gallery.maintenance.backup import create_backup, restore_backup
from gallery.maintenance.copying import PROCESS_TABLES
from gallery.repositories import cameras
from runtime.common.errors import UserError
from runtime.common.records import Camera
from tests.app.api.helpers import register_image
from tests.gallery.helpers import create_sqlite_gallery
from tests.support.factories import (
    ANN,
    get_names_by_key,
    get_sightings_by_key,
    make_sighting_update,
    open_gallery,
    store_updates,
)
from tests.support.processes import CROSSCAM_EXECUTABLE, run_crosscam

DATA_DIRECTORY = Path("data")
RESTORED_DIRECTORY = Path("restored")
BACKUP_PATH = Path("backup.db")


def read_copied_rows(location):
    """Return the rows by table name, except those that a backup, move or restore adds or removes."""
    with closing(Database(location)) as database, database.read_transaction() as connection:
        return {
            table.name: [
                [value.tobytes() if isinstance(value, np.ndarray) else value for value in row]
                for row in connection.execute(sa.select(table).order_by(*table.primary_key))
                if row[0] not in ("index_token", "restored_position")
                and getattr(row, "action", None) not in ("backup", "move", "restore")
                and getattr(row, "kind", None) != "gallery_restored"
            ]
            for table in schema.tables.sorted_tables
            if table not in PROCESS_TABLES
        }


def invoke_cli(*arguments):
    result = CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_move_backup_and_restore_preserve_all_rows(start_app, database_url, jpeg_images):
    with start_app() as api:
        register_image(api, jpeg_images["light"], "Änn", metadata='{"a": [1]}')
        api.post("/v1/keys", json={"name": "desk", "role": "viewer"})
        erased_id = register_image(api, jpeg_images["dark"]).json()["id"]
        api.delete(f"/v1/identities/{erased_id}")
        assert "another crosscam is using" in run_crosscam("move", "--data", "data", "--to", database_url).stderr
        assert "2 sightings" in run_crosscam("backup", "while running.db", "--data", "data").stdout
    expected_rows = read_copied_rows(DATA_DIRECTORY / "gallery.db")
    invoke_cli("move", "--data", DATA_DIRECTORY, "--to", database_url)
    assert not list(DATA_DIRECTORY.glob("gallery.db*"))
    with pytest.raises(UserError, match="was moved to PostgreSQL"):
        open_gallery(DATA_DIRECTORY)
    invoke_cli("backup", BACKUP_PATH, "--store", database_url)
    invoke_cli("restore", BACKUP_PATH, "--data", RESTORED_DIRECTORY)
    assert read_copied_rows(database_url) == expected_rows
    assert read_copied_rows(RESTORED_DIRECTORY / "gallery.db") == expected_rows
    assert BACKUP_PATH.stat().st_mode & 0o077 == 0
    for settings in ({"store": database_url}, {"data": RESTORED_DIRECTORY}):
        with start_app(**settings) as api:
            actions = [entry["action"] for entry in api.get("/v1/audit").json()["items"]]
            assert (actions.count("backup"), actions.count("move")) == (2, 1)
            assert register_image(api, jpeg_images["dark"]).json()["id"] > erased_id


def test_backup_preserves_columns_whose_key_differs_from_sql_name(gallery, store_url):
    camera = Camera("door", "rtsp://127.0.0.1/door", ignore_regions=[[[0, 0], [1, 0], [0.5, 0.5]]])
    store_updates(gallery, make_sighting_update("a", ANN))
    with gallery.write_transaction() as connection:
        cameras.save_camera(connection, camera)
    create_backup(gallery.data_directory, store_url, BACKUP_PATH)
    restore_backup(BACKUP_PATH, RESTORED_DIRECTORY, None, [])
    with closing(open_gallery(RESTORED_DIRECTORY)) as restored, restored.read_transaction() as connection:
        assert cameras.list_cameras(connection) == [camera]
        assert np.array_equal(get_sightings_by_key(restored)["a"].embedding, ANN)


@pytest.fixture
def existing_backup():
    open_gallery(DATA_DIRECTORY).close()
    create_backup(DATA_DIRECTORY, None, BACKUP_PATH)


def test_restore_refuses_nonempty_target(existing_backup):
    with pytest.raises(UserError, match="holds a gallery already"):
        restore_backup(BACKUP_PATH, DATA_DIRECTORY, None, [])


def test_restore_refuses_truncated_backup(existing_backup):
    BACKUP_PATH.write_bytes(BACKUP_PATH.read_bytes()[:5000])
    with pytest.raises(UserError, match="not a whole backup"):
        restore_backup(BACKUP_PATH, RESTORED_DIRECTORY, None, [])


def test_backup_refuses_existing_output_path(existing_backup):
    with pytest.raises(UserError, match="exists already"):
        create_backup(DATA_DIRECTORY, None, BACKUP_PATH)


def test_backup_does_not_migrate_earlier_format():
    path = create_sqlite_gallery(2, DATA_DIRECTORY)
    with pytest.raises(UserError, match="earlier format"):
        create_backup(DATA_DIRECTORY, None, BACKUP_PATH)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT * FROM alembic_version").fetchall() == [("0002",)]
    assert list(Path().iterdir()) == [DATA_DIRECTORY]


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_restore_migrates_earlier_format(format_version):
    invoke_cli("restore", create_sqlite_gallery(format_version, DATA_DIRECTORY), "--data", RESTORED_DIRECTORY)
    with closing(open_gallery(RESTORED_DIRECTORY)) as gallery:
        assert get_names_by_key(gallery) == {"ann": "Ann", "bob": None}


def test_backup_to_full_disk_leaves_no_file(tracking_run):
    shutil.copytree(tracking_run.directory / "data", DATA_DIRECTORY)
    max_file_bytes = (DATA_DIRECTORY / "gallery.db").stat().st_size - 30_000

    def limit_file_size():
        setrlimit(RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    command = [CROSSCAM_EXECUTABLE, "backup", BACKUP_PATH, "--data", DATA_DIRECTORY]
    result = subprocess.run(command, capture_output=True, preexec_fn=limit_file_size)
    assert b"nothing was copied" in result.stderr
    assert list(Path().iterdir()) == [DATA_DIRECTORY]
