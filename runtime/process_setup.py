"""Process-wide settings: environment variables, the allocator and library thread pools.

Entry points call these functions explicitly. Importing this module changes nothing and loads no large library.
"""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from runtime.model_registry import get_cache_directory

LIBRARY_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "YOLO_OFFLINE": "1",
    "YOLO_VERBOSE": "false",  # Ultralytics logs to standard output, which is reserved for results.
    "YOLO_AUTOINSTALL": "false",
    "ULTRALYTICS_SAFE_LOAD": "true",  # Build a checkpoint's network from known layers only, without eval.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    # Otherwise Ray replaces 127.0.0.1 with the address of the interface that has the default route.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Otherwise a call after shutdown starts a cluster with Ray's default settings.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Otherwise `uv run` uploads the working directory to every node.
}

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8
RETAINED_HEAP_BYTES = 32 * 2**20


def configure_environment() -> None:
    """Disable the telemetry and automatic downloads of third-party libraries, and enable Ray's authentication.

    Ray, Ultralytics and huggingface_hub read these variables on import, so call this before importing them. Child
    processes inherit the variables. Repeated calls have no effect.
    """
    # Importing Ultralytics writes a settings file, by default into the user's configuration directory.
    variables = LIBRARY_ENVIRONMENT | {"YOLO_CONFIG_DIR": str(get_cache_directory())}
    for name, value in variables.items():
        if os.environ.get(name) != value:  # setenv is unsafe while native threads call getenv.
            os.environ[name] = value


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector for a block of large imports, and then exempt all existing objects from it.

    Modules live as long as the process, so traversing them repeatedly would only slow its start and its exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@cache
def _load_glibc() -> ctypes.CDLL | None:
    library_name, _ = platform.libc_ver()
    return ctypes.CDLL(None) if library_name == "glibc" else None


def configure_allocator(retained_bytes: int = RETAINED_HEAP_BYTES) -> None:
    """Make glibc keep up to `retained_bytes` of free heap, to reuse frame-sized blocks. Other C libraries ignore this.

    By default glibc returns such blocks to the kernel at once, and the page faults cost more than filling them.
    """
    if glibc := _load_glibc():
        glibc.mallopt(M_TRIM_THRESHOLD, retained_bytes)
        glibc.mallopt(M_MMAP_THRESHOLD, RETAINED_HEAP_BYTES)
        # Otherwise each thread's arena retains RETAINED_HEAP_BYTES, which malloc_trim cannot release.
        glibc.mallopt(M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Return glibc's free heap pages to the kernel. Camera reconnections fragment the heap."""
    if glibc := _load_glibc():
        glibc.malloc_trim(0)


def count_usable_cores() -> int:
    """Return the number of CPU cores in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def limit_library_threads() -> None:
    """Limit OpenCV and BLAS to a single thread. Their idle threads would busy-wait on cores that inference needs."""
    import cv2
    from threadpoolctl import threadpool_limits

    cv2.setNumThreads(1)
    threadpool_limits(1, "blas")
