"""A replica of the index on the GPU (faiss-gpu), which selects search candidates. It cannot remove or filter ids."""

import subprocess
import sys
import threading
from functools import cache
from typing import Any

import faiss
import numpy as np

from runtime.backends.acceleration import SelfTestError, record_fallback, record_method, summarize_error
from runtime.backends.cuda_driver import is_driver_installed
from runtime.common.types import FloatArray, IntArray
from runtime.device import DeviceChoice

MAX_RESULT_COUNT = 2048  # the limit of FAISS on a GPU
MAX_STALE_COUNT = 1024  # removed embeddings that may remain in the replica
STAGE = "index"
GPU_METHOD = "cuda (FAISS)"
CPU_METHOD = "cpu (FAISS)"
SCRATCH_BYTES = 256 * 2**20  # FAISS reserves up to 1.5 GB by default, which single queries do not need
SELF_TEST_TIMEOUT_SECONDS = 60
SELF_TEST_PROGRAM = f"from {__name__} import run_self_test; run_self_test()"

_enabled = False
_gpu_lock = threading.Lock()  # FAISS's GPU resources are not thread-safe, and all replicas share them


def configure_gpu_index(choice: DeviceChoice) -> None:
    """Enable the GPU replica if `choice` allows a GPU, faiss-gpu is installed, and the self-test passes."""
    global _enabled
    _enabled = False
    if choice == "cpu" or not hasattr(faiss, "StandardGpuResources") or not is_driver_installed():
        record_method(STAGE, CPU_METHOD)
    elif failure := _run_self_test_process():
        record_fallback(STAGE, CPU_METHOD, failure)
    else:
        _enabled = True
        record_method(STAGE, GPU_METHOD)


def _run_self_test_process() -> str | None:
    """Return why the self-test failed, or None. It runs in a subprocess, since FAISS aborts on most CUDA errors."""
    command = [sys.executable, "-P", "-c", SELF_TEST_PROGRAM]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=SELF_TEST_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return summarize_error(error)
    if result.returncode == 0:
        return None
    last_line = result.stderr.strip().rpartition("\n")[2]
    return f"the self-test exited with status {result.returncode}: {last_line}"


def run_self_test() -> None:
    """Raise SelfTestError unless a search on the GPU gives the similarities that NumPy computes."""
    embeddings = np.random.default_rng(0).normal(size=(1000, 128)).astype(np.float32)
    faiss.normalize_L2(embeddings)
    index = _create_gpu_index(embeddings.shape[1])
    index.add(embeddings)
    queries = embeddings[:8]
    _, neighbor_ids = index.search(queries, 10)
    similarities = queries @ embeddings.T
    actual = np.take_along_axis(similarities, neighbor_ids, axis=1)
    expected = -np.sort(-similarities, axis=1)[:, :10]
    if not np.allclose(actual, expected, atol=0.01):
        raise SelfTestError("the GPU's nearest neighbors differ from the CPU's")


@cache
def _get_gpu_resources() -> Any:
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(SCRATCH_BYTES)
    return resources


def _create_gpu_index(dimensions: int) -> Any:
    faiss_gpu: Any = faiss  # the stubs lack the GPU classes
    config = faiss_gpu.GpuIndexFlatConfig()
    config.useFloat16 = True
    return faiss_gpu.GpuIndexFlatIP(_get_gpu_resources(), dimensions, config)


def try_create_gpu_index(dimensions: int) -> Any | None:
    """Return an empty index on the GPU, or None if `configure_gpu_index` has not enabled it or it cannot be made."""
    if not _enabled:
        return None
    try:
        with _gpu_lock:
            return _create_gpu_index(dimensions)
    except RuntimeError as error:
        record_fallback(STAGE, CPU_METHOD, summarize_error(error))
        return None


class GpuIndexReplica:
    """After a failure, such as running out of memory, it frees its index and serves no more searches."""

    def __init__(self, empty_index: Any) -> None:
        self._index: Any | None = faiss.IndexIDMap(empty_index)
        self._stale_count = 0

    def add_embeddings(self, ids: IntArray, embeddings: FloatArray) -> None:
        with _gpu_lock:
            try:
                if self._index is not None:
                    self._index.add_with_ids(embeddings, ids)
            except RuntimeError as error:
                self._discard_index(error)

    def mark_removed(self, count: int) -> bool:
        """Return False if the replica must be rebuilt. Removed embeddings remain, so searches fetch `count` more."""
        self._stale_count += count
        return self._stale_count <= MAX_STALE_COUNT

    def search(self, embedding: FloatArray, count: int) -> IntArray | None:
        """Return at least the `count` nearest ids, or None if the CPU must do this search."""
        with _gpu_lock:
            if self._index is None or count + self._stale_count > MAX_RESULT_COUNT:
                return None
            try:
                _, ids = self._index.search(embedding[None], count + self._stale_count)
                return ids[0]
            except RuntimeError as error:
                self._discard_index(error)
                return None

    def _discard_index(self, error: RuntimeError) -> None:
        self._index = None
        record_fallback(STAGE, CPU_METHOD, summarize_error(error))
