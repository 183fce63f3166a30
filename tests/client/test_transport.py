"""Dropped connections, non-API responses and invalid arguments, with a mock transport."""

from datetime import datetime

import httpx
import pytest

from crosscam_client import AlertEvent, Client, Event, errors

TIME_FIELD = '"time": "2026-01-04T15:00:00.000Z"'


def create_client(handler):
    return Client("http://127.0.0.1", "key", transport=httpx.MockTransport(handler))


def build_interrupted_stream(text):
    def generate_bytes():
        yield from (bytes([byte]) for byte in text.encode())
        raise httpx.ReadError("connection reset")

    return httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=generate_bytes())


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr("crosscam_client.streams.INITIAL_BACKOFF_SECONDS", 0)


def test_event_stream_resumes_after_the_last_complete_message():
    alert = f'{{{TIME_FIELD}, "sighting_id": 1, "identity_id": 2, "name": "A\u2028B", "camera": "door"}}'
    responses = [
        build_interrupted_stream("id: 4\n\n"),
        build_interrupted_stream(f"id: 4\n\n: ping\n\nevent: alert\ndata: {alert}\nid: 5\n\nid: 6\ndata: {{"),
        httpx.Response(502, text="Bad Gateway"),
        build_interrupted_stream(f'id: 5\n\nevent: future\r\ndata: {{{TIME_FIELD}, "size": 3}}\r\nid: 6\r\n\r\n'),
        httpx.Response(401, json={"code": "unauthorized", "message": "revoked"}),
    ]
    positions = []

    def handle_request(request):
        positions.append(request.headers.get("Last-Event-ID"))
        return responses.pop(0)

    with create_client(handle_request).stream_events() as events:
        first_event = next(events)
        second_event = next(events)
        with pytest.raises(errors.AuthenticationError):
            next(events)
    assert (type(first_event), first_event.id, first_event.name) == (AlertEvent, 5, "A\u2028B")
    assert (type(second_event), second_event.kind, second_event.raw["size"]) == (Event, "future", 3)
    assert positions == [None, "4", "5", "5", "6"]


def test_event_stream_raises_after_reconnect_timeout():
    responses = [build_interrupted_stream("id: 4\n\n")]

    def handle_request(_):
        if responses:
            return responses.pop()
        raise httpx.ConnectError("refused")

    events = create_client(handle_request).stream_events(reconnect_timeout=0)
    with pytest.raises(errors.TransportError, match=r"cannot reach the service at .* \(refused\)"):
        next(events)


@pytest.mark.parametrize("status_code", [200, 302, 502])
def test_non_api_response_is_an_error(status_code):
    client = create_client(lambda _: httpx.Response(status_code, html="<p>Sign in</p>"))
    for call in (client.get_health, client.get_metrics, client.stream_events, lambda: client.erase_identity(1)):
        with pytest.raises(errors.UnexpectedResponseError, match=f"answered {status_code}"):
            call()


def test_unknown_fields_and_enum_values_are_preserved():
    session = create_client(
        lambda _: httpx.Response(200, json={"name": "a", "role": "auditor", "site": 2})
    ).get_session()
    assert (session.role, session.site) == ("auditor", 2)


def test_invalid_arguments_send_no_request():
    client = create_client(lambda request: pytest.fail(f"unexpected request to {request.url}"))
    with pytest.raises(ValueError, match="since must be a timezone-aware"):
        next(client.iter_sightings(since=datetime(2026, 1, 4)))
    with pytest.raises(ValueError, match="url must be a path"):
        client.download_image("http://127.0.0.1/v1/crops/1")
    with pytest.raises(errors.ConfigurationError, match="CROSSCAM_API_KEY"):
        Client()
