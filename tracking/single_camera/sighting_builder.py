"""Accumulate the detections of one track into a sighting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime.common.embeddings import l2_normalize
from runtime.common.images import encode_jpeg, resize_to_max_side
from runtime.common.records import Crop, SightingUpdate
from runtime.common.types import FloatArray, Image
from tracking.single_camera.config import TrackerConfig
from tracking.single_camera.liveness import LivenessDetector
from tracking.single_camera.static_filter import StaticObjectFilter
from tracking.single_camera.tracker import TrackedDetection
from tracking.video.frame_buffer import FrameBuffer

# Limits on the images that are stored with a sighting.
MAX_CROP_COUNT = 8
MAX_CROP_SIDE = 384
MAX_FRAME_SIDE = 480
FRAME_JPEG_QUALITY = 75


@dataclass(frozen=True)
class Observation:
    """A track's box in one frame. `key` identifies a sighting only if the track is confirmed later."""

    key: str
    time: float
    box: FloatArray  # x1, y1, x2, y2 in pixels, and confidence


class ColorAppearance(NamedTuple):
    key: str  # of the color sighting
    embedding: FloatArray


class _CropCandidate(NamedTuple):
    quality: float
    timestamp: float
    image: Image
    embedding: FloatArray


def make_crop(time: float, image: Image, embedding: FloatArray) -> Crop:
    """Encode the RGB `image` of one person for storage. `time` is in UTC seconds."""
    return Crop(time, encode_jpeg(resize_to_max_side(image, MAX_CROP_SIDE)), embedding)


