"""Distinguish a stationary person from a mannequin or a poster, by non-rigid pixel change inside the box."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from runtime.common.boxes import get_box_sizes
from runtime.common.types import BoolArray, FloatArray
from tracking.single_camera.config import LivenessConfig
from tracking.video.frame_buffer import FrameBuffer

# In cells.
PATCH_WIDTH = 32
PATCH_HEIGHT = 64


@dataclass(frozen=True)
class _Patch:
    brightness: FloatArray  # PATCH_HEIGHT x PATCH_WIDTH, 0 to 255
    visible_mask: BoolArray  # the cells that no other track covers


class LivenessDetector:
    """Samples a fixed region around one stationary track.

    Lighting, sensor noise, compression and passers-by also change the surround of the box, and camera shake is a rigid
    shift. Only a living person repeatedly changes the inside alone.
    """

    def __init__(self, start_time: float, config: LivenessConfig) -> None:
        """The first sample is due one interval after `start_time`. Most tracks move earlier, and are never sampled."""
        self._config = config
        self._sample_time = start_time
        self._box: FloatArray | None = None
        self._patches: deque[_Patch] = deque(maxlen=config.baseline_sample_count)
        self._change_times: deque[float] = deque([-math.inf] * config.min_change_count, config.min_change_count)

    def detect_life(
        self, timestamp: float, buffer: FrameBuffer, box: FloatArray, other_boxes: Iterable[FloatArray]
    ) -> bool:
        """Return whether this frame completes the evidence. `other_boxes` are the other tracks' boxes, in pixels."""
        config = self._config
        if timestamp - self._sample_time < config.sample_interval_seconds:
            return False
        self._sample_time = timestamp
        if self._box is None:
            self._box = box[:4]
        margin = config.margin_ratio * get_box_sizes(self._box)[1]
        region = np.clip(self._box + margin * np.array([-1, -1, 1, 1]), 0, np.tile(buffer.size, 2)).round()
        if get_box_sizes(region).min() < 1:  # the stream's resolution has changed
            self._box = None
            self._patches.clear()
            return False

        patch = _Patch(_extract_brightness(buffer, region), ~_rasterize_boxes(other_boxes, region))
        inside_mask = _rasterize_boxes([self._box], region)
        has_changed = bool(self._patches) and _has_local_change(self._patches[0], patch, inside_mask, config)
        self._patches.append(patch)
        if has_changed:
            self._change_times.append(timestamp)
        return timestamp - self._change_times[0] <= config.window_seconds


def _extract_brightness(buffer: FrameBuffer, region: FloatArray) -> FloatArray:
    gray_image = cv2.cvtColor(buffer.crop_box(region), cv2.COLOR_RGB2GRAY)
    patch = cv2.resize(gray_image, (PATCH_WIDTH, PATCH_HEIGHT), interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(patch.astype(np.float32), (3, 3), 0)


def _rasterize_boxes(boxes: Iterable[FloatArray], region: FloatArray) -> BoolArray:
    """Return the mask of the cells of `region`'s patch that any of `boxes` touches."""
    scale = np.array([PATCH_WIDTH, PATCH_HEIGHT]) / get_box_sizes(region)
    mask = np.zeros((PATCH_HEIGHT, PATCH_WIDTH), bool)
    for box in boxes:
        left, top = np.floor((box[:2] - region[:2]) * scale).clip(0).astype(int)
        right, bottom = np.ceil((box[2:4] - region[:2]) * scale).clip(0).astype(int)
        mask[top:bottom, left:right] = True
    return mask


def _has_local_change(baseline: _Patch, patch: _Patch, inside_mask: BoolArray, config: LivenessConfig) -> bool:
    """Return whether the box changed far more than its surround, once gain, offset and a rigid shift are removed."""
    visible_mask = baseline.visible_mask & patch.visible_mask
    is_inside = inside_mask[visible_mask]
    if min(is_inside.sum(), (~is_inside).sum()) < config.min_cell_count:
        return False
    mean_brightness = (baseline.brightness + patch.brightness) / 2
    regressors = np.stack([np.ones_like(mean_brightness), mean_brightness, *np.gradient(mean_brightness)], -1)
    regressors = regressors[visible_mask]
    differences = (patch.brightness - baseline.brightness)[visible_mask]
    residuals = np.abs(differences - regressors @ np.linalg.lstsq(regressors, differences)[0])
    inside_change = np.sort(residuals[is_inside])[-config.peak_cell_rank]
    surround_change = np.sort(residuals[~is_inside])[-config.peak_cell_rank]
    return bool(inside_change >= max(config.min_change_levels, config.min_surround_ratio * surround_change))
