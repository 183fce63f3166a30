"""A background thread that runs a job periodically and continues after exceptions."""

import logging
import threading
from collections.abc import Callable

from runtime.common.failure_log import FailureLog

log = logging.getLogger(__name__)

RETRY_DELAY_SECONDS = 1


class PeriodicTask:
    """Runs `job` in a daemon thread called `name`, which starts on construction.

    The thread waits `interval_seconds` before each run, unless the previous run returned True or `wake` is called.
    """

    def __init__(self, name: str, job: Callable[[], object], interval_seconds: float) -> None:
        self._job = job
        self._interval_seconds = interval_seconds
        self._stop_event = threading.Event()
        self._wake_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Start the next run without waiting for the rest of the interval."""
        self._wake_event.set()

    def stop(self, timeout_seconds: float | None = None) -> None:
        """Stop the thread, and wait up to `timeout_seconds` (None: indefinitely) for the current run to end."""
        self._stop_event.set()
        self.wake()
        self._thread.join(timeout_seconds)

    def _run_loop(self) -> None:
        has_pending_work = False
        failure_log = FailureLog(log)
        while True:
            self._wake_event.wait(0 if has_pending_work else self._interval_seconds)
            self._wake_event.clear()
            if self._stop_event.is_set():
                return
            try:
                has_pending_work = self._job() is True
            except Exception as error:
                failure_log.log_exception(f"The {self._thread.name} thread failed and will retry", error)
                has_pending_work = False
                self._stop_event.wait(RETRY_DELAY_SECONDS)
