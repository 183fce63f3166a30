"""The OpenAPI document, as client generators and the docs page use it."""

import re

import pytest

from app.api.metrics import ROUTE_LABELS_BY_OPERATION_ID
from app.api.schemas.events import EVENT_MODELS
from app.notifications.events import read_events
from crosscam_client import Client
from crosscam_client.events import EVENT_CLASSES_BY_KIND
from tests.app.api.helpers import register_image

EVENT_MODELS_BY_KIND = {model.model_fields["event"].default: model for model in EVENT_MODELS}


@pytest.fixture
def api(start_app):
    with start_app() as client:
        yield client


@pytest.fixture
def document(api):
    return api.get("/openapi.json").json()


def list_operations(document):
    return [operation for operations in document["paths"].values() for operation in operations.values()]


def test_docs_page_is_public_and_self_hosted(api):
    del api.headers["Authorization"]
    links = re.findall(r'(?:src|href)="([^"]+)"', api.get("/docs").text)
    assert links
    assert all(link.startswith("/") and api.get(link).status_code == 200 for link in links)


def test_operation_ids_are_unique_and_match_the_client_methods(document):
    operation_ids = [operation["operationId"] for operation in list_operations(document)]
    assert len(set(operation_ids)) == len(operation_ids)
    # An iter_ method requests every page of its list_ operation.
    method_names = {re.sub("^iter_", "list_", name) for name in dir(Client)}
    assert set(operation_ids) - method_names == {"search", "list_identity_sightings"}
    assert ROUTE_LABELS_BY_OPERATION_ID.keys() - set(operation_ids) == {"get_web_page"}


def test_schema_names_are_explicit_and_equal_their_titles(document):
    for name, schema in document["components"]["schemas"].items():
        assert re.fullmatch("[A-Za-z]+", name)
        assert schema["title"] == name


def test_every_response_has_a_media_type_that_generators_support(document):
    for operation in list_operations(document):
        for status, response in operation["responses"].items():
            if media_types := list(response.get("content", ())):
                pattern = r"text/.*|application/(json|octet-stream)"
                assert any(re.fullmatch(pattern, media_type) for media_type in media_types), operation["operationId"]
                assert status.startswith("2") or media_types[0] == "application/json", operation["operationId"]


def test_event_stream_references_a_schema_for_each_kind(document):
    stream_content = document["paths"]["/v1/events"]["get"]["responses"]["200"]["content"]["text/event-stream"]
    fields_by_kind = {}
    for reference in stream_content["itemSchema"]["properties"]["data"]["contentSchema"]["anyOf"]:
        schema_name = reference["$ref"].removeprefix("#/components/schemas/")
        properties = document["components"]["schemas"][schema_name]["properties"]
        fields_by_kind[properties["event"]["const"]] = set(properties) - {"event"}
    expected = {kind: set(model.model_fields) - {"kind"} for kind, model in EVENT_CLASSES_BY_KIND.items()}
    assert fields_by_kind == expected


def test_published_events_have_the_fields_of_their_schemas(api, jpeg_images):
    path = f"/v1/identities/{register_image(api, jpeg_images['light']).json()['id']}"
    sighting_id = api.get(f"{path}/sightings").json()["items"][0]["id"]
    split_id = api.post(f"{path}/split", json={"sighting_ids": [sighting_id]}).json()["id"]
    api.post(f"{path}/merge", json={"identity_id": split_id})
    api.patch(path, json={"watched": True})
    api.post(f"{path}/unregister")
    api.delete(path)
    events, _ = read_events(api.app.state.context.gallery, 0)
    assert len({event.kind for event in events}) >= 7
    for event in events:
        assert set(event.details) == set(EVENT_MODELS_BY_KIND[event.kind].model_fields) - {"id", "event"}
