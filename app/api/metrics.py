"""Prometheus metrics. Labels contain routes and cameras, never people."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.dependencies import AppContext
from app.notifications import mqtt
from app.services.camera_service import CameraService
from gallery.gallery import Gallery
from gallery.maintenance import retention
from gallery.repositories import webhooks
from gallery.repositories.metadata import get_metadata_value
from gallery.repositories.people import sightings
from runtime.backends.acceleration import list_stage_statuses

# The `route` label is the operation id, except for these. Dashboards depend on the values.
ROUTE_LABELS_BY_OPERATION_ID = {
    "create_key": "add_key",
    "create_session": "sign_in",
    "create_webhook": "add_webhook",
    "delete_session": "sign_out",
    "get_camera_view": "get_view",
    "get_health": "health",
    "get_metrics": "metrics",
    "get_web_page": "home",
    "list_audit_entries": "list_audit",
    "list_identity_sightings": "list_own_sightings",
    "register_identity": "register",
    "set_identity_hold": "hold_identity",
    "set_sighting_hold": "change_sighting",
    "stream_events": "listen",
    "stream_frames": "watch",
    "update_camera": "change_camera",
    "update_identity": "change_identity",
    "update_job": "retime_job",
}


class _CameraCollector(Collector):
    def __init__(self, camera_service: CameraService) -> None:
        self._camera_service = camera_service

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("crosscam_camera_up", "1 if live, 0 if not; absent while paused", labels=["camera"])
        fps = GaugeMetricFamily("crosscam_camera_fps", "Frames analyzed per second", labels=["camera"])
        delay = GaugeMetricFamily(
            "crosscam_camera_delay_seconds", "From a frame's timestamp to the end of its analysis", labels=["camera"]
        )
        for status in self._camera_service.list_statuses():
            if status.camera.paused:
                continue
            labels = [status.camera.name]
            up.add_metric(labels, status.health.state == "live")
            if status.health.fps is not None:
                fps.add_metric(labels, status.health.fps)
            if status.health.delay is not None:
                delay.add_metric(labels, status.health.delay)
        yield from (up, fps, delay)


class _GalleryCollector(Collector):
    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery

    def collect(self) -> Iterator[Metric]:
        with self._gallery.read_transaction() as connection:
            last_sighting_id = sightings.get_last_sighting_id(connection)
            stored_bytes = retention.get_stored_bytes(connection)
            stored_webhooks = webhooks.list_webhooks(connection)
            mqtt_failure = get_metadata_value(connection, mqtt.FAILURE_METADATA_KEY)
        free_bytes = self._gallery.disk.get_free_bytes()
        failing_count = sum(webhook.failure is not None for webhook in stored_webhooks)
        skipped_count = sum(webhook.skipped_count for webhook in stored_webhooks)
        yield GaugeMetricFamily("crosscam_last_sighting_id", "Increases with each new sighting", last_sighting_id)
        yield GaugeMetricFamily("crosscam_sighting_bytes", "Images and embeddings, as max_disk_gb counts", stored_bytes)
        yield GaugeMetricFamily("crosscam_disk_free_bytes", "Free space on the data directory's disk", free_bytes)
        yield GaugeMetricFamily("crosscam_crops", "Crops in the index", len(self._gallery.index))
        yield GaugeMetricFamily("crosscam_webhooks_failing", "Webhooks whose last delivery failed", failing_count)
        yield GaugeMetricFamily("crosscam_webhook_events_skipped", "The sum of skipped_count", skipped_count)
        yield GaugeMetricFamily("crosscam_mqtt_failing", "1 if the last MQTT delivery failed", bool(mqtt_failure))


class _StageCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        on_gpu = GaugeMetricFamily(
            "crosscam_stage_on_gpu", "1 if the stage runs on the GPU, 0 if on the CPU", labels=["stage", "method"]
        )
        fallbacks = CounterMetricFamily(
            "crosscam_gpu_fallbacks", "Times that the stage fell back to a slower method", labels=["stage"]
        )
        for status in list_stage_statuses():
            on_gpu.add_metric([status.stage, status.method], status.method.startswith("cuda"))
            fallbacks.add_metric([status.stage], status.fallback_count)
        yield on_gpu
        yield fallbacks


def create_metrics_registry(context: AppContext) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_CameraCollector(context.camera_service))
    registry.register(_GalleryCollector(context.gallery))
    registry.register(_StageCollector())
    return registry


def _get_route_label(scope: Scope) -> str:
    operation_id: str | None = getattr(scope.get("route"), "operation_id", None)
    if operation_id is None:  # FastAPI's documentation routes, static files, and requests that reached no route
        return getattr(scope.get("endpoint"), "__name__", "other")
    return ROUTE_LABELS_BY_OPERATION_ID.get(operation_id, operation_id)


class TimingMiddleware:
    """Records the latency of each request, by route and status."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._latency = Histogram(
            "crosscam_request_seconds", "Time until the response starts", ["route", "status"], registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def send_and_record_latency(message: Message) -> None:
            if message["type"] == "http.response.start":
                elapsed_seconds = time.perf_counter() - start_time
                self._latency.labels(_get_route_label(scope), message["status"]).observe(elapsed_seconds)
            await send(message)

        await self._app(scope, receive, send_and_record_latency)