class SightingBuilder:
    """The sighting of one track. It is confirmed once the track is long enough and is not a static object."""

    def __init__(
        self, key: str, camera: str, start_time: float, is_monochrome: bool, is_alive: bool, config: TrackerConfig
    ) -> None:
        """`is_alive` exempts the track from the static object filter and the liveness check."""
        self.key = key
        self.start_time = start_time
        self.end_time = start_time
        self.first_box: FloatArray = np.empty(0)
        self.last_box: FloatArray = np.empty(0)
        self.is_monochrome = is_monochrome
        self.linked_appearance: ColorAppearance | None = None  # of a monochrome sighting; see night_linking
        self.has_changed = False  # since the last call of build_update
        self._config = config.sighting
        self._camera = camera
        self._hit_count = 0
        self._weight = 0.0
        self._embedding_sum: FloatArray = np.zeros(1, np.float32)  # broadcasts to the embedding's size
        self._night_embedding_sum: FloatArray | None = None  # of the frames since the appearance was frozen
        self._crops: tuple[Crop, ...] = ()
        self._best_candidate: _CropCandidate | None = None  # since the last stored crop
        self._frame_jpeg = b""
        self._is_appearance_frozen = False
        self._last_compatible_time = start_time  # of a frame whose color mode lets the sighting continue
        self._is_alive = is_alive
        self._static_filter = StaticObjectFilter(config.static_filter)
        self._liveness_detector = LivenessDetector(start_time, config.liveness)

    @property
    def is_confirmed(self) -> bool:
        return bool(self._crops)

    def add_detection(
        self,
        detection: TrackedDetection,
        timestamp: float,
        interval_seconds: float,
        buffer: FrameBuffer,
        frame_detections: Sequence[TrackedDetection],
    ) -> None:
        """Add the track's `detection` in one frame.

        `interval_seconds` is the time since the previous frame, which weights the embedding. `frame_detections` are the
        detections of all tracks in the frame.
        """
        if not self._hit_count:
            self.first_box = detection.box
        self.last_box = detection.box
        self.end_time = timestamp
        self._hit_count += 1
        if not self._is_alive:
            self._static_filter.add_box(detection.box, detection.quality)
            other_boxes = [other.box for other in frame_detections if other.track_id != detection.track_id]
            self._is_alive = self._static_filter.has_moved or self._liveness_detector.detect_life(
                timestamp, buffer, detection.box, other_boxes
            )
        weight = detection.quality * min(interval_seconds, self._config.max_frame_weight_seconds)
        if self._is_appearance_frozen:
            previous_sum = 0 if self._night_embedding_sum is None else self._night_embedding_sum
            self._night_embedding_sum = previous_sum + detection.embedding * weight
        else:
            self._night_embedding_sum = None
            self._add_appearance(detection, timestamp, weight, buffer)

        duration = timestamp - self.start_time
        is_long_enough = self._hit_count >= self._config.min_hit_count and duration >= self._config.min_duration_seconds
        if not is_long_enough or not self._is_alive:
            return
        self.has_changed = True
        if not self._frame_jpeg:
            self._frame_jpeg = encode_jpeg(buffer.resize_to_max_side(MAX_FRAME_SIDE), FRAME_JPEG_QUALITY)
        # Crops are stored after 0, 1, 3, 7... seconds, so that a few crops span a sighting of any duration.
        if duration >= 2 ** len(self._crops) - 1:
            self._store_best_crop()

    def update_color_mode(self, timestamp: float, is_monochrome: bool) -> bool:
        """Record whether the current frame `is_monochrome`, and return whether the sighting can continue.

        An embedding must not mix color and infrared frames. A color sighting continues through night mode with its
        appearance frozen, and so keeps its identity and name. A monochrome sighting ends when color returns, so that
        the person can be recognized. Changes are debounced, since an unsaturated scene can briefly appear monochrome.
        """
        debounce_seconds = self._config.color_debounce_seconds
        if timestamp - self.start_time < debounce_seconds:
            self.is_monochrome &= is_monochrome
        self._is_appearance_frozen = is_monochrome and not self.is_monochrome
        if is_monochrome or not self.is_monochrome:
            self._last_compatible_time = timestamp
        return timestamp - self._last_compatible_time < debounce_seconds

    def compute_latest_embedding(self) -> FloatArray:
        """Return the mean embedding of the track's own frames, in the color mode of the last one."""
        return l2_normalize(self._embedding_sum if self._night_embedding_sum is None else self._night_embedding_sum)

    def compute_similarity(self, embedding: FloatArray) -> float:
        """Return the higher cosine similarity of `embedding` with the means of the track's two color modes."""
        return float(max(l2_normalize(self._embedding_sum) @ embedding, self.compute_latest_embedding() @ embedding))

    def get_color_appearance(self) -> ColorAppearance | None:
        """Return the sighting's own appearance, or if it is monochrome, that of the color sighting it is linked to."""
        if self.is_monochrome:
            return self.linked_appearance
        return ColorAppearance(self.key, l2_normalize(self._embedding_sum))

    def build_update(self, is_open: bool) -> SightingUpdate | None:
        """Return the sighting's current state, or None if it is not confirmed. Resets `has_changed`."""
        self.has_changed = False
        if not self.is_confirmed:
            return None
        appearance = self.get_color_appearance()
        return SightingUpdate(
            key=self.key,
            camera=self._camera,
            start=self.start_time,
            end=self.end_time,
            open=is_open,
            embedding=appearance.embedding if appearance else l2_normalize(self._embedding_sum),
            weight=self._weight,
            crops=self._crops,
            frame=self._frame_jpeg,
            monochrome=self.is_monochrome,
        )

    def _add_appearance(
        self, detection: TrackedDetection, timestamp: float, weight: float, buffer: FrameBuffer
    ) -> None:
        self._weight += weight
        self._embedding_sum = self._embedding_sum + detection.embedding * weight
        is_best_crop = self._best_candidate is None or detection.quality > self._best_candidate.quality
        if detection.has_new_embedding and len(self._crops) < MAX_CROP_COUNT and is_best_crop:
            image = buffer.crop_box(detection.box)
            self._best_candidate = _CropCandidate(detection.quality, timestamp, image, detection.embedding.copy())

    def _store_best_crop(self) -> None:
        candidate = self._best_candidate
        if candidate is not None:
            self._crops += (make_crop(candidate.timestamp, candidate.image, candidate.embedding),)
            self._best_candidate = None
