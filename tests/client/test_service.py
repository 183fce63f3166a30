"""The client against the real service and its OpenAPI schema."""

import inspect
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from importlib.metadata import distribution
from pathlib import Path
from typing import get_args, get_origin

import httpx
import pytest
from pydantic import TypeAdapter

import crosscam_client
from app.notifications.events import GAP_KIND
from crosscam_client import Client, errors
from crosscam_client.events import EVENT_CLASSES_BY_KIND
from crosscam_client.models import Page
from gallery.repositories.change_log import EventKind
from tests.support.processes import API_KEY, find_free_port

START = datetime(2026, 1, 4, 15, tzinfo=UTC)
SAMPLE_ARGUMENTS = {"image": b"1", "images": b"1", "video": b"1", "metadata": {}, "include": [1], "sighting_ids": [1]}
SAMPLE_ARGUMENTS |= {"url": "/v1/crops/1", "external_id": "1", "name": "1", "idempotency_key": "1", "box": "1"}


@pytest.fixture(scope="module")
def openapi(service_url):
    return httpx.get(f"{service_url}/openapi.json", trust_env=False).json()


@pytest.fixture(scope="module")
def recorded_calls():
    """Call every method with all of its arguments. Return (method, request) by operation."""
    calls = defaultdict(list)

    def record_request(request):
        calls[request.method.lower(), re.sub(r"/1\b", "/{}", request.url.path)].append((method, request))
        return httpx.Response(404, json={"code": "not_found", "message": "recorded"})

    client = Client("http://127.0.0.1", API_KEY, transport=httpx.MockTransport(record_request))
    for name, method in inspect.getmembers(client, inspect.ismethod):
        if name.startswith("_") or name == "close":
            continue
        parameters = inspect.signature(method).parameters
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        # An optional identity_id selects another path.
        for names in (parameters, {*parameters} - {"identity_id"} | {*required}):
            with suppress(errors.NotFoundError):
                result = method(**{name: SAMPLE_ARGUMENTS.get(name, 1) for name in names})
                if isinstance(result, Iterator):
                    next(result)
    return calls


def index_operations(openapi):
    return {
        (verb, re.sub(r"{\w+}", "{}", path)): operation
        for path, operations in openapi["paths"].items()
        for verb, operation in operations.items()
    }


def resolve_reference(schema, document):
    if "$ref" not in schema:
        return schema
    for segment in schema["$ref"].split("/")[1:]:
        document = document[segment]
    return document


def normalize_schema(schema, document):
    """Reduce a JSON schema to its types, formats, fields and required fields."""
    schema = resolve_reference(schema, document)
    if "anyOf" in schema:
        return [normalize_schema(option, document) for option in schema["anyOf"]]
    if "properties" in schema:
        required = schema.get("required", ())
        fields = schema["properties"].items()
        return {name: (normalize_schema(field, document), name in required) for name, field in fields}
    if schema["type"] == "array":
        return "array", normalize_schema(schema.get("items") or schema["prefixItems"][0], document)
    return schema["type"], schema.get("format")


def list_sent_fields(request):
    names = {*request.url.params, *request.headers}
    content_type = request.headers.get("content-type", "")
    if "json" in content_type:
        return names | set(json.loads(request.content))
    if "multipart" in content_type:
        return names | set(re.findall(r'; name="(\w+)"', request.content.decode()))
    return names | set(httpx.QueryParams(request.content.decode()))


def test_every_operation_and_parameter_has_a_client_method(openapi, recorded_calls):
    operations = index_operations(openapi)
    assert set(recorded_calls) == set(operations)
    for key, operation in operations.items():
        expected = {field["name"].lower() for field in operation.get("parameters", ()) if field["in"] != "path"}
        for content in operation.get("requestBody", {}).get("content", {}).values():
            expected |= set(resolve_reference(content["schema"], openapi)["properties"])
        sent_fields = {name for _, request in recorded_calls[key] for name in list_sent_fields(request)}
        # The iterators send `cursor` from the second page on, and `after` is sent as Last-Event-ID.
        assert expected - {"cursor", "after"} <= sent_fields, key


def test_response_models_match_their_schemas(openapi, recorded_calls):
    compared_count = 0
    for key, operation in index_operations(openapi).items():
        (response,) = (response for status, response in operation["responses"].items() if status.startswith("2"))
        if content := response.get("content", {}).get("application/json"):
            for method, _ in recorded_calls[key]:
                annotation = inspect.signature(method).return_annotation
                if get_origin(annotation) in (list, Iterator):
                    annotation = Page[get_args(annotation)[0]]
                schema = TypeAdapter(annotation).json_schema()
                assert normalize_schema(schema, schema) == normalize_schema(content["schema"], openapi), key
                compared_count += 1
    assert compared_count > 60


def test_every_event_kind_has_a_class():
    assert set(EVENT_CLASSES_BY_KIND) == {*get_args(EventKind), GAP_KIND}


def test_identity_writes_use_versions_and_idempotency_keys(client, jpeg_images):
    Path("dark.jpg").write_bytes(jpeg_images["dark"])
    options = {"external_id": "7", "metadata": {"floor": 2}, "taken": START, "idempotency_key": "first"}
    identity = client.register_identity("Bo", "dark.jpg", **options)
    assert client.register_identity("Bo", [jpeg_images["dark"]], **options).id == identity.id
    (image,) = client.list_images(identity.id)
    assert image.taken == START
    assert client.download_image(image.url).startswith(b"\xff\xd8")
    with Path("dark.jpg").open("rb") as file, pytest.raises(errors.ConflictError) as conflict:
        client.register_identity("bo", file)
    assert (conflict.value.code, conflict.value.details) == ("name_exists", {"identity_id": identity.id})

    assert client.update_identity(identity.id, watched=True, version=identity.version).external_id == "7"
    with pytest.raises(errors.PreconditionFailedError):
        client.erase_identity(identity.id, version=identity.version)
    assert client.update_identity(identity.id, external_id=None).external_id is None
    entries = list(client.iter_audit_entries(page_size=1))
    assert len(entries) > 2
    assert entries == list(client.iter_audit_entries())
    client.erase_identity(identity.id)
    with pytest.raises(errors.NotFoundError):
        client.get_identity(identity.id)


