"""Encryption of camera passwords and webhook secrets."""

import shutil
from contextlib import closing
from pathlib import Path

from typer.testing import CliRunner

from app.cli.main import cli
from gallery.maintenance.backup import create_backup, restore_backup
from gallery.repositories import cameras, webhooks
from runtime.common.records import Camera
from tests.gallery.helpers import CAMERA_WITH_PASSWORD, list_identity_names, read_all_files
from tests.support.factories import ANN, open_gallery, register_identity
from tests.support.processes import find_free_port, run_crosscam, wait_until

SOURCE_DIRECTORY = Path("source")
RESTORED_DIRECTORY = Path("restored")
BACKUP_PATH = Path("monday.db")


def test_restore_without_key_locks_only_secrets_until_key_is_supplied():
    public_camera = Camera("door", "rtsp://127.0.0.1/door")
    with closing(open_gallery(SOURCE_DIRECTORY)) as gallery:
        register_identity(gallery, "Ann", ANN)
        with gallery.write_transaction() as connection:
            cameras.save_camera(connection, CAMERA_WITH_PASSWORD)
            cameras.save_camera(connection, public_camera)
            webhook = webhooks.create_webhook(connection, "http://127.0.0.1/hook?token=hooktoken", [])
        (key_file_name,) = create_backup(SOURCE_DIRECTORY, None, BACKUP_PATH).key_file_names
        content = read_all_files(".")
        assert not any(secret.encode() in content for secret in ("hunter2pass", "hooktoken", webhook.secret))
    key_path = SOURCE_DIRECTORY / key_file_name
    assert key_path.read_bytes().strip() not in BACKUP_PATH.read_bytes()
    assert key_path.stat().st_mode & 0o077 == 0
    assert restore_backup(BACKUP_PATH, Path("same-machine"), None, []).key_file_names == []

    SOURCE_DIRECTORY.rename("offsite")
    output = CliRunner().invoke(cli, ["restore", str(BACKUP_PATH), "--data", str(RESTORED_DIRECTORY)]).output
    assert key_file_name in output
    assert "--previous" in output
    new_camera = Camera("yard", "rtsp://admin:other@127.0.0.1/yard")
    with closing(open_gallery(RESTORED_DIRECTORY)) as gallery:
        with gallery.write_transaction() as connection:
            assert list_identity_names(connection) == ["Ann"]
            assert cameras.list_locked_names(connection) == {"gate"}
            (locked_webhook,) = webhooks.list_webhooks(connection)
            assert (locked_webhook.locked, locked_webhook.failure) == (True, webhooks.LOCKED_REASON)
            cameras.save_camera(connection, cameras.get_camera(connection, "gate"))  # as pausing the camera does
            cameras.save_camera(connection, new_camera)
        shutil.copy(Path("offsite", key_file_name), RESTORED_DIRECTORY)
        with gallery.read_transaction() as connection:
            assert cameras.list_cameras(connection) == [public_camera, CAMERA_WITH_PASSWORD, new_camera]
            assert webhooks.list_webhooks(connection) == [webhook]


def test_processes_on_same_database_exchange_keys(database_url, monkeypatch):
    monkeypatch.setattr("gallery.gallery.MAINTENANCE_INTERVAL_SECONDS", 0.05)
    with closing(open_gallery(Path("first"), url=database_url)) as first, first.write_transaction() as connection:
        cameras.save_camera(connection, CAMERA_WITH_PASSWORD)
    with closing(open_gallery(Path("second"), url=database_url)) as second:

        def list_locked_names():
            with second.read_transaction() as connection:
                return cameras.list_locked_names(connection)

        assert list_locked_names() == {"gate"}
        with closing(open_gallery(Path("first"), url=database_url)):
            wait_until(lambda: not list_locked_names())
        with closing(open_gallery(Path("third"), url=database_url)) as third, third.read_transaction() as connection:
            assert cameras.list_cameras(connection) == [CAMERA_WITH_PASSWORD]


def test_doctor_reports_failed_checks_without_camera_password(start_app):
    with start_app() as api:
        camera = {"name": "gate", "url": f"rtsp://u:s3cret@127.0.0.1:{find_free_port()}/a", "paused": True}
        api.post("/v1/cameras", json=camera)
        assert run_crosscam("doctor", "--data", "data").returncode == 0
        api.patch("/v1/cameras/gate", json={"paused": False})
        result = run_crosscam("doctor", "--data", "data", "--detector", "nothing.onnx")
    failed_checks = [line.split(":")[0] for line in result.stdout.splitlines() if line.startswith("FAIL")]
    assert (result.returncode, failed_checks) == (1, ["FAIL  detector", "FAIL  camera gate"])
    assert "s3cret" not in result.stdout + result.stderr
