"""The NVDEC path through the real PyAV and FFmpeg, with a stub instead of the NVIDIA driver."""

import ctypes
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir, closing
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from runtime.backends import acceleration
from tests.support.gpu import compile_stub_driver
from tests.support.media import FPS, decode_frame_number, write_test_video
from tests.support.processes import find_free_port, run_crosscam, run_rtsp_server, run_service, wait_until
from tracking.video import gpu_decoder
from tracking.video.file_source import read_video_frames
from tracking.video.rtsp_source import check_stream, read_stream_frames


@pytest.fixture(scope="module")
def driver_directory(tmp_path_factory):
    return compile_stub_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def run_with_stub(driver_directory):
    """Run a function in a process that loads the stub, and return its result and the status of decoding."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, LD_LIBRARY_PATH=str(driver_directory)):
            pool.submit(os.getpid).result()
        yield lambda *arguments, **options: pool.submit(run_scenario, *arguments, **options).result()


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_test_video(tmp_path_factory.mktemp("video") / "test.mp4", frame_numbers=range(50))


@pytest.fixture(scope="module")
def camera_url(video_path):
    port = find_free_port()
    with chdir(video_path.parent), run_rtsp_server(port, [video_path]):
        yield f"rtsp://127.0.0.1:{port}/test"


def run_scenario(function, argument, skip_self_test=False, **stub_settings):
    """`skip_self_test` simulates a GPU that passes the self-test and fails later."""
    gpu_decoder._start_session_pool.cache_clear()
    self_test = (lambda: None) if skip_self_test else gpu_decoder._run_self_test
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in stub_settings.items()}),
        mock.patch.object(gpu_decoder, "_run_self_test", self_test),
        mock.patch.object(acceleration, "_statuses", {}),
    ):
        gpu_decoder.configure_gpu_decoding("auto")
        result = function(argument)
        (status,) = acceleration.list_stage_statuses()
        return result, status


def describe_frames(frames):
    """Return "cuda" for each GPU frame, whose pixels the stub leaves unset, and the frame number for the others."""
    return ["cuda" if frame.decoded.format.name == "cuda" else decode_frame_number(frame) for frame in frames]


def read_file(path):
    warnings = []
    frames = list(read_video_frames("", [path], 0, True, warnings.append))
    assert not warnings
    assert np.allclose([frame.time for frame in frames], np.arange(50) / FPS)
    return describe_frames(frames)


def read_stream(url):
    with closing(read_stream_frames("", url, True)) as frames:
        return describe_frames(islice(frames, 20))


def open_files_concurrently(path):
    with ExitStack() as stack:
        sources = [stack.enter_context(closing(read_video_frames("", [path], 0, True))) for _ in range(4)]
        first_frames = describe_frames(map(next, sources))
    return first_frames, read_file(path)[0]


def count_copies(path):
    read_file(path)
    driver = ctypes.CDLL("libcuda.so.1")
    return [ctypes.c_int.in_dll(driver, name).value for name in ("copy_count", "non_default_stream_copy_count")]


def convert_gpu_frames(paths):
    results = []
    for path in paths:
        frame = next(read_video_frames("", [path], 0, True))
        assert frame.decoded.format.name == "cuda"
        assert frame.to_image().shape[:2] == frame.get_luma().shape == (96, 160)
        try:
            is_exportable = bool(frame.decoded.planes[0].__dlpack__())
        except NotImplementedError:
            is_exportable = False
        results.append((gpu_decoder.is_dlpack_frame(frame.decoded), is_exportable))
    return results


@pytest.mark.parametrize(
    ("stub_settings", "reason"),
    [({}, "cannot start NVDEC"), ({"STUB_NVDEC_FRAMES": 1000}, "differ from the CPU's")],
)
def test_failed_self_test_moves_decoding_to_the_cpu(run_with_stub, video_path, stub_settings, reason):
    frames, status = run_with_stub(read_file, video_path, **stub_settings)
    assert frames == list(range(50))
    assert status.method == gpu_decoder.CPU_METHOD
    assert reason in status.fallback_reason


def test_working_decoder_keeps_frames_on_the_gpu(run_with_stub, video_path, camera_url):
    for read_source, source in ((read_file, video_path), (read_stream, camera_url)):
        frames, status = run_with_stub(read_source, source, skip_self_test=True, STUB_NVDEC_FRAMES=1000)
        assert set(frames) == {"cuda"}
        assert (status.method, status.fallback_count) == (gpu_decoder.GPU_METHOD, 0)


def test_ffmpeg_writes_frames_on_the_default_stream(run_with_stub, video_path):
    (copy_count, other_stream_count), _ = run_with_stub(count_copies, video_path, True, STUB_NVDEC_FRAMES=1000)
    assert copy_count >= 50
    assert other_stream_count == 0


def test_unsupported_format_is_decoded_on_the_cpu(run_with_stub, video_path, camera_url):
    frames, status = run_with_stub(read_file, video_path, skip_self_test=True)
    assert frames == list(range(50))
    assert "has no session" in status.fallback_reason
    _, status = run_with_stub(check_stream, camera_url, skip_self_test=True)
    assert "has no session for the camera" in status.fallback_reason


def test_file_continues_at_the_same_frame_after_nvdec_fails(run_with_stub, video_path):
    frames, status = run_with_stub(read_file, video_path, skip_self_test=True, STUB_NVDEC_FRAMES=13)
    assert frames == ["cuda"] * 13 + list(range(13, 50))
    assert "NVDEC failed" in status.fallback_reason


def test_camera_continues_on_the_cpu_after_nvdec_fails(run_with_stub, camera_url):
    frames, status = run_with_stub(read_stream, camera_url, skip_self_test=True, STUB_NVDEC_FRAMES=12)
    assert frames[0] == "cuda"
    assert all(isinstance(number, int) for number in frames[12:])
    assert "NVDEC failed" in status.fallback_reason


def test_sources_beyond_the_memory_budget_use_the_cpu(run_with_stub, video_path):
    settings = {"STUB_NVDEC_FRAMES": 1000, "STUB_FREE_MEGABYTES": 1300}
    (first_frames, later_frame), status = run_with_stub(open_files_concurrently, video_path, True, **settings)
    assert first_frames == ["cuda", "cuda", "cuda", 0]
    assert later_frame == "cuda"
    assert "too little memory" in status.fallback_reason


def test_only_formats_that_pyav_exports_are_read_with_dlpack(run_with_stub):
    pixel_formats = ["yuv420p", "yuv420p10le", "yuv444p", "yuv444p10le"]
    paths = [
        write_test_video(f"{pixel_format}.mp4", "h265", range(3), pixel_format=pixel_format).resolve()
        for pixel_format in pixel_formats
    ]
    results, _ = run_with_stub(convert_gpu_frames, paths, skip_self_test=True, STUB_NVDEC_FRAMES=1000)
    assert results == [(True, True), (True, True), (False, False), (False, False)]


def test_service_and_doctor_report_the_fallback(driver_directory, camera_url):
    library_path = {"LD_LIBRARY_PATH": str(driver_directory)}
    with run_service("serve", "--data", "data", **library_path) as (_, client):
        assert client.post("/v1/cameras", json={"name": "gate", "url": camera_url}).is_success
        wait_until(lambda: 'crosscam_camera_fps{camera="gate"}' in client.get("/metrics").text)
        metrics = client.get("/metrics").text
        doctor = run_crosscam("doctor", "--data", "data", **library_path)
    assert 'crosscam_gpu_fallbacks_total{stage="decoding"} 1.0' in metrics
    assert 'crosscam_stage_on_gpu{method="cpu (FFmpeg)",stage="decoding"} 0.0' in metrics
    assert "GPU fallback in stage decoding" in Path("service.log").read_text()
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert "WARN  stage decoding: cpu (FFmpeg), as a fallback" in doctor.stdout
    assert "ok    camera gate" in doctor.stdout
