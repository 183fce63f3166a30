"""The GPU stages on real hardware. `make test-gpu` runs these and the other tests that are marked `gpu`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import faiss
import numpy as np
import pytest
import torch

from app.bootstrap import load_models
from app.settings import Settings
from gallery.index import gpu_replica
from runtime.backends.acceleration import list_stage_statuses
from runtime.backends.self_test import check_outputs_match, draw_sample_image
from tests.support.media import write_resizing_video, write_test_video
from tests.support.processes import find_free_port, run_crosscam, run_rtsp_server
from tracking.pipeline.gpu_processor import GpuFrameProcessor
from tracking.pipeline.processor_factory import create_frame_processor
from tracking.video import gpu_decoder
from tracking.video.file_source import read_video_frames
from tracking.video.rtsp_source import read_stream_frames

pytestmark = pytest.mark.gpu
FRAME_SIZE = (320, 180)  # NVDEC needs at least 144 x 144 pixels for H.265


@pytest.fixture
def gpu_models():
    return load_models(Settings(device="cuda"))


@pytest.fixture
def require_nvdec():
    """A driver may lack NVDEC. A driver that has it must pass the self-test."""
    if any(frame.format.name != "cuda" for frame in gpu_decoder.decode_sample(on_gpu=True)):
        pytest.skip("FFmpeg cannot start NVDEC on this machine")
    gpu_decoder.configure_gpu_decoding("cuda")
    assert gpu_decoder.is_gpu_decoding_enabled(), list_fallbacks()


def list_fallbacks():
    return {status.stage: status.fallback_reason for status in list_stage_statuses() if status.fallback_count}


def draw_batch(count, width, height):
    return np.stack([draw_sample_image(width, height, seed) for seed in range(count)])


def test_networks_graphs_and_preprocessing_pass_their_self_tests(gpu_models):
    assert isinstance(create_frame_processor(gpu_models), GpuFrameProcessor), list_fallbacks()
    methods = {status.stage: status.method for status in list_stage_statuses()}
    assert methods["detector"] == methods["reid"] == "cuda (PyTorch, f16)"
    assert methods["detector_graphs"] == methods["reid_graphs"] == "cuda (graph replay)"
    assert list_fallbacks().keys() <= {"decoding"}


@pytest.mark.parametrize(
    ("codec", "pixel_format", "expects_nvdec"),
    [
        ("h264", "yuv420p", True),
        ("h264", "yuvj420p", True),
        ("h265", "yuv420p", True),
        ("h265", "yuv420p10le", True),
        # Support for these depends on the GPU's generation.
        ("h265", "yuv420p12le", False),
        ("h265", "yuv444p", False),
        ("h265", "yuv444p10le", False),
        ("h264", "yuv444p", False),
        ("h264", "yuv422p", False),
        ("mjpeg", "yuvj420p", False),
        ("mpeg4", "yuv420p", False),
        ("qtrle", "rgb24", False),
    ],
)
def test_decoded_frames_match_the_cpu(require_nvdec, gpu_models, codec, pixel_format, expects_nvdec):
    path = write_test_video("a.mov", codec, size=FRAME_SIZE, pixel_format=pixel_format)
    gpu_frames, cpu_frames = (list(read_video_frames("", [path], 0, on_gpu)) for on_gpu in (True, False))
    print("decoded as", gpu_frames[0].decoded.format.name, gpu_frames[0].decoded.sw_format, list_fallbacks())
    assert gpu_frames[0].decoded.format.name == "cuda" or not expects_nvdec
    assert [frame.time for frame in gpu_frames] == [frame.time for frame in cpu_frames]
    processor = GpuFrameProcessor(gpu_models)
    for (buffer, _), gpu_frame, cpu_frame in zip(
        processor.detect_people(gpu_frames, 0.5), gpu_frames, cpu_frames, strict=True
    ):
        expected = cpu_frame.to_image().astype(int)
        assert np.abs(buffer.resize_to_max_side(320) - expected).mean() < 3
        assert np.abs(gpu_frame.to_image() - expected).mean() < 3
        assert (
            np.corrcoef(processor.compute_thumbnail(gpu_frame).ravel(), processor.compute_thumbnail(cpu_frame).ravel())[
                0, 1
            ]
            > 0.98
        )


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_nvdec_handles_a_resolution_change(require_nvdec, codec):
    path = write_resizing_video("a.mp4", codec, [FRAME_SIZE, (640, 360)])
    gpu_frames, cpu_frames = (list(read_video_frames("", [path], 0, on_gpu)) for on_gpu in (True, False))
    assert {frame.decoded.format.name for frame in gpu_frames} == {"cuda"}
    for gpu_frame, cpu_frame in zip(gpu_frames, cpu_frames, strict=True):
        assert np.abs(gpu_frame.to_image().astype(int) - cpu_frame.to_image()).mean() < 3


def test_nvdec_decodes_an_rtsp_camera(require_nvdec):
    port = find_free_port()
    path = write_test_video("gate.mp4", size=FRAME_SIZE).resolve()
    with (
        run_rtsp_server(port, [path]),
        closing(read_stream_frames("", f"rtsp://127.0.0.1:{port}/gate", True)) as frames,
    ):
        assert [frame.decoded.format.name for frame in islice(frames, 20)] == ["cuda"] * 20
    assert not list_fallbacks()


def test_frames_stay_correct_while_the_gpu_lags_behind_the_decoder(require_nvdec, gpu_models):
    """Each frame's buffer returns to the decoder while the kernels that read it are still queued."""
    path = write_test_video("a.mp4", size=FRAME_SIZE)
    processor = GpuFrameProcessor(gpu_models)
    images = []
    for frame in read_video_frames("", [path], 0, True):
        torch.cuda._sleep(20_000_000)
        images.append(processor._convert_frames([frame])[0])
    for image, cpu_frame in zip(images, read_video_frames("", [path], 0), strict=True):
        assert np.abs(image.permute(1, 2, 0).cpu().numpy() - cpu_frame.to_image()).mean() < 3


