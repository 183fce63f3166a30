"""The frame processor that converts, resizes and crops frames in host memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from runtime.common.types import FloatArray, Image
from tracking.pipeline.frame_processor import FrameDetections
from tracking.pipeline.model_bundle import ModelBundle
from tracking.single_camera.motion_detector import compute_thumbnail
from tracking.video.frame import Frame
from tracking.video.frame_buffer import CpuFrameBuffer
from tracking.video.gpu_decoder import is_gpu_decoding_enabled


class CpuFrameProcessor:
    """Runs the detector in a thread pool, so that detection overlaps with the tracking of earlier frames."""

    batch_size = 4

    def __init__(self, models: ModelBundle) -> None:
        self.uses_gpu_decoding = is_gpu_decoding_enabled()  # only the frames that are analyzed are downloaded
        self._models = models
        self._pool = ThreadPoolExecutor(models.detector.backend.num_streams, "detector")

    def compute_thumbnail(self, frame: Frame) -> Image:
        return compute_thumbnail(frame)

    def detect_people(self, frames: Sequence[Frame], min_score: float) -> Iterator[FrameDetections]:
        def detect_in_frame(frame: Frame) -> FrameDetections:
            image = frame.to_image()
            (boxes,) = self._models.detector.detect([image], min_score)
            return FrameDetections(CpuFrameBuffer(image), boxes)

        return self._pool.map(detect_in_frame, frames)

    def embed_boxes(self, frame_detections: Sequence[FrameDetections]) -> FloatArray:
        crops = [buffer.crop_box(box) for buffer, boxes in frame_detections for box in boxes]
        return self._models.embedder.embed(crops, use_flip_tta=False)
