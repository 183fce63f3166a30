"""The tracker's input for one frame, and the quality of each detection's crop."""

from dataclasses import dataclass, field

import numpy as np

from runtime.common.boxes import compute_intersection_areas, get_box_sizes
from runtime.common.types import FloatArray

MIN_OCCLUDER_CONFIDENCE = 0.4
MAX_OCCLUDED_FRACTION = 0.9
BORDER_PIXELS = 2
TRUNCATED_QUALITY_FACTOR = 0.4


@dataclass(frozen=True, eq=False)
class Detections:
    """The people that the detector found in one frame."""

    boxes: FloatArray  # shape (n, 5): x1, y1, x2, y2 in pixels, and confidence
    image_size: tuple[int, int]  # width, height
    # The x, y shift of the image content since the previous analyzed frame, in pixels.
    camera_motion: FloatArray = field(default_factory=lambda: np.zeros(2))

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def xyxy(self) -> FloatArray:
        """Box corners, of shape (n, 4)."""
        return self.boxes[:, :4]

    @property
    def confidence(self) -> FloatArray:
        """Detector scores from 0 to 1, of shape (n,)."""
        return self.boxes[:, 4]


def compute_crop_quality(detections: Detections) -> FloatArray:
    """Return a value from 0 to 1 for each detection: low if it has low confidence, is occluded, or is truncated."""
    left, _, right, bottom = detections.xyxy.T
    is_in_front = bottom[None, :] > bottom[:, None]
    can_occlude = detections.confidence > MIN_OCCLUDER_CONFIDENCE
    occlusions = _compute_covered_fractions(detections.xyxy) * is_in_front * can_occlude
    occluded_fractions = occlusions.sum(axis=1).clip(0, MAX_OCCLUDED_FRACTION)
    image_width, _ = detections.image_size
    is_truncated = (left < BORDER_PIXELS) | (right > image_width - BORDER_PIXELS)
    truncation_factors = np.where(is_truncated, TRUNCATED_QUALITY_FACTOR, 1)
    return np.asarray((detections.confidence * (1 - occluded_fractions)) ** 2 * truncation_factors)


def compute_contained_fractions(detections: Detections) -> FloatArray:
    """Return, for each detection, the largest fraction of its area that lies inside a more confident detection."""
    is_more_confident = detections.confidence[None, :] > detections.confidence[:, None]
    return (_compute_covered_fractions(detections.xyxy) * is_more_confident).max(axis=1, initial=0)


def _compute_covered_fractions(boxes: FloatArray) -> FloatArray:
    """Element (i, j) is the fraction of box i's area that box j covers."""
    areas = get_box_sizes(boxes).prod(axis=1)
    return compute_intersection_areas(boxes, boxes) / areas[:, None]
