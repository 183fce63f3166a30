"""Distinguish people from static objects, such as mannequins and posters, by the displacement of their boxes."""

from collections import deque

import numpy as np

from runtime.common.boxes import compute_iou, get_box_sizes
from runtime.common.types import FloatArray
from tracking.single_camera.config import StaticFilterConfig


class StaticObjectFilter:
    """Decides whether one track has moved. An occlusion shifts one edge of a box; motion shifts opposite edges."""

    def __init__(self, config: StaticFilterConfig) -> None:
        self._config = config
        self._first_box: FloatArray | None = None
        self._displaced_box_count = 0

    @property
    def has_moved(self) -> bool:
        return self._displaced_box_count >= self._config.min_displaced_box_count

    def add_box(self, box: FloatArray, quality: float) -> None:
        """`box` starts with x1, y1, x2, y2, and `quality` is its crop quality."""
        if self.has_moved or quality < self._config.min_quality:
            return
        if self._first_box is None:
            self._first_box = box
        if self._is_displaced(self._first_box, box):
            self._displaced_box_count += 1
        else:
            self._displaced_box_count = 0

    def _is_displaced(self, first_box: FloatArray, box: FloatArray) -> bool:
        min_shift = self._config.min_shift
        first_height = get_box_sizes(first_box)[1]
        corner_shifts = (box[:4] - first_box[:4]).reshape(2, 2) / first_height
        left_shift, right_shift = corner_shifts[:, 0]
        log_scale_change = np.log(get_box_sizes(box)[1] / first_height)
        for sign in (1, -1):
            is_translated = (sign * corner_shifts > min_shift).all(axis=0).any()
            has_height_changed = sign * log_scale_change > self._config.min_log_scale_change
            has_width_changed = min(sign * -left_shift, sign * right_shift) > min_shift / 2
            if is_translated or (has_height_changed and has_width_changed):
                return True
        return False


class StationaryTrackCache:
    """The last boxes of ended sightings, so that a stationary person is tracked again after an occlusion."""

    def __init__(self, config: StaticFilterConfig, appearance_threshold: float) -> None:
        self._config = config
        self._appearance_threshold = appearance_threshold
        self._entries: deque[tuple[float, FloatArray, FloatArray]] = deque(maxlen=config.cache_size)

    def add_track(self, end_time: float, box: FloatArray, embedding: FloatArray) -> None:
        self._entries.append((end_time, box, embedding))

    def has_match(self, timestamp: float, box: FloatArray, embedding: FloatArray) -> bool:
        """Return whether a recently ended track has a box that overlaps `box` and an embedding like `embedding`."""
        return any(
            timestamp - end_time < self._config.cache_max_age_seconds
            and embedding @ cached_embedding >= self._appearance_threshold
            and compute_iou(box[None], cached_box[None]).item() > self._config.cache_iou_threshold
            for end_time, cached_box, cached_embedding in self._entries
        )
