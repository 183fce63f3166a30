"""Rate-limited logging of exceptions, so that a persistent failure cannot fill the disk."""

import logging
import threading
import time
import traceback

LOG_INTERVAL_SECONDS = 300
MAX_DESCRIPTION_LENGTH = 200


class FailureLog:
    """Logs a single traceback per exception type and raising line every `LOG_INTERVAL_SECONDS`. It is thread-safe.

    The exception's message is not part of that key, because it often holds a value that differs each time.
    """

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._lock = threading.Lock()
        self._log_times: dict[tuple[object, ...], float] = {}
        self._suppressed_counts: dict[tuple[object, ...], int] = {}

    def log_exception(self, message: str, error: BaseException) -> None:
        """Log `message` with the traceback of `error`, or count it toward the next entry."""
        locations = [(frame.f_code, line_number) for frame, line_number in traceback.walk_tb(error.__traceback__)]
        key = (type(error), *locations[-1:])
        now = time.monotonic()
        with self._lock:
            if key in self._log_times and now - self._log_times[key] < LOG_INTERVAL_SECONDS:
                self._suppressed_counts[key] = self._suppressed_counts.get(key, 0) + 1
                return
            self._log_times[key] = now
            suppressed_count = self._suppressed_counts.pop(key, 0)
        suffix = f" ({suppressed_count} more occurrences since the previous entry)" if suppressed_count else ""
        self._logger.error("%s%s", message, suffix, exc_info=error)


def describe_exception(error: BaseException) -> str:
    """Return the type of `error` and its first message line, in at most `MAX_DESCRIPTION_LENGTH` characters."""
    first_line = str(error).strip().partition("\n")[0]
    description = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    return description[:MAX_DESCRIPTION_LENGTH]