def test_graphs_are_captured_while_other_threads_decode_and_infer(gpu_models):
    path = write_test_video("a.mp4", size=FRAME_SIZE).resolve()
    embedder = gpu_models.embedder
    crops = draw_batch(32, embedder.width, embedder.height)
    expected = embedder.backend.run(crops)
    stop = threading.Event()

    def decode_repeatedly():
        while not stop.is_set():
            assert len([frame.to_image() for frame in read_video_frames("", [path], 0, True)]) == 30

    def embed_batches(first_count):
        for count in range(first_count, 33, 2):
            check_outputs_match(embedder.backend.run(crops[:count]), expected[:count])

    def detect_at_size(side):
        outputs = [gpu_models.detector.backend.run(draw_batch(1, side, 128)) for _ in range(6)]
        check_outputs_match(outputs[-1], outputs[0])

    fallbacks_before = list_fallbacks()
    with ThreadPoolExecutor(16) as pool:
        decoders = [pool.submit(decode_repeatedly) for _ in range(8)]
        try:
            tasks = [pool.submit(embed_batches, count) for count in (1, 2)]
            tasks += [pool.submit(detect_at_size, side) for side in range(128, 320, 32)]
            for task in tasks:
                task.result()
        finally:
            stop.set()
        for decoder in decoders:
            decoder.result()
    assert list_fallbacks() == fallbacks_before
    assert len(gpu_models.detector.backend.tensor_runner._graphs) >= 6


def test_failed_capture_falls_back_to_eager_launches(gpu_models):
    network = gpu_models.detector.backend.tensor_runner
    images = draw_batch(1, 96, 96)
    expected = gpu_models.detector.backend.run(images)
    # A synchronization is illegal during a capture.
    hook = network._network.register_forward_hook(lambda _module, _inputs, output: output + 0 * output.sum().item())
    for _ in range(5):
        check_outputs_match(gpu_models.detector.backend.run(images), expected)
    hook.remove()
    assert "detector_graphs" in list_fallbacks()
    crops = draw_batch(2, gpu_models.embedder.width, gpu_models.embedder.height)
    outputs = [gpu_models.embedder.backend.run(crops) for _ in range(5)]
    check_outputs_match(outputs[-1], outputs[0])
    assert "reid_graphs" not in list_fallbacks()
    torch.cuda.empty_cache()


def test_batch_that_exhausts_memory_is_split(gpu_models):
    images = draw_batch(1, 640, 640)
    expected = gpu_models.detector.backend.run(images)
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 400 * 2**20
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        actual = gpu_models.detector.backend.run(images.repeat(64, axis=0))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    check_outputs_match(actual, expected.repeat(64, axis=0))
    assert "out of memory" in list_fallbacks()["detector_batches"]


def test_faiss_gpu_passes_its_self_test():
    if not hasattr(faiss, "StandardGpuResources"):
        pytest.skip("needs faiss-gpu")
    gpu_replica.configure_gpu_index("cuda")
    assert gpu_replica.try_create_gpu_index(128) is not None, list_fallbacks()


def test_track_on_cuda_matches_the_cpu(video_directory):
    process = run_crosscam("track", video_directory, "--out", "out", "--data", "data", "--device", "cuda")
    assert process.returncode == 0, process.stderr
    assert (
        run_crosscam("track", video_directory, "--out", "cpu", "--data", "cpu-data", "--device", "cpu").returncode == 0
    )
    for name in ("door.txt", "hall.txt"):
        actual, expected = (np.loadtxt(Path(directory, name), delimiter=",") for directory in ("out", "cpu"))
        assert set(actual[:, 1]) == set(expected[:, 1])
        assert len(actual) == pytest.approx(len(expected), rel=0.1)
