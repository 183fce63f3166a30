"""Tracks video files and streams until they end, without dropping frames to keep up with real time."""

import heapq
import logging
import math
import queue
import threading
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeVar

from runtime.common.errors import UserError
from runtime.common.records import SightingUpdate
from tracking.association.associator import IdentityAssociator
from tracking.pipeline.pipeline import Pipeline
from tracking.single_camera.sighting_builder import Observation
from tracking.video.frame import Frame, FrameGenerator, FrameRateLimiter
from tracking.video.source_discovery import Source

log = logging.getLogger(__name__)
Item = TypeVar("Item")

MIN_BATCH_SIZE = 8
MAX_QUEUED_FRAMES = 32  # of all sources together
MAX_START_TIME = datetime(2200, 1, 1, tzinfo=UTC).timestamp()
FLUSH_INTERVAL_SECONDS = 10  # of video


@dataclass
class CameraResults:
    """The tracking results of a camera."""

    times: list[float] = field(default_factory=list)  # of every frame, analyzed or not
    observations: list[Observation] = field(default_factory=list)
    announced_ids: dict[str, int] = field(default_factory=dict)  # each sighting's first identity id, by key

    def extend(self, later_results: "CameraResults") -> None:
        self.times += later_results.times
        self.observations += later_results.observations


@dataclass
class ResultChunk:
    """The results of all cameras for a flush interval."""

    end: float = -math.inf  # the time of the last frame
    camera_results: dict[str, CameraResults] = field(default_factory=lambda: defaultdict(CameraResults))
    updates: list[SightingUpdate] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def frame_count(self) -> int:
        return sum(len(results.times) for results in self.camera_results.values())


def validate_start_time(start: float) -> float:
    """Return `start`, in UTC seconds, or raise ValueError if it is out of range."""
    if not 0 <= start < MAX_START_TIME:
        raise ValueError(f"start must be between 1970-01-01 and 2200-01-01, got {start}")
    return start


def process_sources(
    pipeline: Pipeline,
    sources: Sequence[Source],
    start_times: Mapping[str, float],
    max_fps: float,
    stop_event: threading.Event,
    flush_interval_seconds: float = FLUSH_INTERVAL_SECONDS,
    resume_time: float = -math.inf,
) -> Generator[ResultChunk, None, None]:
    """Track the frames of all `sources` in time order, until they end or `stop_event` is set.

    Args:
        pipeline: The pipeline, which no other thread may use meanwhile.
        sources: A source per camera. A source that fails ends early, with a warning in the last chunk.
        start_times: The time of each camera's first frame, in UTC seconds.
        max_fps: The maximum number of analyzed frames per second and camera.
        stop_event: Ends all sources when it is set.
        flush_interval_seconds: The duration of video per chunk.
        resume_time: Frames before this time are decoded and counted, but not analyzed.
    """
    warnings: list[str] = []

    def read_frames(source: Source) -> FrameGenerator:
        start_time = start_times[source.camera]
        on_gpu = pipeline.processor.uses_gpu_decoding
        try:
            with closing(source.read_frames(start_time, on_gpu, warnings.append)) as frames:
                for frame in frames:
                    if stop_event.is_set():
                        return
                    yield frame
        except UserError as error:
            warnings.append(str(error))

    rate_limiters = {source.camera: FrameRateLimiter(max_fps) for source in sources}
    frame_iterators = [
        prefetch_items(read_frames(source), max(2, MAX_QUEUED_FRAMES // len(sources))) for source in sources
    ]
    batch_size = max(MIN_BATCH_SIZE, pipeline.processor.batch_size)
    batch: list[Frame] = []
    chunk = ResultChunk()
    last_flush_time = -math.inf
    for frame in heapq.merge(*frame_iterators, key=lambda frame: frame.time):
        chunk.camera_results[frame.camera].times.append(frame.time)
        chunk.end = frame.time
        if rate_limiters[frame.camera].should_process(frame.time) and frame.time >= resume_time:
            batch.append(frame)
        if frame.time - last_flush_time >= flush_interval_seconds:
            _process_batch(pipeline, batch, chunk, flush=True)
            chunk.updates = pipeline.drain_updates()
            yield chunk
            chunk = ResultChunk(frame.time)
            last_flush_time = frame.time
        elif len(batch) >= batch_size:
            _process_batch(pipeline, batch, chunk, flush=False)
    _process_batch(pipeline, batch, chunk, flush=True)
    chunk.updates = pipeline.drain_updates(close_all=True)
    chunk.warnings = warnings
    yield chunk


def _process_batch(pipeline: Pipeline, batch: list[Frame], chunk: ResultChunk, flush: bool) -> None:
    """Submit and empty `batch`. Add the observations of earlier batches to `chunk`, and with `flush` also its."""
    pipeline.submit_frames(batch)
    batch.clear()
    for result in pipeline.collect_results(flush=flush):
        if result.observations:
            chunk.camera_results[result.frame.camera].observations += result.observations


def store_chunks(
    associator: IdentityAssociator, cameras: Iterable[str], chunks: Iterable[ResultChunk]
) -> dict[str, CameraResults]:
    """Store the updates of `chunks`, and return the concatenated results of each camera."""
    camera_results = {camera: CameraResults() for camera in cameras}
    for chunk in chunks:
        for camera, results in chunk.camera_results.items():
            camera_results[camera].extend(results)
        for sighting in associator.store_updates(chunk.updates):
            camera_results[sighting.camera].announced_ids[sighting.key] = sighting.identity_id
        for warning in chunk.warnings:
            log.warning("%s", warning)
    return camera_results


def prefetch_items(items: Generator[Item, None, None], count: int) -> Iterator[Item]:
    """Yield `items`, which a background thread produces up to `count` in advance. Its exception is raised here."""
    # An item is wrapped in a tuple, to distinguish it from an exception and from None, which marks the end.
    message_queue: queue.Queue[tuple[Item] | Exception | None] = queue.Queue(count)
    cancel_event = threading.Event()

    def produce_items() -> None:
        try:
            with closing(items):
                for item in items:
                    message_queue.put((item,))
                    if cancel_event.is_set():
                        return
            message_queue.put(None)
        except Exception as error:
            message_queue.put(error)

    threading.Thread(target=produce_items, daemon=True).start()
    try:
        while (message := message_queue.get()) is not None:
            if isinstance(message, Exception):
                raise message
            yield message[0]
    finally:
        cancel_event.set()
        with suppress(queue.Empty):  # unblocks the producer
            while True:
                message_queue.get_nowait()
