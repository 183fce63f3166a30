"""Decides from the outcomes of a camera's frames whether its analysis works."""

from collections import deque

WINDOW_FRAME_COUNT = 10
MAX_WINDOW_FAILURE_COUNT = 5
FAILURE_TIMEOUT_SECONDS = 3  # of uninterrupted failures, for a camera whose frame rate fills the window slowly
RECOVERY_SECONDS = 3  # without a failure, so that an intermittent failure does not toggle the state


class AnalysisMonitor:
    """Counts only frames that the detector ran on: a frame that is skipped for lack of motion proves nothing.

    The pipeline's thread records outcomes, with `now` from `time.monotonic`. Any thread may read the attributes.
    """

    def __init__(self) -> None:
        self.has_succeeded = False
        self.failure: str | None = None  # the latest error, while analysis counts as failing
        self._outcomes: deque[bool] = deque(maxlen=WINDOW_FRAME_COUNT)
        self._first_failure_time: float | None = None  # since the latest success
        self._last_failure_time = 0.0

    @property
    def needs_detection(self) -> bool:
        """Whether the state is unconfirmed, so that the next frame must be analyzed even without motion."""
        return not self.has_succeeded or self.failure is not None or self._first_failure_time is not None

    def record_success(self, now: float) -> None:
        self.has_succeeded = True
        self._first_failure_time = None
        self._outcomes.append(True)
        if self.failure and now - self._last_failure_time >= RECOVERY_SECONDS:
            self.failure = None
            self._outcomes.clear()

    def record_failure(self, now: float, description: str) -> None:
        if self._first_failure_time is None:
            self._first_failure_time = now
        self._last_failure_time = now
        self._outcomes.append(False)
        is_frequent = self._outcomes.count(False) >= MAX_WINDOW_FAILURE_COUNT
        is_persistent = now - self._first_failure_time >= FAILURE_TIMEOUT_SECONDS
        if self.failure or is_frequent or is_persistent:
            self.failure = description
