"""Estimate the global translation between two frames, as caused by a camera that pans or shakes."""

import cv2
import numpy as np

from runtime.common.types import FloatArray, Image

BLOCK_GRID_SIZE = (8, 6)  # columns, rows


def estimate_camera_motion(previous: Image, current: Image, max_residual_ratio: float) -> FloatArray:
    """Return the x, y shift between two grayscale thumbnails, as fractions of their width and height.

    The result is zero unless the shift reduces the difference of most blocks to below `max_residual_ratio` times its
    value. The shift of a passing crowd does not.
    """
    height, width = previous.shape
    window = np.sqrt(cv2.createHanningWindow((width, height), cv2.CV_32F))
    (shift_x, shift_y), _ = cv2.phaseCorrelate(previous.astype(np.float32), current.astype(np.float32), window)
    translation = np.array([[1, 0, shift_x], [0, 1, shift_y]])
    compensated = cv2.warpAffine(previous, translation, (width, height), borderMode=cv2.BORDER_REPLICATE)
    residuals = _compute_block_differences(compensated, current)
    differences = _compute_block_differences(previous, current)
    explained_fraction = np.mean(residuals < max_residual_ratio * differences)
    if explained_fraction <= 0.5:
        return np.zeros(2)
    return np.array([shift_x / width, shift_y / height])


def _compute_block_differences(first: Image, second: Image) -> FloatArray:
    differences = cv2.absdiff(first, second).astype(np.float32)
    return np.asarray(cv2.resize(differences, BLOCK_GRID_SIZE, interpolation=cv2.INTER_AREA), np.float32)
