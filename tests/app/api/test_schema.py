"""Property-based testing of the whole API with schemathesis."""

import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode

from runtime.common.errors import UserError


def raise_resolution_error(*_, **__):
    raise socket.gaierror


def raise_camera_unreachable(*_, **__):
    raise UserError("this test connects to no camera", "camera_unreachable")


@pytest.mark.filterwarnings("ignore")
def test_no_request_causes_a_server_error(api, is_long_run, monkeypatch):
    # Generated URLs must never be connected to.
    monkeypatch.setattr("app.notifications.webhooks.socket.getaddrinfo", raise_resolution_error)
    monkeypatch.setattr("app.services.camera_service.check_stream", raise_camera_unreachable)
    monkeypatch.setattr("tracking.video.stream_reader.read_stream_frames", raise_camera_unreachable)
    api.app.state.context.shutdown_event.set()  # Streams end immediately.
    api.post("/v1/cameras", json={"name": "0", "url": "rtsp://127.0.0.1/a", "paused": True})
    schema = schemathesis.openapi.from_asgi("/openapi.json", api.app)
    statuses = []
    for result in schema.get_all_operations():
        operation = result.ok()
        cases = operation.as_strategy(GenerationMode.POSITIVE) | operation.as_strategy(GenerationMode.NEGATIVE)

        @settings(max_examples=200 if is_long_run else 8, suppress_health_check=list(HealthCheck))
        @given(cases)
        def check_status(case):
            response = case.call(headers={"Authorization": api.headers["Authorization"]})
            statuses.append(response.status_code)
            assert response.status_code < 500

        check_status()
    print(f"\n{len(statuses)} requests")
    assert {200, 404, 422} <= set(statuses)
