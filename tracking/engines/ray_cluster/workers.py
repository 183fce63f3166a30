"""The code that runs on the cluster's nodes: an actor for a group of live cameras, and a task for a recording."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import ray

from runtime.common.errors import UserError
from runtime.common.records import Camera, SightingUpdate
from runtime.device import Device, DeviceChoice
from runtime.process_setup import configure_allocator, configure_environment, limit_library_threads
from tracking.engines.base import PreviewFrame
from tracking.engines.local import LocalEngine
from tracking.engines.offline import ResultChunk, process_sources
from tracking.engines.ray_cluster.resources import WorkerResources
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.pipeline import Pipeline
from tracking.video.source_discovery import Source
from tracking.video.stream_reader import CameraHealth

log = logging.getLogger(__name__)

MAX_BUFFERED_LOG_LINES = 1000

LogLine = tuple[int, str]
"""The level and the text of a worker's log record."""


@dataclass(frozen=True)
class WorkerConfig:
    """How a worker loads the same models as the gallery's process. It is sent to every node, so it holds no secrets."""

    load_models: Callable[[Device, int], ModelBundle]  # takes a device and a thread count; must be picklable
    fingerprints: dict[str, str]  # the expected result of `get_fingerprints`
    device: DeviceChoice
    thread_count: int | None
    max_fps: float


@dataclass(frozen=True)
class EngineUpdate:
    """A `CameraWorker`'s response: all that a poll needs, in a single remote call."""

    log_lines: list[LogLine]
    updates: list[SightingUpdate] = field(default_factory=list)
    health: dict[str, CameraHealth] = field(default_factory=dict)
    failure_seconds: float = 0  # for how long analysis has failed or hung on every connected camera


@dataclass(frozen=True)
class Recording:
    """A camera's video files, and all other inputs of its results except the models."""

    source: Source  # with absolute paths
    file_sizes: tuple[int, ...]  # in bytes
    start_time: float
    flush_interval_seconds: float


class _LogBuffer(logging.Handler):
    """Collects a worker's log, which is sent with its results so that the service has a single log and format."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[LogLine] = deque(maxlen=MAX_BUFFERED_LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, f"{socket.gethostname()}: {self.format(record)}"))

    def drain_lines(self) -> list[LogLine]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


class CameraWorker:
    """`start_engine` is called first. After that, `get_preview` may run concurrently with any other method."""

    def start_engine(self, config: WorkerConfig, resources: WorkerResources) -> EngineUpdate:
        self._log_buffer = _install_log_buffer()
        self._failure_start_time: float | None = None
        self._engine = LocalEngine(_create_pipeline(config, resources), config.max_fps)
        return EngineUpdate(self._log_buffer.drain_lines())

    def poll_engine(self, cameras: Sequence[Camera]) -> EngineUpdate:
        """Run `cameras`, and return what has changed since the previous call."""
        self._engine.set_cameras(cameras)
        updates = self._engine.drain_updates()
        health = self._engine.get_health()
        return EngineUpdate(self._log_buffer.drain_lines(), updates, health, self._measure_failure_seconds(health))

    def get_preview(self, camera: str) -> PreviewFrame | None:
        return self._engine.get_preview(camera)

    def close_engine(self) -> EngineUpdate:
        updates = self._engine.close()
        return EngineUpdate(self._log_buffer.drain_lines(), updates)

    def _measure_failure_seconds(self, health: Mapping[str, CameraHealth]) -> float:
        has_failure = any(camera_health.cause == "analysis" for camera_health in health.values())
        if not has_failure or any(camera_health.state == "live" for camera_health in health.values()):
            self._failure_start_time = None
            return 0
        if self._failure_start_time is None:
            self._failure_start_time = time.monotonic()
        return time.monotonic() - self._failure_start_time


def process_recording(
    config: WorkerConfig, resources: WorkerResources, recording: Recording
) -> Iterator[tuple[ResultChunk, list[LogLine]]]:
    """Track `recording`, and yield each chunk with the log lines since the previous chunk."""
    log_buffer = _install_log_buffer()
    source = recording.source
    for path, expected_size in zip(source.video_paths, recording.file_sizes, strict=True):
        if not path.is_file() or path.stat().st_size != expected_size:
            raise UserError(
                f"{path} is missing or differs on {socket.gethostname()}; "
                "every node needs the video files at the same path"
            )
    pipeline = _create_pipeline(config, resources)
    start_times = {source.camera: recording.start_time}
    stop_event = threading.Event()  # never set: Ray ends the task
    chunks = process_sources(
        pipeline, [source], start_times, config.max_fps, stop_event, recording.flush_interval_seconds
    )
    for chunk in chunks:
        yield chunk, log_buffer.drain_lines()


def get_fingerprints(models: ModelBundle) -> dict[str, str]:
    return {"embedder": models.embedder.weights.fingerprint, "detector": models.detector.weights.fingerprint}


def forward_logs(log_lines: Iterable[LogLine]) -> None:
    """Write a worker's `log_lines` to this process's log."""
    for level, text in log_lines:
        log.log(level, "%s", text)


def _install_log_buffer() -> _LogBuffer:
    log_buffer = _LogBuffer()
    logging.root.handlers = [log_buffer]  # replaces an earlier task's buffer, because Ray reuses processes
    for package in ("runtime", "tracking"):
        logging.getLogger(package).setLevel(logging.INFO)
    return log_buffer


def _create_pipeline(config: WorkerConfig, resources: WorkerResources) -> Pipeline:
    """Set up the worker's process and load its models.

    Raises a plain UserError, which Ray can serialize, with the node's id in its details.
    """
    configure_environment()
    configure_allocator()
    limit_library_threads()
    try:
        models = config.load_models("cuda" if resources.uses_gpu else "cpu", resources.thread_count)
        for role, fingerprint in get_fingerprints(models).items():
            if fingerprint != config.fingerprints[role]:
                raise UserError(f"the {role} has other weights than the gallery's; give every node the same model")
    except (UserError, OSError) as error:
        node_id = ray.get_runtime_context().get_node_id()
        raise UserError(f"the worker on {socket.gethostname()} was refused: {error}", node=node_id) from None
    return Pipeline(models)
