"""The in-process engine: a reader thread per camera, and a thread that runs the pipeline on their latest frames."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from runtime.common.failure_log import FailureLog, describe_exception
from runtime.common.images import encode_jpeg, resize_to_max_side
from runtime.common.periodic_task import PeriodicTask
from runtime.common.records import Camera, SightingUpdate
from runtime.process_setup import release_free_memory
from tracking.engines.base import PreviewFrame, buffer_updates
from tracking.pipeline.pipeline import Pipeline
from tracking.single_camera.sighting_builder import Observation
from tracking.video.frame import Frame
from tracking.video.frame_clock import FRAME_CLOCK
from tracking.video.stream_reader import CameraHealth, StreamReader

log = logging.getLogger(__name__)

DRAIN_INTERVAL_SECONDS = 0.25  # between transfers of updates from the pipeline to the buffer
MEMORY_RELEASE_INTERVAL_SECONDS = 20
HEARTBEAT_TIMEOUT_SECONDS = 7  # without a completed iteration, after which the pipeline's thread counts as hung
PROBE_INTERVAL_SECONDS = 3  # without an analyzed frame, after which a frame is analyzed even if it shows no motion
ERROR_BACKOFF_SECONDS = 1
READER_STOP_TIMEOUT_SECONDS = 1  # for all readers together; a blocked reader ends with the process
PREVIEW_MAX_SIDE = 960
PREVIEW_JPEG_QUALITY = 80


@dataclass
class _AnalyzedFrame:
    frame: Frame
    observations: list[Observation]

    @cached_property
    def preview(self) -> PreviewFrame:
        image = self.frame.to_image()
        height, width = image.shape[:2]
        jpeg = encode_jpeg(resize_to_max_side(image, PREVIEW_MAX_SIDE), PREVIEW_JPEG_QUALITY)
        return PreviewFrame(self.frame.time, (width, height), jpeg, self.observations)


class LocalEngine:
    """Implements `Engine`. `max_fps` limits the frames that are analyzed per second and camera."""

    def __init__(self, pipeline: Pipeline, max_fps: float) -> None:
        self._pipeline = pipeline
        self._max_fps = max_fps
        self._readers: dict[str, StreamReader] = {}  # replaced whole, because the pipeline's thread iterates over it
        self._updates: dict[str, SightingUpdate] = {}
        self._updates_lock = threading.Lock()
        self._frame_event = threading.Event()
        self._stop_event = threading.Event()

        # Only the pipeline's thread writes these.
        self._analyzed_frames: dict[str, _AnalyzedFrame] = {}
        self._schedule: list[StreamReader] = []  # the live readers, least recently served first
        self._heartbeat_time = time.monotonic()
        self._last_success_time = time.monotonic()
        self._loop_failure: str | None = None
        self._failure_log = FailureLog(log)

        self._thread = threading.Thread(target=self._run_pipeline, name="pipeline", daemon=True)
        self._thread.start()
        self._memory_task = PeriodicTask("memory", release_free_memory, MEMORY_RELEASE_INTERVAL_SECONDS)

    def set_cameras(self, cameras: Sequence[Camera]) -> None:
        unused_readers = dict(self._readers)
        readers = {}
        for camera in cameras:
            if camera.name in unused_readers and unused_readers[camera.name].url == camera.url:
                readers[camera.name] = unused_readers.pop(camera.name)
            else:
                on_gpu = self._pipeline.processor.uses_gpu_decoding
                readers[camera.name] = StreamReader(camera.name, camera.url, self._max_fps, on_gpu, self._frame_event)
        for reader in unused_readers.values():
            reader.stop()
        self._pipeline.ignore_regions = {camera.name: camera.ignore_regions for camera in cameras}
        self._readers = readers

    def drain_updates(self) -> list[SightingUpdate]:
        with self._updates_lock:
            updates = list(self._updates.values())
            self._updates.clear()
        return updates

    def get_health(self) -> dict[str, CameraHealth]:
        return {name: self._get_reader_health(reader) for name, reader in self._readers.items()}

    def get_preview(self, camera: str) -> PreviewFrame | None:
        analyzed_frame = self._analyzed_frames.get(camera)
        return analyzed_frame.preview if analyzed_frame and not self._is_stalled() else None

    def close(self) -> list[SightingUpdate]:
        self._stop_event.set()
        self._memory_task.stop()
        self._thread.join(HEARTBEAT_TIMEOUT_SECONDS if self._is_stalled() else 4 * HEARTBEAT_TIMEOUT_SECONDS)
        readers = list(self._readers.values())
        self.set_cameras([])
        deadline = time.monotonic() + READER_STOP_TIMEOUT_SECONDS
        for reader in readers:
            reader.stop(timeout_seconds=max(0, deadline - time.monotonic()))
        return self.drain_updates()

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS

    def _get_reader_health(self, reader: StreamReader) -> CameraHealth:
        if reader.state != "live" or not self._is_stalled():
            return reader.get_health()
        if failure := self._loop_failure:
            return CameraHealth("offline", f"the analysis of its frames fails with {failure}", cause="analysis")
        reason = f"the analysis of its frames has not responded for over {HEARTBEAT_TIMEOUT_SECONDS} s"
        return CameraHealth("offline", reason, cause="analysis")

    def _run_pipeline(self) -> None:
        last_drain_time = time.monotonic()
        while not self._stop_event.is_set():
            try:
                self._frame_event.clear()
                if not self._process_next_batch():
                    self._frame_event.wait(DRAIN_INTERVAL_SECONDS)
                if time.monotonic() - last_drain_time >= DRAIN_INTERVAL_SECONDS:
                    last_drain_time = time.monotonic()
                    self._drain_pipeline()
                self._heartbeat_time = time.monotonic()
                self._loop_failure = None
            except Exception as error:
                self._failure_log.log_exception("Tracking failed, and continues with the next frames", error)
                self._loop_failure = describe_exception(error)
                self._pipeline.discard_pending_frames()
                self._stop_event.wait(ERROR_BACKOFF_SECONDS)
        self._drain_pipeline(close_all=True)

    def _process_next_batch(self) -> bool:
        """Submit the next batch, and track the previous batch meanwhile. Return whether any frame was available."""
        self._update_schedule()
        frames = self._take_next_frames()
        if frames:
            self._submit_batch(frames)
        self._collect_results(flush=not frames)
        failing_readers = [
            reader for reader in self._schedule if reader.monitor.failure and reader.name in self._analyzed_frames
        ]
        self._end_cameras(failing_readers)  # also discards tracker state that the failure may have left inconsistent
        return bool(frames)

    def _update_schedule(self) -> None:
        """Remove the readers that are no longer live, and put those that have become live first."""
        live_readers = [reader for reader in self._readers.values() if reader.state == "live"]
        live_set = set(live_readers)
        scheduled_set = set(self._schedule)
        self._end_cameras([reader for reader in self._schedule if reader not in live_set])
        new_readers = [reader for reader in live_readers if reader not in scheduled_set]
        self._schedule = new_readers + [reader for reader in self._schedule if reader in live_set]

    def _take_next_frames(self) -> dict[StreamReader, Frame]:
        """Take a frame from each of the first readers that have one, and move those to the end of the schedule."""
        ready_readers = [reader for reader in self._schedule if reader.latest_frames]
        frames = {}
        for reader in ready_readers[: self._pipeline.processor.batch_size]:
            with suppress(IndexError):  # the reader is now offline
                frames[reader] = reader.latest_frames.pop()
        self._schedule = [reader for reader in self._schedule if reader not in frames] + list(frames)
        return frames

    def _submit_batch(self, frames: Mapping[StreamReader, Frame]) -> None:
        is_probe_due = time.monotonic() - self._last_success_time > PROBE_INTERVAL_SECONDS
        for reader in frames:
            if is_probe_due or reader.monitor.needs_detection:
                self._pipeline.request_detection(reader.name)
        self._pipeline.submit_frames(list(frames.values()))

    def _collect_results(self, flush: bool) -> None:
        """Record the results of all submitted batches if `flush`, or else of all but the newest."""
        results = self._pipeline.collect_results(flush=flush, on_batch_error=self._log_batch_error)
        readers = {reader.name: reader for reader in self._schedule} if results else {}
        for result in results:
            reader = readers[result.frame.camera]
            if result.error is None:
                self._record_success(reader, result.frame, result.observations)
            else:
                self._record_failure(reader, result.error)

    def _end_cameras(self, readers: Sequence[StreamReader]) -> None:
        """Close the sightings of `readers`, which must still be in the schedule."""
        if readers:
            self._collect_results(flush=True)
        for reader in readers:
            self._pipeline.end_camera(reader.name)
            self._analyzed_frames.pop(reader.name, None)

    def _log_batch_error(self, error: Exception) -> None:
        self._failure_log.log_exception("Analyzing a batch failed; its frames are retried separately", error)

    def _record_failure(self, reader: StreamReader, error: Exception) -> None:
        self._failure_log.log_exception(f"Analyzing a frame of camera {reader.name} failed", error)
        reader.monitor.record_failure(time.monotonic(), describe_exception(error))
        if reader.monitor.failure:
            reader.analysis_timings.clear()

    def _record_success(self, reader: StreamReader, frame: Frame, observations: list[Observation] | None) -> None:
        """`observations` is None for a frame that was skipped for lack of motion."""
        now = time.monotonic()
        if observations is None:
            previous_frame = self._analyzed_frames.get(reader.name)
            observations = previous_frame.observations if previous_frame else []
        else:
            self._last_success_time = now
            reader.monitor.record_success(now)
        if not reader.monitor.failure:
            self._analyzed_frames[reader.name] = _AnalyzedFrame(frame, observations)
            reader.analysis_timings.append((now, FRAME_CLOCK.get_time() - frame.time))

    def _drain_pipeline(self, close_all: bool = False) -> None:
        updates = self._pipeline.drain_updates(close_all)
        with self._updates_lock:
            buffer_updates(self._updates, updates)