def test_uploaded_video_is_searchable(client, service_url, video_directory, jpeg_images):
    with subprocess.Popen(["cat", video_directory / "hall.mp4"], stdout=subprocess.PIPE) as process:
        job = client.upload_video(process.stdout, camera="hall", start=START)
    assert client.wait_for_job(job.id, timeout=120, poll_interval=0.1).state == "done"
    assert client.upload_video(video_directory / "hall.mp4", camera="hall", start=START).id == job.id
    (sighting,) = client.iter_sightings(camera="hall", since=START, until=START + timedelta(minutes=1))
    assert client.set_sighting_hold(sighting.id, held=False) == sighting
    assert client.search_by_sighting(sighting.id).people[0].box is None
    assert b"hall" in client.export_csv(sighting.identity.id)
    result = client.search_by_image(jpeg_images["light"])
    assert result.people[0].matches[0].identity.id == sighting.identity.id
    with httpx.Client(headers={"Authorization": f"Bearer {API_KEY}"}, trust_env=False) as http_client:
        expected = http_client.post(f"{service_url}/v1/search", files={"image": jpeg_images["light"]}).json()
    assert json.dumps(result.raw) == json.dumps(expected)
    with client.stream_events(after=0) as events:
        event = next(event for event in events if isinstance(event, crosscam_client.SightingAppearedEvent))
    assert event.sighting_id == sighting.id
    client.remove_job(job.id)


def test_administration_round_trips(client, service_url):
    key = client.create_key("reader", "viewer")
    with Client(service_url, key.key) as viewer:
        assert viewer.create_session().role == "viewer"
        viewer.delete_session()
        with pytest.raises(errors.ForbiddenError):
            viewer.list_keys()
        client.revoke_key(key.id)
        with pytest.raises(errors.AuthenticationError):
            viewer.stream_events()
    webhook = client.create_webhook(f"{service_url}/receiver", events=["alert"])
    assert [listed_webhook.events for listed_webhook in client.list_webhooks()] == [["alert"]]
    client.remove_webhook(webhook.id)
    assert "crosscam_" in client.get_metrics()


def test_loopback_requests_bypass_the_proxy(service_url, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    with Client(service_url, API_KEY) as client:
        assert client.get_health().status == "ok"


def test_camera_names_are_percent_encoded(client):
    name = "Tür #1? 100%41"
    camera = client.add_camera(name, "rtsp://127.0.0.1/paused", paused=True)
    triangle = [[0, 0], [1, 0], [1, 1]]
    assert client.update_camera(name, ignore=[triangle], version=camera.version).ignore == [triangle]
    client.remove_camera(name)
    assert [camera.name for camera in client.list_cameras()] == ["door"]
    for invalid_name in ("", "..", "door/view"):
        with pytest.raises(ValueError, match="name must not"):
            client.remove_camera(invalid_name)


def test_live_stream_yields_complete_frames(client):
    client.update_camera("door", paused=False)
    with closing(client.stream_frames("door")) as frames:
        images = [next(frames), next(frames), client.get_camera_view("door").decode_image()]
    client.update_camera("door", paused=True)
    assert all(image.startswith(b"\xff\xd8") and image.endswith(b"\xff\xd9") for image in images)


def test_script_with_an_app_package_needs_only_client_dependencies(service_url, jpeg_images, tmp_path):
    site_directory = tmp_path / "site-packages"
    site_directory.mkdir()
    (site_directory / "crosscam_client").symlink_to(Path(crosscam_client.__file__).parent)
    pending_names = ["httpx", "pydantic"]
    while pending_names:
        package = distribution(pending_names.pop())
        pending_names += [re.match(r"[\w.-]+", line)[0] for line in package.requires or () if ";" not in line]
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_directory / name).exists():
                (site_directory / name).symlink_to(package.locate_file(name))
    Path("app").mkdir()
    Path("app/__init__.py").write_text("NAME = 'Ann Lee'")
    Path("image.jpg").write_bytes(jpeg_images["light"])
    Path("script.py").write_text("""
from importlib.util import find_spec
import app
from crosscam_client import Client, IdentityChangedEvent

assert not any(map(find_spec, ["app.api", "gallery", "runtime", "tracking", "fastapi", "numpy"]))
with Client() as client, client.stream_events() as events:
    identity = client.register_identity(app.NAME, "image.jpg")
    print(client.search_by_image("image.jpg").people[0].matches[0].identity.name)
    client.update_identity(identity.id, watched=True)
    print(next(event for event in events if isinstance(event, IdentityChangedEvent)).identity_id == identity.id)
    client.erase_identity(identity.id)
""")
    environment = {"PYTHONPATH": str(site_directory), "CROSSCAM_URL": service_url, "CROSSCAM_API_KEY": API_KEY}
    output = subprocess.check_output([sys.executable, "-S", "script.py"], env=os.environ | environment, timeout=60)
    assert output == b"Ann Lee\nTrue\n"
