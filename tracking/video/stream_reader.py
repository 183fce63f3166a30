"""A thread that reads one live camera and reconnects after failures."""

import logging
import threading
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runtime.common.errors import UserError
from runtime.common.failure_log import FailureLog
from tracking.engines.analysis_monitor import AnalysisMonitor
from tracking.video.file_source import loop_video_frames
from tracking.video.frame import Frame, FrameGenerator, FrameRateLimiter
from tracking.video.rtsp_source import read_stream_frames
from tracking.video.rtsp_url import is_url

log = logging.getLogger(__name__)

CameraState = Literal["connecting", "live", "paused", "offline"]
FailureCause = Literal["stream", "analysis", "worker", "storage"]
MIN_RETRY_DELAY_SECONDS = 1
MAX_RETRY_DELAY_SECONDS = 15
FRAME_TIMEOUT_SECONDS = 25  # longer than the timeouts of rtsp_source, so it expires only if the decoder hangs
TIMING_WINDOW_FRAME_COUNT = 20


@dataclass(frozen=True)
class CameraHealth:
    state: CameraState
    reason: str | None = None
    fps: float | None = None  # analyzed frames per second
    delay: float | None = None  # seconds from a frame's timestamp to the end of its analysis
    cause: FailureCause | None = None  # the stage that failed, while the state is offline


class StreamReader:
    """Buffers only the latest frame, so that an overloaded machine drops frames instead of accumulating latency.

    The reader sets `frame_event` whenever it buffers a frame. The consumer pops `latest_frames`, and reports to
    `monitor` and `analysis_timings`.
    """

    def __init__(self, name: str, url: str, max_fps: float, on_gpu: bool, frame_event: threading.Event) -> None:
        self.name = name
        self.url = url
        self.latest_frames: deque[Frame] = deque(maxlen=1)
        # For each analyzed frame: the monotonic time of completion, and the delay in seconds.
        self.analysis_timings: deque[tuple[float, float]] = deque(maxlen=TIMING_WINDOW_FRAME_COUNT)
        self.state: CameraState = "connecting"  # of the connection only; `get_health` includes the analysis
        self.monitor = AnalysisMonitor()
        self._on_gpu = on_gpu
        self._last_frame_time = time.monotonic()
        self._failure_log = FailureLog(log)
        self._offline_reason: str | None = None
        self._rate_limiter = FrameRateLimiter(max_fps)
        self._frame_event = frame_event
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_reconnect_loop, name=f"camera {name}", daemon=True)
        self._thread.start()

    def stop(self, timeout_seconds: float = 0) -> None:
        """Signal the thread to exit, and wait up to `timeout_seconds` for it."""
        self._stop_event.set()
        self._thread.join(timeout_seconds)

    def get_health(self) -> CameraHealth:
        state = self.state
        if state != "live":
            return CameraHealth(state, self._offline_reason, cause="stream" if state == "offline" else None)
        if time.monotonic() - self._last_frame_time > FRAME_TIMEOUT_SECONDS:
            return CameraHealth("offline", f"no frame was decoded for {FRAME_TIMEOUT_SECONDS} s", cause="stream")
        if failure := self.monitor.failure:
            return CameraHealth("offline", f"the analysis of its frames fails with {failure}", cause="analysis")
        if not self.monitor.has_succeeded:
            return CameraHealth("connecting")
        timings = list(self.analysis_timings)
        if len(timings) < 2:
            return CameraHealth("live")
        first_time, _ = timings[0]
        last_time, last_delay = timings[-1]
        fps = (len(timings) - 1) / max(last_time - first_time, 1e-3)
        return CameraHealth("live", fps=round(fps, 1), delay=round(last_delay, 2))

    def _run_reconnect_loop(self) -> None:
        retry_delay = 0
        while not self._stop_event.wait(retry_delay):
            try:
                self._read_frames()
                reason = "the stream ended"
            except UserError as error:
                reason = str(error)
            except Exception as error:
                self._failure_log.log_exception(f"Reading camera {self.name} failed", error)
                reason = "an internal error; see the log"
            if self._stop_event.is_set():
                return
            if reason != self._offline_reason:
                log.warning("Camera %s is offline: %s", self.name, reason)
            if self.state == "offline":
                retry_delay = min(2 * retry_delay, MAX_RETRY_DELAY_SECONDS)
            else:
                retry_delay = MIN_RETRY_DELAY_SECONDS
            self._offline_reason = reason
            self.state = "offline"
            self.analysis_timings.clear()
            self.latest_frames.clear()

    def _open_source(self) -> FrameGenerator:
        if is_url(self.url):
            return read_stream_frames(self.name, self.url, self._on_gpu)
        # Only the demo stores file paths: CameraService accepts nothing but RTSP URLs.
        return loop_video_frames(self.name, Path(self.url))

    def _read_frames(self) -> None:
        with closing(self._open_source()) as frames:
            for frame in frames:
                if self._stop_event.is_set():
                    return
                self._last_frame_time = time.monotonic()
                if self.state != "live":
                    log.info("Camera %s is live", self.name)
                    self.state = "live"
                    self._offline_reason = None
                if self._rate_limiter.should_process(frame.time):
                    self.latest_frames.append(frame)
                    self._frame_event.set()
