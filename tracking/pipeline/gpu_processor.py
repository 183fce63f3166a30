"""The frame processor that keeps frames on the GPU. A frame is uploaded once, or never if NVDEC decoded it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from av.video.reformatter import ColorRange
from torch import Tensor
from torch.nn import functional

from detector.inference_gpu import detect_on_device, resize_images
from runtime.backends.acceleration import SelfTestError, record_fallback
from runtime.backends.base import Backend
from runtime.common.embeddings import l2_normalize
from runtime.common.images import crop_image
from runtime.common.types import FloatArray, Image
from tracking.pipeline.frame_processor import FrameDetections
from tracking.pipeline.model_bundle import ModelBundle
from tracking.single_camera.motion_detector import compute_thumbnail, compute_thumbnail_size
from tracking.video.frame import Frame
from tracking.video.gpu_decoder import decode_sample, is_dlpack_frame, is_gpu_decoding_enabled

MAX_BATCH_PIXELS = 16 * 1920 * 1080  # of the frames that are converted at once, at about 50 bytes per pixel
MAX_CROP_BATCH_SIZE = 256
UPLOADED_FORMATS = ("nv12", "yuv420p", "yuvj420p")  # host frames that are converted to RGB on the GPU
MAX_MEAN_PIXEL_ERROR = 3
MIN_SELF_TEST_SIMILARITY = 0.97
# The luma coefficients of red and blue.
BT601_COEFFICIENTS = (0.299, 0.114)
COEFFICIENTS_BY_COLOR_SPACE = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}  # FFmpeg's numbers for BT.709 and BT.2020


@dataclass(frozen=True, eq=False)
class GpuFrameBuffer:
    images: Tensor  # a batch of uint8 RGB frames, of shape (n, 3, height, width)
    index: int  # of this frame in the batch

    @property
    def size(self) -> tuple[int, int]:
        return self.images.shape[3], self.images.shape[2]

    def get_crop_view(self, box: FloatArray) -> Tensor:
        """Return the pixels in `box` as a tensor of shape (3, height, width), without a copy."""
        image = self.images[self.index].permute(1, 2, 0)
        crop = cast(Tensor, crop_image(cast(Image, image), box))  # crop_image only slices
        return crop.permute(2, 0, 1)

    def crop_box(self, box: FloatArray) -> Image:
        return _download_image(self.get_crop_view(box))

    def resize_to_max_side(self, max_side: int) -> Image:
        scale = min(1, max_side / max(self.size))
        width, height = (max(1, round(side * scale)) for side in self.size)
        return _download_image(resize_images(self.images[self.index, None].float(), width, height)[0])


class GpuFrameProcessor:
    """Preprocesses frames with PyTorch, on the device of the networks. Both back ends must have a tensor runner."""

    batch_size = 64

    def __init__(self, models: ModelBundle) -> None:
        self._models = models
        self._device = models.detector.backend.device
        self._run_detector = _get_tensor_runner(models.detector.backend)
        self._run_embedder = _get_tensor_runner(models.embedder.backend)
        self._max_batch_pixels = MAX_BATCH_PIXELS
        self.uses_gpu_decoding = self._device == "cuda" and is_gpu_decoding_enabled()

    def run_self_test(self) -> None:
        """Raise SelfTestError unless the built-in sample gives the CPU's pixels and the embedding of its crop."""
        frame = Frame("", 0, decode_sample(self.uses_gpu_decoding)[0])
        expected_image = Frame("", 0, decode_sample(on_gpu=False)[0]).to_image()
        self.compute_thumbnail(frame)
        ((buffer, boxes),) = self.detect_people([frame], min_score=0.001)  # low, so that NMS has boxes to process
        if not np.isfinite(boxes).all():
            raise SelfTestError("NMS on the GPU gives NaN or infinity")
        pixel_error = np.abs(buffer.resize_to_max_side(max(buffer.size)).astype(np.float32) - expected_image).mean()
        if pixel_error > MAX_MEAN_PIXEL_ERROR:
            raise SelfTestError(f"RGB frames differ from the CPU's by {pixel_error:.1f} levels on average")
        box = np.array([0.38, 0.05, 0.62, 0.95]) * np.tile(buffer.size, 2)  # around the person in the sample
        expected_embedding = self._models.embedder.embed([crop_image(expected_image, box)], use_flip_tta=False)[0]
        similarity = self.embed_boxes([FrameDetections(buffer, box[None])])[0] @ expected_embedding
        if not similarity >= MIN_SELF_TEST_SIMILARITY:
            raise SelfTestError(f"a crop's embedding has a cosine similarity of {similarity:.3f} with the CPU's")

    def compute_thumbnail(self, frame: Frame) -> Image:
        if not is_dlpack_frame(frame.decoded):
            return compute_thumbnail(frame)
        width, height = compute_thumbnail_size(frame)
        luma = _scale_to_8_bits(self._load_planes(frame)[0])
        thumbnail = functional.adaptive_avg_pool2d(luma[None], (height, width))[0]
        return frame.apply_orientation(thumbnail.byte().cpu().numpy())

    @torch.inference_mode()
    def detect_people(self, frames: Sequence[Frame], min_score: float) -> Iterator[FrameDetections]:
        indices_by_format = defaultdict(list)
        for index, frame in enumerate(frames):
            indices_by_format[_get_format_key(frame)].append(index)
        results: dict[int, FrameDetections] = {}
        for indices in indices_by_format.values():
            group_results = self._detect_in_batches([frames[index] for index in indices], min_score)
            results.update(zip(indices, group_results, strict=True))
        return (results[index] for index in range(len(frames)))

    @torch.inference_mode()
    def embed_boxes(self, frame_detections: Sequence[FrameDetections]) -> FloatArray:
        embedder = self._models.embedder
        crops = []
        for buffer, boxes in frame_detections:
            for box in boxes:
                crop = cast(GpuFrameBuffer, buffer).get_crop_view(box)
                crops.append(resize_images(crop[None].float(), embedder.width, embedder.height))
        if not crops:
            return np.empty((0, embedder.dimensions), np.float32)
        outputs = [self._run_embedder(batch) for batch in torch.cat(crops).split(MAX_CROP_BATCH_SIZE)]
        return l2_normalize(torch.cat(outputs).cpu().numpy())

    def _detect_in_batches(self, frames: Sequence[Frame], min_score: float) -> list[FrameDetections]:
        """`frames` share one format. The batch size is halved, permanently, whenever GPU memory runs out."""
        pixel_count = frames[0].decoded.width * frames[0].decoded.height
        results: list[FrameDetections] = []
        while len(results) < len(frames):
            batch_size = max(1, self._max_batch_pixels // pixel_count)
            batch = frames[len(results) : len(results) + batch_size]
            try:
                results += self._detect_batch(batch, min_score)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._max_batch_pixels = len(batch) // 2 * pixel_count
                method = f"{self._device} (batches of {self._max_batch_pixels} pixels)"
                record_fallback("preprocessing", method, f"out of memory on {len(batch)} frames")
        return results

    def _detect_batch(self, frames: Sequence[Frame], min_score: float) -> list[FrameDetections]:
        images = self._convert_frames(frames)
        detections = detect_on_device(self._models.detector, self._run_detector, images, min_score)
        stored_images = images.round().byte()  # a quarter of the memory, for as long as tracking needs crops
        return [FrameDetections(GpuFrameBuffer(stored_images, index), boxes) for index, boxes in enumerate(detections)]

    def _load_planes(self, frame: Frame) -> list[Tensor]:
        """Return the luma plane and the interleaved half-resolution chroma plane, on the device."""
        decoded = frame.decoded if is_dlpack_frame(frame.decoded) else frame.convert_pixel_format("nv12")
        # PyAV refuses the stream that torch would pass. FFmpeg and PyTorch both use the default stream of one context,
        # which orders the decoder's write before these reads, and these reads before the buffer's reuse.
        return [torch.from_dlpack(plane.__dlpack__()).to(self._device) for plane in decoded.planes]

    def _convert_frames(self, frames: Sequence[Frame]) -> Tensor:
        """Convert `frames` of one format to upright float RGB from 0 to 255, of shape (n, 3, height, width)."""
        first_frame = frames[0]
        decoded = first_frame.decoded
        if not is_dlpack_frame(decoded) and decoded.format.name not in UPLOADED_FORMATS:
            host_images = torch.from_numpy(np.stack([frame.to_image() for frame in frames]))
            return host_images.to(self._device).permute(0, 3, 1, 2).float()
        luma, chroma = map(_stack_planes, zip(*map(self._load_planes, frames), strict=True))
        images = _convert_yuv_to_rgb(luma, chroma, decoded.colorspace, decoded.color_range == ColorRange.JPEG)
        if images.shape[2:] != (decoded.height, first_frame.display_width):
            images = resize_images(images, first_frame.display_width, decoded.height)
        if first_frame.is_mirrored:
            images = images.flip(2)
        if first_frame.quarter_turns:
            images = images.rot90(first_frame.quarter_turns, (2, 3))
        return images


def _get_tensor_runner(backend: Backend) -> Callable[[Tensor], Tensor]:
    if backend.tensor_runner is None:
        raise ValueError(f"GpuFrameProcessor needs a PyTorch back end, got {backend.label}")
    return backend.tensor_runner


def _get_format_key(frame: Frame) -> tuple[object, ...]:
    """Frames with equal keys can be converted in one batch."""
    decoded = frame.decoded
    pixel_format = (decoded.format.name, (decoded.sw_format or decoded.format).name)
    color = (decoded.colorspace, decoded.color_range)
    geometry = (decoded.width, decoded.height, frame.pixel_aspect, frame.quarter_turns, frame.is_mirrored)
    return pixel_format, color, geometry


def _convert_yuv_to_rgb(luma: Tensor, chroma: Tensor, color_space: int, is_full_range: bool) -> Tensor:
    """`luma` has shape (n, height, width), and `chroma` (n, height / 2, width / 2, 2). Values are from 0 to 255."""
    chroma = functional.interpolate(chroma.permute(0, 3, 1, 2), luma.shape[1:]) - 128
    if not is_full_range:
        luma = (luma - 16) * (255 / 219)
        chroma = chroma * (255 / 224)
    red_weight, blue_weight = COEFFICIENTS_BY_COLOR_SPACE.get(color_space, BT601_COEFFICIENTS)
    blue_offset = chroma[:, 0] * (2 - 2 * blue_weight)
    red_offset = chroma[:, 1] * (2 - 2 * red_weight)
    green_offset = (red_weight * red_offset + blue_weight * blue_offset) / (red_weight + blue_weight - 1)
    return (torch.stack([red_offset, green_offset, blue_offset], 1) + luma[:, None]).clamp_(0, 255)


def _stack_planes(planes: Sequence[Tensor]) -> Tensor:
    if planes[0].dtype == torch.uint8:
        return _scale_to_8_bits(torch.stack(list(planes)))
    return torch.stack([_scale_to_8_bits(plane) for plane in planes])  # few CUDA kernels support uint16


def _scale_to_8_bits(planes: Tensor) -> Tensor:
    """Convert uint8 or uint16 samples to floats from 0 to 255."""
    return planes.float() if planes.dtype == torch.uint8 else planes.float() / 256


def _download_image(image: Tensor) -> Image:
    return image.float().round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
