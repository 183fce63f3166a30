"""The commands that call a running service: `register`, `register-folder` and `search`."""

import json
import shutil
from functools import partial
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from app.cli import remote
from app.cli.main import cli
from crosscam_client import Client
from runtime.common.errors import UserError
from tests.app.api.helpers import create_key
from tests.support.processes import API_KEY


def set_request_handler(monkeypatch, handler):
    """Make the commands send their requests to `handler`, rather than to a socket."""
    monkeypatch.setenv("CROSSCAM_API_KEY", API_KEY)
    monkeypatch.setattr(remote, "Client", partial(Client, transport=httpx.MockTransport(handler)))


@pytest.fixture
def api(start_app, jpeg_images, monkeypatch):
    """The application that the commands call. ann.jpg is an image of a person in its gallery."""
    Path("ann.jpg").write_bytes(jpeg_images["light"])
    with start_app() as client:

        def forward_request(request):
            response = client.request(
                request.method, str(request.url), content=request.read(), headers=dict(request.headers)
            )
            return httpx.Response(response.status_code, headers=dict(response.headers), content=response.content)

        set_request_handler(monkeypatch, forward_request)
        yield client


def run_command(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)))


def get_error_message(result):
    assert isinstance(result.exception, UserError), result
    return str(result.exception)


def write_person_directories(images_by_name):
    for name, jpeg in images_by_name.items():
        Path("people", name).mkdir(parents=True)
        Path("people", name, "1.JPG").write_bytes(jpeg)
        Path("people", name, "Thumbs.db").write_text("")


def test_register_suggests_add_to_for_an_existing_name(api):
    identity_id = json.loads(run_command("register", "Ann", "ann.jpg", "--json").stdout)["id"]
    message = get_error_message(run_command("register", "Ann", "ann.jpg"))
    assert f"already has that name; pass --add-to {identity_id}" in message
    assert "is Ann, not Bob" in get_error_message(run_command("register", "Bob", "ann.jpg", "--add-to", identity_id))
    result = run_command("register", "Ann", "ann.jpg", "--add-to", identity_id, "--json")
    assert json.loads(result.stdout) == api.get(f"/v1/identities/{identity_id}").json()
    assert len(api.get(f"/v1/identities/{identity_id}/images").json()["items"]) == 2


def test_search_json_output_equals_the_response_body(api, jpeg_images):
    expected = api.post("/v1/search", files={"image": jpeg_images["light"]}, data={"k": 1}).json()
    assert run_command("search", "ann.jpg", "-k", 1, "--json").stdout == json.dumps(expected) + "\n"


def test_register_directory_continues_after_a_failure_and_skips_existing_names(api, jpeg_images):
    write_person_directories(
        {"Ann Lee": jpeg_images["light"], "Zoe\u0308": jpeg_images["dark"], "Crowd": jpeg_images["street"]}
    )
    result = run_command("register-folder", "people")
    assert "1 of the people could not be registered" in get_error_message(result)
    assert "Crowd: not registered: 1.JPG shows" in result.stdout
    shutil.rmtree("people/Crowd")
    assert run_command("register-folder", "people").stdout.count("skipped") == 2
    named_identities = api.get("/v1/identities", params={"named": True}).json()["items"]
    assert [identity["name"] for identity in named_identities] == ["Zoë", "Ann Lee"]


def test_register_directory_stops_if_the_role_is_insufficient(api, jpeg_images, monkeypatch):
    write_person_directories({"Ann": jpeg_images["light"], "Bob": jpeg_images["dark"]})
    monkeypatch.setenv("CROSSCAM_API_KEY", create_key(api, "viewer")["key"])
    result = run_command("register-folder", "people")
    assert "needs the role operator" in get_error_message(result)
    assert result.stdout == ""


def test_connection_failure_and_missing_key_are_reported_with_advice(monkeypatch):
    def refuse_connection(_):
        raise httpx.ConnectError("refused")

    Path("ann.jpg").write_bytes(b"")
    set_request_handler(monkeypatch, refuse_connection)
    message = get_error_message(run_command("search", "ann.jpg"))
    assert message.endswith("(refused); start `crosscam serve` or pass --url")
    monkeypatch.delenv("CROSSCAM_API_KEY")
    assert "set CROSSCAM_API_KEY to the key" in get_error_message(run_command("search", "ann.jpg"))
