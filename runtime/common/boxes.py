"""Geometry of bounding boxes. A box is a row that starts with x1, y1, x2, y2; further columns are ignored."""

import numpy as np

from runtime.common.types import FloatArray


def get_box_sizes(boxes: FloatArray) -> FloatArray:
    """Return the width and height of each box, with shape (..., 2)."""
    return boxes[..., 2:4] - boxes[..., :2]


def get_box_centers(boxes: FloatArray) -> FloatArray:
    """Return the x and y of each box's center, with shape (..., 2)."""
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def compute_intersection_areas(first_boxes: FloatArray, second_boxes: FloatArray) -> FloatArray:
    """Return the intersection area of every pair, with shape (len(first_boxes), len(second_boxes))."""
    top_left = np.maximum(first_boxes[:, None, :2], second_boxes[None, :, :2])
    bottom_right = np.minimum(first_boxes[:, None, 2:4], second_boxes[None, :, 2:4])
    return (bottom_right - top_left).clip(0).prod(-1)


def compute_iou(first_boxes: FloatArray, second_boxes: FloatArray) -> FloatArray:
    """Return the intersection over union of every pair, with shape (len(first_boxes), len(second_boxes))."""
    intersection_areas = compute_intersection_areas(first_boxes, second_boxes)
    first_areas = get_box_sizes(first_boxes).prod(1)
    second_areas = get_box_sizes(second_boxes).prod(1)
    return intersection_areas / (first_areas[:, None] + second_areas - intersection_areas)
