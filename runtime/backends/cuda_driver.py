"""The few calls to the NVIDIA driver that are needed without PyTorch."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


class CudaDriverError(RuntimeError):
    """A driver call is missing or has failed."""


@cache
def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def is_driver_installed() -> bool:
    return _load_driver() is not None


def _call_driver(function_name: str, *arguments: object) -> None:
    function = getattr(_load_driver(), function_name, None)
    if function is None:
        raise CudaDriverError(f"no installed NVIDIA driver provides {function_name}")
    if status := function(*arguments):
        raise CudaDriverError(f"{function_name} failed with CUDA error {status}")


@cache
def _retain_primary_context() -> ctypes.c_void_p:
    """The context is never released, so it outlives every decoder and frame."""
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGet", ctypes.byref(device), 0)
    _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextmanager
def use_primary_context() -> Iterator[None]:
    """Make the first GPU's primary context, which PyTorch uses too, current in this thread."""
    _call_driver("cuCtxPushCurrent_v2", _retain_primary_context())
    try:
        yield
    finally:
        _call_driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def get_free_memory_bytes() -> int:
    free_bytes = ctypes.c_size_t()
    total_bytes = ctypes.c_size_t()
    with use_primary_context():
        _call_driver("cuMemGetInfo_v2", ctypes.byref(free_bytes), ctypes.byref(total_bytes))
    return free_bytes.value
