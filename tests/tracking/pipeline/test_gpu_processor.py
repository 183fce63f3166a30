"""The GPU frame processor, compared with the CPU's. Without a GPU, PyTorch runs the same code on the CPU."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from app.demo_data import load_sample_image, render_background
from detector.inference import Detector
from reid.inference import Embedder
from runtime.backends.acceleration import list_stage_statuses
from runtime.backends.self_test import draw_sample_image
from runtime.common.images import resize_image
from runtime.model_registry import DEFAULT_MODELS, WEIGHTS_DIRECTORY
from tests.support.media import make_frame, remux_video, write_test_video
from tracking.pipeline import gpu_processor
from tracking.pipeline.cpu_processor import CpuFrameProcessor
from tracking.pipeline.frame_processor import FrameDetections
from tracking.pipeline.gpu_processor import GpuFrameProcessor
from tracking.pipeline.pipeline import Pipeline
from tracking.pipeline.processor_factory import create_frame_processor
from tracking.video.file_source import read_video_frames


@cache
def load_torch_networks(device):
    detector = Detector(str(WEIGHTS_DIRECTORY / f"{DEFAULT_MODELS['detector']}.safetensors"), device)
    embedder = Embedder(str(WEIGHTS_DIRECTORY / f"{DEFAULT_MODELS['reid']}.safetensors"), device)
    return {"detector": detector, "embedder": embedder}


@pytest.fixture
def torch_models(models):
    return replace(models, **load_torch_networks("cpu"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_models(request, models):
    return replace(models, **load_torch_networks(request.param))


def get_stage_status(stage):
    return next(status for status in list_stage_statuses() if status.stage == stage)


def compute_pixel_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


def test_boxes_crops_and_embeddings_match_the_cpu_processor(device_models):
    image = load_sample_image()
    frames = [
        make_frame(image),
        make_frame(np.fliplr(image)),
        make_frame(image[:1079, :809], pixel_format="yuv444p"),
        make_frame(image, dst_colorspace="itu709", dst_color_range="JPEG"),
        replace(make_frame(resize_image(image, 406, 1080)), pixel_aspect=2),
        make_frame(resize_image(image, 1620, 2160)),  # large enough for the second inference scale
        make_frame(render_background(0)),
    ]
    reference = CpuFrameProcessor(device_models)
    processor = GpuFrameProcessor(device_models)
    expected_results = list(reference.detect_people(frames, 0.6))
    run_count = 5 if device_models.detector.backend.device == "cuda" else 1  # the last runs replay CUDA graphs
    for _ in range(run_count):
        results = list(processor.detect_people(frames, 0.6))
        pairs = list(zip(results, expected_results, strict=True))
        requests = [FrameDetections(actual.buffer, expected.boxes) for actual, expected in pairs]
        embeddings = processor.embed_boxes(requests)
    assert (reference.embed_boxes(expected_results) * embeddings).sum(axis=1).min() > 0.97
    assert len(results[-1].boxes) == 0
    for actual, expected in pairs[:-1]:
        assert actual.buffer.size == expected.buffer.size
        corner_errors = np.abs(actual.boxes[:, None, :4] - expected.boxes[:3, :4]).max(axis=2)
        assert corner_errors.min(axis=0).max() < 0.01 * actual.buffer.size[1]
        box = expected.boxes[0]
        assert compute_pixel_error(actual.buffer.crop_box(box), expected.buffer.crop_box(box)) < 5
        assert compute_pixel_error(actual.buffer.resize_to_max_side(200), expected.buffer.resize_to_max_side(200)) < 5


def test_sightings_match_the_cpu_processor(device_models, track_sample_videos):
    expected_updates = track_sample_videos(Pipeline(device_models, CpuFrameProcessor(device_models)), max_fps=5)
    updates = track_sample_videos(Pipeline(device_models, GpuFrameProcessor(device_models)), max_fps=5)
    assert len(expected_updates) == 3
    for update, expected in zip(updates, expected_updates, strict=True):
        assert update.embedding @ expected.embedding > 0.97
        assert abs(update.end - expected.end) < 0.3


@pytest.mark.parametrize("rotation", [0, 90, 270])
def test_mirrored_video_is_upright(video_directory, device_models, rotation):
    original_path = video_directory / "door.mp4"
    original = next(read_video_frames("", [original_path], 0))
    mirrored = next(read_video_frames("", [remux_video(original_path, "a.mp4", rotation, hflip=True)], 0))
    assert np.array_equal(mirrored.to_image(), np.fliplr(np.rot90(original.to_image(), rotation // 90)))
    ((buffer, _),) = GpuFrameProcessor(device_models).detect_people([mirrored], 0.5)
    assert compute_pixel_error(buffer.resize_to_max_side(640), mirrored.to_image()) < 3


def test_wrong_colors_move_preprocessing_to_the_cpu(torch_models, monkeypatch):
    processor = GpuFrameProcessor(torch_models)
    processor.run_self_test()
    monkeypatch.setattr(gpu_processor, "BT601_COEFFICIENTS", (0.114, 0.299))
    monkeypatch.setattr(gpu_processor, "GpuFrameProcessor", lambda _: processor)

    class CudaName(str):
        """A device name that is "cpu" for PyTorch and compares equal to "cuda"."""

        def __eq__(self, other):
            return other == "cuda"

    for model in (torch_models.detector, torch_models.embedder):
        monkeypatch.setattr(model.backend, "device", CudaName("cpu"))
    assert isinstance(create_frame_processor(torch_models), CpuFrameProcessor)
    assert "RGB frames differ" in get_stage_status("preprocessing").fallback_reason


@pytest.mark.parametrize("pixel_format", ["yuvj420p", "yuv420p10le", "yuv444p", "yuv444p10le", "gray"])
def test_preprocessing_converts_every_pixel_format(torch_models, pixel_format):
    frame = next(read_video_frames("", [write_test_video("a.mp4", "h264", range(2), pixel_format=pixel_format)], 0))
    ((buffer, _),) = GpuFrameProcessor(torch_models).detect_people([frame], 0.5)
    assert np.abs(buffer.resize_to_max_side(160).astype(int) - frame.to_image()).mean() < 2


def test_batches_shrink_when_memory_runs_out(torch_models, monkeypatch):
    backend = torch_models.detector.backend
    images = np.stack([draw_sample_image(64, 64, seed) for seed in range(7)])
    expected = backend.run(images)
    frames = list(read_video_frames("", [write_test_video("a.mp4", frame_numbers=range(5))], 0))
    processor = GpuFrameProcessor(torch_models)

    def limit_batch_size(function):
        def call_with_limit(batch):
            if len(batch) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return function(batch)

        return call_with_limit

    monkeypatch.setattr(backend.tensor_runner, "_max_batch_sizes", {})
    monkeypatch.setattr(backend.tensor_runner, "_forward", limit_batch_size(backend.tensor_runner._forward))
    monkeypatch.setattr(processor, "_convert_frames", limit_batch_size(processor._convert_frames))
    assert backend.run(images) == pytest.approx(expected, abs=1e-2)
    for (buffer, _), frame in zip(processor.detect_people(frames, 0.5), frames, strict=True):
        assert np.abs(buffer.resize_to_max_side(160).astype(int) - frame.to_image()).mean() < 2
    assert "out of memory" in get_stage_status("detector_batches").fallback_reason
    assert "out of memory" in get_stage_status("preprocessing").fallback_reason
