"""Video decoding on NVDEC: its self-test, its memory budget, and opening containers with it."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.container import InputContainer

from runtime.backends.acceleration import SelfTestError, record_fallback, record_method, summarize_error
from runtime.backends.cuda_driver import (
    CudaDriverError,
    get_free_memory_bytes,
    is_driver_installed,
    use_primary_context,
)
from runtime.backends.self_test import draw_sample_image
from runtime.device import DeviceChoice

STAGE = "decoding"
GPU_METHOD = "cuda (NVDEC)"
CPU_METHOD = "cpu (FFmpeg)"
MIXED_METHOD = "cuda (NVDEC), and cpu (FFmpeg) for some sources"
DLPACK_FORMATS = ("nv12", "p010le", "p016le")  # PyAV exports no other NVDEC format, such as 4:4:4
SAMPLE_WIDTH = 320
SAMPLE_HEIGHT = 180  # no multiple of 16, so the decoder must crop, as for 1080p
SAMPLE_FRAME_COUNT = 4
MAX_MEAN_PIXEL_ERROR = 0.5  # H.264 decoding is bit-exact
SESSION_BYTES = 200 * 2**20  # budgeted for the surfaces and queued frames of one 1080p source
MIN_FREE_BYTES = 2**30  # below this no session starts, which covers sources larger than 1080p
MAX_MEMORY_FRACTION = 0.5  # of the memory that is free at startup; the rest is for the networks and the index

_enabled = False


class GpuDecodingError(Exception):
    """NVDEC has failed on one source, which the CPU may still be able to decode."""


def configure_gpu_decoding(choice: DeviceChoice) -> None:
    """Enable NVDEC for this process if `choice` allows a GPU and the self-test passes."""
    global _enabled
    if choice == "cpu" or not is_driver_installed():
        _enabled = False
        record_method(STAGE, CPU_METHOD)
    else:
        _enabled = _start_session_pool() is not None


def is_gpu_decoding_enabled() -> bool:
    return _enabled


def is_dlpack_frame(frame: av.VideoFrame) -> bool:
    """Return whether `frame` is on the GPU in a pixel format that PyTorch can read without a copy."""
    return frame.sw_format is not None and frame.sw_format.name in DLPACK_FORMATS


def open_container(file: Any, on_gpu: bool, **options: Any) -> InputContainer:
    """Open `file` for reading, with NVDEC if `on_gpu`. `options` are passed to `av.open`."""
    return _open_gpu_container(file, **options) if on_gpu else av.open(file, "r", **options)


def _open_gpu_container(file: Any, **options: Any) -> InputContainer:
    """Call `av.open` with NVDEC. Frames stay on the GPU; FFmpeg decodes unsupported profiles on the CPU."""
    # PyAV calls HWAccel.create itself. `current_ctx` shares PyTorch's context whichever library starts first,
    # whereas `primary_ctx` fails if that context is already active with other scheduling flags.
    hwaccel = HWAccel("cuda", options={"primary_ctx": "0", "current_ctx": "1"}, is_hw_owned=True)
    try:
        with use_primary_context():
            container: InputContainer = av.open(file, "r", hwaccel=hwaccel, **options)
    except CudaDriverError as error:
        raise GpuDecodingError(str(error)) from None
    except (av.error.ExternalError, av.error.UnknownError, av.error.MemoryError) as error:
        # str(error) would include the URL and its password.
        raise GpuDecodingError(f"FFmpeg cannot create a CUDA device: {error.strerror}") from None
    return container


@contextmanager
def reserve_gpu_session(is_requested: bool) -> Iterator[bool]:
    """Yield whether one more source may use NVDEC, and count it against the memory budget until exit."""
    sessions = _start_session_pool() if is_requested else None
    if sessions is None:
        yield False
    elif not _has_free_memory() or not sessions.acquire(blocking=False):
        record_source_fallback("the GPU has too little memory for another decoder session")
        yield False
    else:
        try:
            yield True
        finally:
            sessions.release()


def record_source_fallback(reason: str) -> None:
    """Record that one source is decoded on the CPU, while others may stay on NVDEC."""
    record_fallback(STAGE, MIXED_METHOD, reason)


def decode_sample(on_gpu: bool) -> list[av.VideoFrame]:
    """Decode the built-in H.264 sample."""
    file = io.BytesIO(_encode_sample())
    with open_container(file, on_gpu) as container:
        return list(container.decode(video=0))


@cache
def _encode_sample() -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("libx264", 25, {"preset": "veryfast"}, width=SAMPLE_WIDTH, height=SAMPLE_HEIGHT)
        image = draw_sample_image(SAMPLE_WIDTH, SAMPLE_HEIGHT)
        for index in range(SAMPLE_FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(image, 8 * index, axis=1), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _run_self_test() -> None:
    gpu_frames = decode_sample(on_gpu=True)
    if len(gpu_frames) != SAMPLE_FRAME_COUNT:
        raise SelfTestError(f"NVDEC decoded {len(gpu_frames)} of the sample's {SAMPLE_FRAME_COUNT} frames")
    if any(frame.format.name != "cuda" for frame in gpu_frames):
        raise SelfTestError("FFmpeg cannot start NVDEC; check that the driver includes libnvcuvid")
    for gpu_frame, cpu_frame in zip(gpu_frames, decode_sample(on_gpu=False), strict=True):
        actual = gpu_frame.reformat(format="yuv420p").to_ndarray().astype(np.float32)
        error = np.abs(actual - cpu_frame.to_ndarray()).mean()
        if error > MAX_MEAN_PIXEL_ERROR:
            raise SelfTestError(f"NVDEC's frames differ from the CPU's by {error:.1f} levels on average")


@cache
def _start_session_pool() -> threading.Semaphore | None:
    """Return a semaphore with one permit for each session in the budget, or None if NVDEC fails its self-test."""
    try:
        _run_self_test()
        session_count = int(get_free_memory_bytes() * MAX_MEMORY_FRACTION) // SESSION_BYTES
    except (GpuDecodingError, av.FFmpegError, RuntimeError, ValueError) as error:
        record_fallback(STAGE, CPU_METHOD, summarize_error(error))
        return None
    record_method(STAGE, GPU_METHOD)
    return threading.Semaphore(session_count)


def _has_free_memory() -> bool:
    try:
        return get_free_memory_bytes() >= MIN_FREE_BYTES
    except CudaDriverError:
        return False
