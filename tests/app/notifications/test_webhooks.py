"""Delivery of events to webhooks."""

import ipaddress
import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import standardwebhooks

from app.notifications import dispatcher
from app.notifications.webhooks import WebhookSink, is_reserved_address
from gallery.repositories import change_log, webhooks
from tests.app.api.helpers import register_image
from tests.app.notifications.helpers import publish_offline_events
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr(dispatcher, "POLL_INTERVAL_SECONDS", 0.01)


@contextmanager
def run_receiver(statuses):
    """Respond with `statuses` in order, and then with 204. Yield the URL and the list of (headers, body) received."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((dict(self.headers), body))
            self.send_response(statuses.pop(0) if statuses else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook", requests
        finally:
            server.shutdown()


def create_webhook(gallery, url, kinds=()):
    with gallery.write_transaction() as connection:
        return webhooks.create_webhook(connection, url, list(kinds))


def read_webhook(gallery):
    with gallery.read_transaction() as connection:
        (webhook,) = webhooks.list_webhooks(connection)
    return webhook


def fetch_webhook(api):
    (webhook,) = api.get("/v1/webhooks").json()["items"]
    return webhook


def start_dispatcher(gallery):
    return closing(dispatcher.EventDispatcher(gallery, WebhookSink(read_webhook(gallery))))


def test_events_are_signed_and_retried_in_order_across_a_restart(start_app, jpeg_images):
    statuses = [500] * 100_000
    with run_receiver(statuses) as (url, requests):
        with start_app() as api:
            secret = api.post("/v1/webhooks", json={"url": url, "events": ["identity_changed"]}).json()["secret"]
            identity_id = register_image(api, jpeg_images["light"]).json()["id"]
            for name in "abc":
                api.patch(f"/v1/identities/{identity_id}", json={"name": name})
            wait_until(lambda: fetch_webhook(api)["failure"] == "the receiver answered 500")
            assert secret not in api.get("/v1/webhooks").text
            assert "crosscam_webhooks_failing 1" in api.get("/metrics").text
        failed_count = len(requests)
        statuses[:] = [302, 204, 422, 413, 422]
        with start_app() as api:
            wait_until(lambda: len(requests) >= failed_count + 6 and fetch_webhook(api)["failure"] is None)
            assert fetch_webhook(api)["skipped_count"] == 1
            assert "crosscam_webhook_events_skipped 1" in api.get("/metrics").text
    events = [standardwebhooks.Webhook(secret).verify(body, headers) for headers, body in requests]
    first_id, rejected_id, last_id = sorted({event["id"] for event in events})
    assert [event["id"] for event in events[-6:]] == [first_id] * 2 + [rejected_id] * 3 + [last_id]
    assert {(event["event"], event["identity_id"]) for event in events} == {("identity_changed", identity_id)}


def test_status_400_is_retried_and_reported_until_the_receiver_accepts(gallery):
    statuses = [400] * 100_000
    with run_receiver(statuses) as (url, requests):
        create_webhook(gallery, url)
        publish_offline_events(gallery, ["first", "second"])
        with start_dispatcher(gallery):
            wait_until(lambda: len(requests) >= 2 * dispatcher.MAX_REJECTIONS)
            assert {json.loads(body)["camera"] for _, body in requests} == {"first"}
            assert read_webhook(gallery).failure == "the receiver answered 400"
            statuses.clear()
            wait_until(lambda: read_webhook(gallery).failure is None)
            wait_until(lambda: json.loads(requests[-1][1])["camera"] == "second")
    assert read_webhook(gallery).skipped_count == 0


def test_skipping_an_event_keeps_the_failure(gallery):
    with run_receiver([422] * dispatcher.MAX_REJECTIONS) as (url, _):
        create_webhook(gallery, url)
        publish_offline_events(gallery, ["door"])
        with start_dispatcher(gallery):
            wait_until(lambda: read_webhook(gallery).skipped_count == 1)
    assert read_webhook(gallery).failure == "the receiver answered 422"


def test_webhook_behind_the_trimmed_log_receives_the_gap(gallery, monkeypatch):
    monkeypatch.setattr(change_log, "MAX_CHANGE_COUNT", 2)
    with run_receiver([]) as (url, requests):
        position = create_webhook(gallery, url, ["camera_offline"]).position
        publish_offline_events(gallery, "abcde")
        with gallery.write_transaction() as connection:
            change_log.trim_changes(connection, change_log.get_last_position(connection))
        with start_dispatcher(gallery):
            wait_until(lambda: read_webhook(gallery).position == position + 5)
    gap, *events = (json.loads(body) for _, body in requests)
    assert (gap["event"], gap["after_id"], gap["through_id"]) == ("events_missed", position, position + 3)
    assert [event["camera"] for event in events] == ["d", "e"]
    assert read_webhook(gallery).skipped_count == 1


def test_malformed_webhook_url_is_refused(start_app):
    with start_app() as api:
        for url in ("file:///etc/hosts", "hook", "http://", "http://127.0.0.1:99999/"):
            assert api.post("/v1/webhooks", json={"url": url}).json()["code"] == "invalid_url"


def test_link_local_addresses_are_reserved_and_private_addresses_are_not():
    expected = {"169.254.0.1": True, "::ffff:169.254.0.1": True, "fe80::1": True, "10.0.0.1": False, "::1": False}
    assert {address: is_reserved_address(ipaddress.ip_address(address)) for address in expected} == expected
