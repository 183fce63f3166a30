"""The method that each GPU-capable stage of this process uses, for the log, `crosscam doctor` and /metrics."""

import logging
import threading
from dataclasses import dataclass

log = logging.getLogger(__name__)


class SelfTestError(RuntimeError):
    """The GPU's result for the built-in sample differs from the CPU's."""


@dataclass(frozen=True)
class StageStatus:
    stage: str  # such as "decoding", "detector", "detector_graphs" or "index"
    method: str  # such as "cuda (NVDEC)" or "cpu (FFmpeg)"
    fallback_reason: str | None = None  # why the last fallback happened; None if there was none
    fallback_count: int = 0


_statuses: dict[str, StageStatus] = {}
_lock = threading.Lock()


def record_method(stage: str, method: str) -> None:
    """Record that `stage` has started with `method`, and needed no fallback."""
    with _lock:
        _statuses[stage] = StageStatus(stage, method)


def record_fallback(stage: str, method: str, reason: str) -> None:
    """Record that `stage` continues with `method` after a failure. A repeated `reason` is counted but not logged."""
    with _lock:
        previous = _statuses.get(stage, StageStatus(stage, method))
        _statuses[stage] = StageStatus(stage, method, reason, previous.fallback_count + 1)
    if reason != previous.fallback_reason:
        log.warning("GPU fallback in stage %s, which runs on %s: %s", stage, method, reason)


def list_stage_statuses() -> list[StageStatus]:
    with _lock:
        return list(_statuses.values())


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, since CUDA errors append several lines of debugging advice."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
