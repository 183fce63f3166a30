"""API keys, roles, the session cookie and the audit log."""

import re

import pytest

from app.api.dependencies import RequestContext
from gallery.repositories import change_log
from runtime.common.errors import UserError
from tests.app.api.helpers import build_auth_header, create_key, register_image, search_by_image
from tests.support.processes import API_KEY

ROLES = ["viewer", "operator", "admin"]
OPERATOR_ROUTES = """post /identities, patch /identities/1, post /identities/1/unregister, post /identities/1/hold,
    post /identities/1/merge, post /identities/1/split, post /identities/1/images, get /identities/1/export.csv,
    get /identities/1/report.html, patch /sightings/1, post /sightings/1/confirm, post /videos,
    patch /jobs/1, post /jobs/1/cancel, post /jobs/1/retry"""
ADMIN_ROUTES = """delete /identities/1, post /cameras, patch /cameras/1, delete /cameras/1, post /keys, get /keys,
    delete /keys/1, post /webhooks, get /webhooks, delete /webhooks/1, get /audit, delete /jobs/1"""
WEB_PAGE_HEADERS = {"Authorization": "", "X-Requested-With": "page"}


def list_protected_operations(api):
    """Return each OpenAPI operation except /health, by method and path. Path parameters are replaced by 1."""
    return {
        (method, re.sub(r"{\w+}", "1", path)): operation
        for path, operations in api.get("/openapi.json").json()["paths"].items()
        for method, operation in operations.items()
        if path != "/health"
    }


def test_every_route_requires_a_valid_key(api):
    operations = list_protected_operations(api)
    assert len(operations) > 15
    for header in ("", "Bearer", "Bearer wrong", f"Basic {API_KEY}"):
        for method, path in operations:
            response = api.request(method, path, headers={"Authorization": header})
            assert (response.status_code, response.json()["code"]) == (401, "unauthorized")


def test_every_route_requires_exactly_its_minimum_role(api):
    required_ranks = {
        tuple(route.replace(" /", " /v1/").split()): rank
        for rank, routes in ((1, OPERATOR_ROUTES), (2, ADMIN_ROUTES))
        for route in routes.split(",")
    }
    secrets = [create_key(api, role)["key"] for role in ROLES]
    operations = list_protected_operations(api)
    assert required_ranks.keys() < operations.keys()
    for (method, path), operation in operations.items():
        required_rank = required_ranks.get((method, path), 0)
        assert operation["x-role"] == ROLES[required_rank]
        assert method == "get" or required_rank or path in ("/v1/search", "/v1/session")
        url = re.sub(r"/1\b", "/999", path)
        if path == "/v1/events":
            url += "?after=999999"  # An unknown position ends the request, rather than opening a stream.
        assert api.request(method, url, headers={"Authorization": "Bearer"}).status_code == 401
        for rank, secret in enumerate(secrets):
            status = api.request(method, url, headers=build_auth_header(secret), content=b"{").status_code
            assert (status == 403) == (rank < required_rank), (method, url, rank)
            assert status not in (401, 500), (method, url, rank)


def test_session_cookie_is_same_origin_only_and_expires_with_its_key(api):
    key = create_key(api, "operator")
    response = api.post("/v1/session", headers=build_auth_header(key["key"]))
    assert all(flag in response.headers["set-cookie"].lower() for flag in ("httponly", "samesite=strict"))
    assert key["key"] not in response.headers["set-cookie"] + api.get("/v1/keys").text
    assert api.get("/v1/session", headers=WEB_PAGE_HEADERS).json() == {"name": "operator", "role": "operator"}
    assert api.post("/v1/search", headers=WEB_PAGE_HEADERS).status_code == 422
    assert api.post("/v1/session", headers=WEB_PAGE_HEADERS).status_code == 403
    assert api.post("/v1/search", headers={"Authorization": ""}).status_code == 401  # as a cross-site form sends it
    for origin in ("same-site", "cross-site"):
        assert api.get("/v1/crops/1", headers=WEB_PAGE_HEADERS | {"Sec-Fetch-Site": origin}).status_code == 401
    assert api.get("/v1/session", headers=build_auth_header(response.cookies["crosscam_session"])).status_code == 401
    assert api.delete(f"/v1/keys/{key['id']}").status_code == 204
    for headers in (WEB_PAGE_HEADERS, build_auth_header(key["key"])):
        assert api.get("/v1/session", headers=headers).status_code == 401


def test_sign_out_invalidates_the_session_on_the_server(api):
    cookie = api.post("/v1/session").cookies["crosscam_session"]
    assert api.delete("/v1/session", headers=WEB_PAGE_HEADERS).status_code == 204
    headers = WEB_PAGE_HEADERS | {"Cookie": f"crosscam_session={cookie}"}
    assert api.get("/v1/session", headers=headers).status_code == 401


@pytest.mark.parametrize(("url", "is_secure"), [("https://crosscam.example", True), (None, False)])
def test_cookie_is_secure_behind_a_tls_proxy(start_app, url, is_secure):
    with start_app(url=url) as api:
        assert ("; secure" in api.post("/v1/session").headers["set-cookie"].lower()) == is_secure


def test_stored_key_as_the_configured_key_keeps_its_role_and_its_revocation(start_app):
    with start_app() as api:
        key = create_key(api, "viewer")
    with start_app(api_key=key["key"]) as api:
        assert api.get("/v1/session", headers=build_auth_header(key["key"])).json()["role"] == "viewer"
    with start_app() as api:
        api.delete(f"/v1/keys/{key['id']}")
    with pytest.raises(UserError, match="revoked"), start_app(api_key=key["key"]):
        pass


def test_audit_log_records_actor_action_and_identity_without_the_name(api, jpeg_images):
    ann = register_image(api, jpeg_images["light"], "Annabel").json()
    api.headers.update(build_auth_header(create_key(api, "operator")["key"]))
    search_by_image(api, jpeg_images["light"], k=1)
    for url in (ann["picture_url"], f"/v1/identities/{ann['id']}", f"/v1/identities/{ann['id']}/export.csv"):
        assert api.get(url).is_success
    api.headers.update(build_auth_header(API_KEY))
    api.get("/v1/audit")  # Flushes the buffered entries, so that they precede the erasure.
    api.delete(f"/v1/identities/{ann['id']}")
    entries = api.get("/v1/audit", params={"identity_id": ann["id"]}).json()["items"]
    assert [(entry["key"], entry["action"]) for entry in reversed(entries)] == [
        ("api_key", "register"),
        ("operator", "search_for"),
        ("operator", "search"),
        ("operator", "view"),
        ("operator", "export"),
        ("api_key", "erase"),
    ]
    assert "Annabel" not in api.get("/v1/audit").text


def test_event_stream_is_audited_with_the_identities_that_it_names(start_app, jpeg_images, monkeypatch):
    async def iterate_once(_):
        yield

    monkeypatch.setattr(RequestContext, "iterate_while_authorized", iterate_once)
    with start_app() as api:
        identity_id = register_image(api, jpeg_images["light"], "Annabel").json()["id"]
        details = {"sighting_id": 1, "identity_id": identity_id, "camera": "door"}
        with api.app.state.context.gallery.write_transaction() as connection:
            change_log.publish_events(connection, "person_seen", [details])
        headers = build_auth_header(create_key(api, "viewer")["key"])
        assert "Annabel" in api.get("/v1/events", params={"after": 0}, headers=headers).text
        entries = api.get("/v1/audit", params={"key": "viewer"}).json()["items"]
    actions = {(entry["action"], entry["identity_id"]) for entry in entries}
    assert actions == {("stream_events", None), ("view", identity_id)}
