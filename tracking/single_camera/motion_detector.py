"""Detect motion by frame differencing on thumbnails, so that the detector can skip static frames."""

import math

import cv2
import numpy as np

from runtime.common.types import FloatArray, Image
from tracking.single_camera.camera_motion import estimate_camera_motion
from tracking.single_camera.config import MotionConfig
from tracking.video.frame import Frame

THUMBNAIL_SIDE = 160
MIN_THUMBNAIL_SIDE = 8
MAX_DOWNSCALE_FACTOR = 12  # larger frames get larger thumbnails, so that a distant person remains visible


def compute_thumbnail_size(frame: Frame) -> tuple[int, int]:
    """Return the width and height of the thumbnail of `frame`, before rotation."""
    width = frame.decoded.width
    height = frame.decoded.height
    factor = min(max(1, max(width, height) / THUMBNAIL_SIDE), MAX_DOWNSCALE_FACTOR)
    return max(MIN_THUMBNAIL_SIDE, round(width / factor)), max(MIN_THUMBNAIL_SIDE, round(height / factor))


def compute_thumbnail(frame: Frame) -> Image:
    """Return an upright luma thumbnail, computed on the CPU.

    Two bilinear steps average 16 pixels into each output pixel, which suppresses noise faster than area averaging.
    """
    width, height = compute_thumbnail_size(frame)
    intermediate = cv2.resize(frame.get_luma(), (2 * width, 2 * height))
    return frame.apply_orientation(cv2.resize(intermediate, (width, height)))


class MotionDetector:
    """Compares each frame with the last analyzed frame, so that slow motion accumulates."""

    def __init__(self, config: MotionConfig) -> None:
        self.last_motion_time = -math.inf
        self._config = config
        self._reference: Image = np.empty((0, 0), np.uint8)
        self._reference_time = -math.inf

    def detect_motion(self, timestamp: float, thumbnail: Image, is_occupied: bool) -> FloatArray | None:
        """Return None if the frame can be skipped, or else the camera motion as fractions of the width and height.

        A static scene is still analyzed periodically, and more often if `is_occupied`.
        """
        config = self._config
        reference = self._reference
        is_comparable = reference.shape == thumbnail.shape
        changed_count = 0
        if is_comparable:
            changed_count = int(np.count_nonzero(cv2.absdiff(reference, thumbnail) > config.min_change_levels))
        interval_seconds = config.occupied_interval_seconds if is_occupied else config.empty_interval_seconds
        if not is_comparable or changed_count >= config.min_changed_pixel_count:
            self.last_motion_time = timestamp
        elif timestamp - self._reference_time < interval_seconds:
            return None
        self._reference = thumbnail
        self._reference_time = timestamp
        if changed_count > config.camera_motion_changed_fraction * thumbnail.size:
            return estimate_camera_motion(reference, thumbnail, config.max_residual_ratio)
        return np.zeros(2)
