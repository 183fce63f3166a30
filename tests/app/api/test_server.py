"""Server startup: the first key, sign-in links and TLS."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from app.api.server import run_server
from app.cli.main import cli
from app.settings import Settings
from runtime.common.errors import UserError
from tests.app.api.helpers import build_auth_header
from tests.support.processes import (
    API_KEY,
    CROSSCAM_EXECUTABLE,
    REPOSITORY_ROOT,
    find_free_port,
    require_executable,
    run_crosscam,
    run_process,
    run_service,
)

PRINTED_KEY_PATTERN = r"CROSSCAM_API_KEY=(\S+)"


@pytest.fixture
def run_startup(models, monkeypatch):
    """Return a function that runs `run_server` up to the point where it would accept requests."""
    monkeypatch.setattr("app.api.factory.load_models", lambda _: models)
    for name in ("configure_logging", "signal.signal", "_tune_interpreter", "_Server.run"):
        monkeypatch.setattr(f"app.api.server.{name}", lambda *_: None)
    return lambda **settings: run_server(Settings(port=0, **settings))


def run_keys_command(*arguments):
    result = CliRunner().invoke(cli, ["keys", *arguments])
    assert result.exit_code == 0, result.exception
    return result.stdout.strip()


def test_host_key_commands_take_effect_immediately_and_links_are_single_use(tracking_run, start_app):
    shutil.copytree(tracking_run.directory / "data", "crosscam-data")
    with run_service("serve", api_key="") as (_, client):
        (code,) = re.findall(rf"{client.base_url}/#sign-in=(\S+)", Path("service.log").read_text())
        code_header = build_auth_header(code)
        assert client.get("/v1/cameras", headers=code_header).status_code == 401
        assert [client.post("/v1/session", headers=code_header).status_code for _ in range(2)] == [201, 401]

        key_header = build_auth_header(run_keys_command("add", "front desk"))
        assert "front desk" in run_keys_command("list")
        _, _, code = run_keys_command("link", "front desk").partition("=")
        caller = client.post("/v1/session", headers=build_auth_header(code)).json()
        assert caller == {"name": "front desk", "role": "viewer"}
        with client.stream("GET", "/v1/events", headers=key_header) as stream:
            assert stream.status_code == 200
            run_keys_command("revoke", "front desk")
            assert re.match(rb"id: \d+\n\n", stream.read())  # It began with the id to resume from, and has ended.
        assert client.get("/v1/cameras", headers=key_header).status_code == 401

    (first_key,) = re.findall(PRINTED_KEY_PATTERN, Path("service.log").read_text())
    with start_app(data="crosscam-data") as api:  # A configured key replaces the first key.
        assert api.get("/v1/cameras", headers=build_auth_header(first_key)).status_code == 401


def test_first_key_is_printed_once_and_not_stored_in_plaintext(run_startup, start_app, capfd):
    run_startup()
    (first_key,) = re.findall(PRINTED_KEY_PATTERN, capfd.readouterr().out)
    run_startup()
    assert not re.search(PRINTED_KEY_PATTERN, capfd.readouterr().out)
    with start_app(data="crosscam-data", api_key=None) as api:
        del api.headers["Authorization"]
        assert api.get("/v1/cameras").status_code == 401
        assert api.get("/v1/cameras", headers=build_auth_header(first_key)).status_code == 200
    assert first_key.encode() not in Path("crosscam-data/gallery.db").read_bytes()


@pytest.mark.parametrize("destination", ["file", "docker", "journal"])
def test_first_key_is_not_printed_into_a_stored_log(run_startup, monkeypatch, capfd, destination):
    output_stat = os.fstat(sys.stdout.fileno())
    journal_inode = output_stat.st_ino if destination == "journal" else output_stat.st_ino + 1
    monkeypatch.setenv("JOURNAL_STREAM", f"{output_stat.st_dev}:{journal_inode}")
    if destination == "docker":
        (value,) = re.findall(r"CROSSCAM_SHOW_FIRST_KEY=(\S+)", (REPOSITORY_ROOT / "docker/Dockerfile").read_text())
        monkeypatch.setenv("CROSSCAM_SHOW_FIRST_KEY", value)
    run_startup()
    output = capfd.readouterr().out
    assert ("CROSSCAM_API_KEY=" in output) == (destination == "file")
    assert "#sign-in=" in output


def test_server_uses_tls_and_writes_json_logs(jpeg_images):
    subject = "-subj /CN=crosscam -addext subjectAltName=IP:127.0.0.1"
    openssl_arguments = f"req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem {subject}".split()
    subprocess.run([require_executable("openssl"), *openssl_arguments], check=True, capture_output=True)
    with pytest.raises(UserError, match="not a PEM certificate"):
        run_server(Settings(port=0, tls_cert="key.pem"))
    port = find_free_port()
    log_path = Path("service.log")
    command = [CROSSCAM_EXECUTABLE, "serve", "--port", port, "--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    with run_process(command, port, log_path, CROSSCAM_API_KEY=API_KEY, CROSSCAM_LOG_FORMAT="json"):
        url = f"https://127.0.0.1:{port}"
        ssl_context = ssl.create_default_context(cafile="cert.pem")
        headers = build_auth_header(API_KEY)
        response = httpx.post(f"{url}/v1/session", headers=headers, verify=ssl_context, trust_env=False)
        assert "secure" in response.headers["set-cookie"].lower()
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
        Path("a.jpg").write_bytes(jpeg_images["light"])
        process = run_crosscam("search", "a.jpg", "--url", url, CROSSCAM_API_KEY=API_KEY, SSL_CERT_FILE="cert.pem")
        assert "no matches" in process.stdout
    log_records = [json.loads(line) for line in log_path.read_text().splitlines()]
    assert {"time", "level", "logger", "message"} <= log_records[-1].keys()


@pytest.mark.parametrize("url", [None, "http://127.0.0.1:8000"])
def test_plain_http_beyond_loopback_is_refused_before_anything_is_stored(run_startup, url):
    with pytest.raises(UserError, match="unencrypted"):
        run_startup(host="0.0.0.0", url=url)
    assert not Path("crosscam-data").exists()


@pytest.mark.parametrize("settings", [{"url": "https://crosscam.example"}, {"allow_plain_http": True}])
def test_tls_proxy_or_explicit_setting_allows_any_host(run_startup, settings):
    run_startup(host="0.0.0.0", **settings)
    assert Path("crosscam-data/gallery.db").exists()
