"""The clock that timestamps live frames: UTC, protected from backward steps of the system clock."""

import logging
import math
import threading
import time

from runtime.common.errors import UserError

log = logging.getLogger(__name__)

SLEW_RATE = 0.04  # seconds per second; within FrameRateLimiter's jitter tolerance, so slewing drops no frames
MAX_SLEWED_STEP_SECONDS = 120  # takes 50 minutes to slew
MAX_BACKWARD_STEP_SECONDS = 3  # between two frames of one source


class FrameClock:
    """Converts `time.monotonic()` values to UTC. All cameras share one instance, so their timestamps agree.

    A forward step of the system clock applies at once. A backward step is absorbed at SLEW_RATE, so timestamps keep
    increasing, unless it exceeds MAX_SLEWED_STEP_SECONDS: then it applies at once too.
    """

    def __init__(self) -> None:
        self._offset = -math.inf
        self._updated_at = 0.0
        self._lock = threading.Lock()

    def convert_to_utc(self, monotonic_time: float) -> float:
        with self._lock:
            system_time = time.time()
            now = time.monotonic()
            system_offset = system_time - now
            slewed_offset = self._offset - SLEW_RATE * max(0, now - self._updated_at)
            lead_seconds = slewed_offset - system_offset
            if lead_seconds > MAX_SLEWED_STEP_SECONDS:
                log.warning("The system clock stepped back by %.0f seconds", lead_seconds)
            self._offset = slewed_offset if 0 < lead_seconds <= MAX_SLEWED_STEP_SECONDS else system_offset
            self._updated_at = now
            return monotonic_time + self._offset

    def get_time(self) -> float:
        return self.convert_to_utc(time.monotonic())


FRAME_CLOCK = FrameClock()


def get_next_utc_time(monotonic_time: float, previous_utc_time: float) -> float:
    """Convert a frame's `monotonic_time` to a UTC time that is later than `previous_utc_time`.

    Tracks need increasing timestamps, so a step that FRAME_CLOCK cannot slew raises UserError to end the connection.
    """
    utc_time = FRAME_CLOCK.convert_to_utc(monotonic_time)
    step_seconds = previous_utc_time - utc_time
    if step_seconds > MAX_BACKWARD_STEP_SECONDS:
        raise UserError(f"the system clock stepped back by {step_seconds:.0f} seconds")
    return max(utc_time, previous_utc_time + 1e-3)
