"""Measure detection and embedding with the GPU frame processor, against eager PyTorch in float32.

Both process the same decoded frames and embed every box. The baseline processes one frame at a time, with resizing,
NMS and cropping on the host. `--device cpu` runs the same code without a GPU.
"""

import argparse
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from app.bootstrap import load_models
from app.demo_data import write_demo_videos
from app.settings import Settings
from benchmarks.timing import measure_interleaved
from detector.inference import Detector
from detector.spec import DETECTOR_SPEC
from reid.inference import Embedder
from reid.spec import REID_SPEC
from runtime.backends.acceleration import list_stage_statuses
from runtime.backends.cuda_graphs import RUNS_BEFORE_CAPTURE
from runtime.backends.torch_backend import load_torch_network
from runtime.common.images import crop_image
from runtime.common.types import FloatArray, Image
from runtime.device import Device
from runtime.model_files import Weights
from runtime.model_registry import DEFAULT_MODELS
from runtime.model_resolver import find_weights
from runtime.model_spec import ModelSpec
from runtime.process_setup import configure_environment
from tracking.pipeline.gpu_processor import GpuFrameProcessor
from tracking.video.file_source import read_video_frames
from tracking.video.frame import Frame


class EagerBackend:
    """The baseline: no layer fusion, no float16 and no CUDA graphs."""

    label = "eager"
    num_streams = 1
    tensor_runner = None

    def __init__(self, spec: ModelSpec, weights: Weights, device: Device) -> None:
        self.device = device
        self.input_shape = weights.card.input_shape
        self._spec = spec
        self._network = load_torch_network(spec, weights).eval().to(device)

    @torch.no_grad()
    def run(self, images: Image) -> FloatArray:
        inputs = torch.from_numpy(np.ascontiguousarray(self._spec.normalize_images(images)))
        return self._network(inputs.to(self.device)).cpu().numpy()


def main() -> None:
    configure_environment()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, nargs="?", help="a generated sample by default")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--frames", type=int, default=GpuFrameProcessor.batch_size)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        run_benchmark(options.video or write_demo_videos(Path(directory))[0], options.device, options.frames)


def run_benchmark(video_path: Path, device: Device, frame_count: int) -> None:
    detector_weights = find_weights(DETECTOR_SPEC, DEFAULT_MODELS["detector"], ".safetensors")
    embedder_weights = find_weights(REID_SPEC, DEFAULT_MODELS["reid"], ".safetensors")
    paths = {"detector": str(detector_weights.path), "reid": str(embedder_weights.path)}
    models = load_models(Settings.model_validate(paths | {"device": device}))
    stage_statuses = list_stage_statuses()  # before the baseline's models are loaded on the CPU
    processor = GpuFrameProcessor(models)
    detector = Detector(paths["detector"], "cpu")
    detector.backend = EagerBackend(DETECTOR_SPEC, detector_weights, device)
    embedder = Embedder(paths["reid"], "cpu")
    embedder.backend = EagerBackend(REID_SPEC, embedder_weights, device)
    device_frames = list(islice(read_video_frames("", [video_path], 0, processor.uses_gpu_decoding), frame_count))
    host_frames = list(islice(read_video_frames("", [video_path], 0), frame_count))

    def run_baseline(frames: list[Frame]) -> None:
        for frame in frames:
            image = frame.to_image()
            (boxes,) = detector.detect([image], models.min_score)
            embedder.embed([crop_image(image, box) for box in boxes], use_flip_tta=False)

    def run_processor(frames: list[Frame]) -> None:
        processor.embed_boxes(list(processor.detect_people(frames, models.min_score)))

    for _ in range(RUNS_BEFORE_CAPTURE + 1):  # so that graph capture is not timed
        run_processor(device_frames)
    variants = {
        "Decoded on the device": lambda _: run_processor(device_frames),
        "Decoded on the host": lambda _: run_processor(host_frames),
        "Eager baseline": lambda _: run_baseline(host_frames),
    }
    durations = measure_interleaved(list(variants.values()), range(3))
    for status in stage_statuses:
        print(f"{status.stage}: {status.method}")
    for label, milliseconds in zip(variants, durations, strict=True):
        fps = 1000 * len(host_frames) / milliseconds
        print(f"{label}: {fps:.0f} frames per second, {durations[-1] / milliseconds:.1f} times the baseline")


if __name__ == "__main__":
    main()
