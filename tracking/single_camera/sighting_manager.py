"""Turn the tracker's output for one camera into sighting updates."""

import hashlib
import itertools
import math

import numpy as np

from runtime.common.images import is_monochrome
from runtime.common.records import SightingUpdate
from tracking.single_camera.config import TrackerConfig
from tracking.single_camera.detections import Detections
from tracking.single_camera.night_linking import find_color_appearance
from tracking.single_camera.sighting_builder import MAX_CROP_SIDE, Observation, SightingBuilder
from tracking.single_camera.static_filter import StationaryTrackCache
from tracking.single_camera.tracker import TrackedDetection, TrackerUpdate
from tracking.video.frame_buffer import FrameBuffer

COLOR_CHECK_CROP_COUNT = 3
KEY_LENGTH = 32  # hexadecimal digits


class SightingManager:
    """Maintains a SightingBuilder for each active track of one camera."""

    def __init__(self, camera: str, config: TrackerConfig) -> None:
        self._camera = camera
        self._config = config
        self._builders: dict[int, SightingBuilder] = {}  # by track id
        self._closed_builders: list[SightingBuilder] = []  # those that a new sighting could still be linked to
        self._closed_updates: list[SightingUpdate] = []
        self._stationary_tracks = StationaryTrackCache(config.static_filter, config.appearance_threshold)
        self._last_frame_time = -math.inf
        self._last_color_check_time = -math.inf
        self._is_monochrome = False
        self._key_timestamp = ""
        self._key_ranks = itertools.count()

    def add_frame(
        self, timestamp: float, buffer: FrameBuffer, detections: Detections, tracker_update: TrackerUpdate
    ) -> list[Observation]:
        """Apply the result of `Tracker.update` for `detections`. Return the tracks' boxes, from left to right."""
        interval_seconds = timestamp - self._last_frame_time
        self._last_frame_time = timestamp
        self._check_color_mode(timestamp, buffer, detections)
        confirmed_ids = {track_id for track_id, builder in self._builders.items() if builder.is_confirmed}
        ended_ids = {track.track_id for track in tracker_update.ended_tracks}
        self._close_sightings([track_id for track_id in self._builders if track_id in ended_ids])

        tracked_detections = sorted(tracker_update.tracked_detections, key=lambda detection: detection.box[0])
        observations = []
        for detection in tracked_detections:
            if detection.track_id not in self._builders:
                is_alive = detection.previous_track_id in confirmed_ids
                self._builders[detection.track_id] = self._create_builder(timestamp, buffer, detection, is_alive)
            builder = self._builders[detection.track_id]
            builder.add_detection(detection, timestamp, interval_seconds, buffer, tracked_detections)
            observations.append(Observation(builder.key, timestamp, detection.box))
        self._link_monochrome_sightings(timestamp)
        return observations

    def drain_updates(self, close_all: bool = False) -> list[SightingUpdate]:
        """Return the sightings that changed since the last call. With `close_all`, return all of them as closed."""
        updates = self._closed_updates
        self._closed_updates = []
        for builder in self._builders.values():
            if (builder.has_changed or close_all) and (update := builder.build_update(is_open=not close_all)):
                updates.append(update)
        return updates

    def _check_color_mode(self, timestamp: float, buffer: FrameBuffer, detections: Detections) -> None:
        """Periodically test for infrared mode, and close the sightings that cannot continue in the current mode."""
        is_due = timestamp - self._last_color_check_time >= self._config.sighting.color_check_interval_seconds
        if not len(detections) or not is_due:
            return
        crops = [buffer.crop_box(box) for box in detections.xyxy[:COLOR_CHECK_CROP_COUNT]]
        self._is_monochrome = all(map(is_monochrome, [buffer.resize_to_max_side(MAX_CROP_SIDE), *crops]))
        self._last_color_check_time = timestamp
        for track_id, builder in list(self._builders.items()):
            can_continue = builder.update_color_mode(timestamp, self._is_monochrome)
            if not can_continue:
                self._close_sightings([track_id])

    def _link_monochrome_sightings(self, timestamp: float) -> None:
        """Decide for each new monochrome sighting which color sighting it continues, if any."""
        config = self._config.night_link
        min_start_time = timestamp - config.revision_seconds
        min_end_time = min_start_time - config.max_gap_seconds
        self._closed_builders = [builder for builder in self._closed_builders if builder.end_time >= min_end_time]
        all_builders = [*self._builders.values(), *self._closed_builders]
        for builder in self._builders.values():
            if builder.is_monochrome and builder.start_time >= min_start_time:
                builder.linked_appearance = find_color_appearance(builder, all_builders, self._config)

    def _close_sightings(self, track_ids: list[int]) -> None:
        for track_id in track_ids:
            builder = self._builders.pop(track_id)
            if update := builder.build_update(is_open=False):
                self._closed_updates.append(update)
                self._closed_builders.append(builder)
                self._stationary_tracks.add_track(update.end, builder.last_box, builder.compute_latest_embedding())

    def _create_builder(
        self, timestamp: float, buffer: FrameBuffer, detection: TrackedDetection, is_alive: bool
    ) -> SightingBuilder:
        key = self._generate_key(timestamp, buffer)
        is_alive = is_alive or self._stationary_tracks.has_match(timestamp, detection.box, detection.embedding)
        return SightingBuilder(key, self._camera, timestamp, self._is_monochrome, is_alive, self._config)

    def _generate_key(self, timestamp: float, buffer: FrameBuffer) -> str:
        """Return a sighting key that is reproduced if the same video is tracked again with the same start time.

        It hashes the camera, the timestamp in milliseconds, the rank among the sightings that start in that
        millisecond, and the frame's middle pixel row. The box is excluded, since its last digits vary by back end.
        """
        key_timestamp = f"{timestamp:.3f}"
        if key_timestamp != self._key_timestamp:
            self._key_timestamp = key_timestamp
            self._key_ranks = itertools.count()
        width, height = buffer.size
        middle_row = buffer.crop_box(np.array([0, height // 2, width, height // 2 + 1]))
        prefix = f"{self._camera} {key_timestamp} {next(self._key_ranks)}"
        return hashlib.sha256(prefix.encode() + middle_row.tobytes()).hexdigest()[:KEY_LENGTH]
