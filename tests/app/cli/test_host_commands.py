"""Commands that run on the host beside a gallery: `demo` and `keys`."""

import os
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from app.cli.main import cli
from app.settings import Settings
from gallery.db.database import Database
from gallery.db.sqlite_secure_erase import SecureEraser
from gallery.repositories import api_keys
from gallery.repositories.people import identities
from runtime.common.errors import ConflictError
from tests.support.factories import open_gallery


def run_keys_command(*arguments):
    return CliRunner().invoke(cli, ["keys", *arguments, "--data", "data"])


def test_demo_ignores_the_production_store_broker_and_cluster(monkeypatch):
    served_settings = []
    monkeypatch.setattr("app.cli.demo.run_server", lambda settings, _: served_settings.append(settings))
    monkeypatch.setattr("app.cli.demo.write_demo_videos", lambda _: [])
    monkeypatch.setenv("CROSSCAM_STORE", "postgresql://127.0.0.1/production")
    monkeypatch.setenv("CROSSCAM_MQTT_URL", "mqtt://127.0.0.1")
    Path("production.yaml").write_text("ray: local\ndata: production\nport: 9000")
    assert CliRunner().invoke(cli, ["demo", "--config", "production.yaml"]).exit_code == 0
    (settings,) = served_settings
    assert (settings.store, settings.mqtt_url, settings.ray, settings.port) == (None, None, None, 9000)
    assert settings.data not in (Path("production"), Settings().data)


def test_last_admin_key_cannot_be_revoked_and_link_uses_the_remaining_key():
    with closing(open_gallery(Path("data"))) as gallery:
        with gallery.write_transaction() as connection:
            first_key, _ = api_keys.create_key(connection, api_keys.FIRST_KEY_NAME, "admin", "test")
            api_keys.create_key(connection, "desk", "viewer", "test")
        with pytest.raises(ConflictError, match="last admin key"), gallery.write_transaction() as connection:
            api_keys.revoke_key(connection, first_key.id, api_keys.FIRST_KEY_NAME)
        assert "last admin key" in str(run_keys_command("revoke", api_keys.FIRST_KEY_NAME).exception)
        secret = run_keys_command("add", "owner", "--role", "admin").output.strip()
        assert run_keys_command("revoke", api_keys.FIRST_KEY_NAME).exit_code == 0
        _, _, code = run_keys_command("link").output.strip().rpartition("=")
        with gallery.read_transaction() as connection:
            assert api_keys.find_session_key_digest(connection, code, is_link=True) == api_keys.hash_secret(secret)


def test_link_uses_the_configured_key_when_none_is_stored(monkeypatch):
    open_gallery(Path("data")).close()
    assert "crosscam keys add" in str(run_keys_command("link").exception)
    monkeypatch.setenv("CROSSCAM_API_KEY", "configured")
    _, _, code = run_keys_command("link").output.strip().rpartition("=")
    with closing(Database(Path("data/gallery.db"))) as database, database.read_transaction() as connection:
        assert api_keys.find_session_key_digest(connection, code, is_link=True) == api_keys.hash_secret("configured")


def test_commands_use_secure_erase_only_when_no_service_has_locked_the_gallery(monkeypatch):
    erased_paths = []

    def create_eraser(path):
        erased_paths.append(path)
        return SecureEraser(path)

    with closing(open_gallery(Path("data"))) as gallery:
        monkeypatch.setattr("gallery.db.database.SecureEraser", create_eraser)
        with gallery.write_transaction() as connection:
            identities.create_identity(connection, name="Ann")
            assert connection.exec_driver_sql("PRAGMA fullfsync").scalar() == 1
        assert run_keys_command("add", "desk").exit_code == 0
        assert CliRunner().invoke(cli, ["backup", "backup.db", "--data", "data"]).exit_code == 0
        assert Path("data/gallery.db").absolute() not in erased_paths
    assert run_keys_command("revoke", "desk").exit_code == 0
    assert Path("data/gallery.db").absolute() in erased_paths


def test_secure_eraser_opens_the_file_with_the_flags_of_a_binary_open(monkeypatch):
    """On Windows these include O_BINARY, without which os.open translates line endings. Here they include O_CLOEXEC."""
    recorded_flags = []
    open_descriptor = os.open

    def record_flags(path, flags, mode):
        recorded_flags.append(flags)
        return open_descriptor(path, flags, mode)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", record_flags)
        SecureEraser(Path("gallery.db")).close()
    assert recorded_flags[0] & (os.O_BINARY if os.name == "nt" else os.O_CLOEXEC)
