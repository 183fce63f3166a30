"""The interface through which the pipeline runs the detector and the embedder, on the CPU or on the GPU."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from runtime.common.types import FloatArray, Image
from tracking.video.frame import Frame
from tracking.video.frame_buffer import FrameBuffer


class FrameDetections(NamedTuple):
    buffer: FrameBuffer
    boxes: FloatArray  # shape (n, 5): x1, y1, x2, y2 in the upright frame's pixels, and confidence


class FrameProcessor(Protocol):
    batch_size: int  # the most frames whose crops are embedded in one batch
    uses_gpu_decoding: bool  # whether its frames should be decoded with NVDEC

    def compute_thumbnail(self, frame: Frame) -> Image:
        """Return an upright luma thumbnail for the motion detector."""

    def detect_people(self, frames: Sequence[Frame], min_score: float) -> Iterator[FrameDetections]:
        """Start detection on `frames`. The iterator blocks until each result is ready, in the order of `frames`."""

    def embed_boxes(self, frame_detections: Sequence[FrameDetections]) -> FloatArray:
        """Return L2-normalized embeddings of shape (total box count, dimensions), in order.

        The buffers must come from this processor's `detect_people`.
        """
