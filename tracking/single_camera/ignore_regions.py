"""Discard detections in a camera's ignore regions."""

from collections.abc import Sequence

import cv2
import numpy as np

from runtime.common.boxes import get_box_centers
from runtime.common.records import IgnoreRegion
from runtime.common.types import BoolArray, FloatArray


def compute_keep_mask(boxes: FloatArray, image_size: tuple[int, int], regions: Sequence[IgnoreRegion]) -> BoolArray:
    """Return whether the center of each of `boxes` (pixels) is outside all `regions`. `image_size` is width, height."""
    keep_mask = np.ones(len(boxes), bool)
    for region in regions:
        polygon = np.array(region, np.float32)
        centers = (get_box_centers(boxes) / image_size).tolist()
        keep_mask &= np.array([cv2.pointPolygonTest(polygon, center, False) < 0 for center in centers], bool)
    return keep_mask
