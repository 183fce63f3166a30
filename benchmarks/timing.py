"""Timing helpers for the benchmarks."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from runtime.process_setup import configure_environment

ROUND_COUNT = 5
SPIN_DOWN_SECONDS = 0.2  # Lets the previous library's thread pool stop spinning.


def measure_interleaved(functions: Sequence[Callable[[Any], object]], inputs: Sequence[Any]) -> list[float]:
    """Return each function's milliseconds per input: the median of ROUND_COUNT rounds, in which they alternate."""

    def measure_milliseconds(function: Callable[[Any], object]) -> float:
        time.sleep(SPIN_DOWN_SECONDS)
        start_time = time.perf_counter()
        for item in inputs:
            function(item)
        return 1000 * (time.perf_counter() - start_time) / len(inputs)

    rounds = [[measure_milliseconds(function) for function in functions] for _ in range(ROUND_COUNT)]
    return [median(timings) for timings in zip(*rounds, strict=True)]


def create_onnxruntime_session(path: Path) -> Any:
    """Load a baseline model with spinning disabled, so that its idle threads do not slow the other measurements."""
    configure_environment()  # ONNX Runtime reads its telemetry setting when it is imported.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options)
