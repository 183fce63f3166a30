"""MOTChallenge rows: a box for every frame, interpolated across skipped frames and short occlusions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, Protocol

import numpy as np

from gallery.records import Sighting
from runtime.common.boxes import get_box_centers, get_box_sizes
from runtime.common.types import FloatArray
from tracking.engines.offline import CameraResults

IdMode = Literal["global", "camera", "announced"]

MAX_GAP_SECONDS = 4.0
MAX_SPEED = 1.2  # box heights per second
POSITION_TOLERANCE = 0.3  # box heights


class TrackData(Protocol):
    def get_observations(self, key: str) -> FloatArray:
        """Rows of time, x1, y1, x2, y2, score for the sighting with this `key`, in order of time."""

    def get_frames(self, camera: str, start: float, end: float) -> FloatArray:
        """Rows of frame number (from 1) and time for the frames of `camera` from `start` to `end`, inclusive."""


def generate_track_rows(data: TrackData, sightings: Sequence[Sighting], id_mode: IdMode) -> Iterator[FloatArray]:
    """Rows of frame, id, x, y, width, height, score for one camera, in blocks and in order of the tracks' starts.

    Consecutive sightings of one identity form a track. With `id_mode` "camera", the tracks are numbered from 1.
    Only one sighting's boxes are in memory at a time.
    """
    for track_number, track in enumerate(_group_into_tracks(data, sightings), 1):
        row_id = track_number if id_mode == "camera" else track[0].identity_id
        previous_observation = np.empty((0, 6))
        for sighting in track:
            observations = np.concatenate([previous_observation, data.get_observations(sighting.key)])
            times = observations[:, 0]
            frames = data.get_frames(sighting.camera, times[0], times[-1])
            if len(previous_observation):
                frames = frames[frames[:, 1] > times[0]]
            boxes = np.stack([np.interp(frames[:, 1], times, column) for column in observations.T[1:]], 1)
            yield np.c_[frames[:, 0], np.full(len(frames), row_id), boxes[:, :2], get_box_sizes(boxes), boxes[:, 4]]
            previous_observation = observations[-1:]


def _group_into_tracks(data: TrackData, sightings: Sequence[Sighting]) -> list[list[Sighting]]:
    tracks: list[list[Sighting]] = []
    latest_tracks: dict[int, list[Sighting]] = {}  # by identity id
    latest_observations: dict[int, FloatArray] = {}
    for sighting in sorted(sightings, key=lambda sighting: sighting.start):
        identity_id = sighting.identity_id
        observations = data.get_observations(sighting.key)
        last_observation = latest_observations.get(identity_id)
        if last_observation is None or not _can_bridge_gap(last_observation, observations[0]):
            latest_tracks[identity_id] = []
            tracks.append(latest_tracks[identity_id])
        latest_tracks[identity_id].append(sighting)
        latest_observations[identity_id] = observations[-1].copy()
    return tracks


class _InMemoryTrackData:
    def __init__(self, results: CameraResults) -> None:
        self._frames = np.c_[np.arange(len(results.times)) + 1, results.times]
        self.observations = defaultdict(list)
        for observation in results.observations:
            self.observations[observation.key].append((observation.time, *observation.box))

    def get_observations(self, key: str) -> FloatArray:
        return np.array(self.observations[key])

    def get_frames(self, camera: str, start: float, end: float) -> FloatArray:
        times = self._frames[:, 1]
        start_index = np.searchsorted(times, start)
        end_index = np.searchsorted(times, end, "right")
        return self._frames[start_index:end_index]


def build_mot_rows(results: CameraResults, sightings: Sequence[Sighting], id_mode: IdMode) -> FloatArray:
    """Return all rows of `generate_track_rows` for `results` that are in memory, sorted by frame and id."""
    if id_mode == "announced":
        sightings = [
            replace(sighting, identity_id=results.announced_ids.get(sighting.key, sighting.identity_id))
            for sighting in sightings
        ]
    data = _InMemoryTrackData(results)
    observed_sightings = [sighting for sighting in sightings if sighting.key in data.observations]
    rows = np.concatenate([np.empty((0, 7)), *generate_track_rows(data, observed_sightings, id_mode)])
    # Announced ids are never revised, so two people in one frame can share an id. The earlier track keeps it.
    _, first_indices = np.unique(rows[:, :2], axis=0, return_index=True)
    return rows[first_indices]


def _can_bridge_gap(last_observation: FloatArray, next_observation: FloatArray) -> bool:
    """Return whether a briefly occluded person could walk between two rows of `TrackData.get_observations`."""
    gap_seconds = next_observation[0] - last_observation[0]
    last_box = last_observation[1:]
    next_box = next_observation[1:]
    height = max(get_box_sizes(last_box)[1], get_box_sizes(next_box)[1])
    distance = np.linalg.norm(get_box_centers(next_box) - get_box_centers(last_box))
    max_distance = height * (POSITION_TOLERANCE + MAX_SPEED * gap_seconds)
    return bool(0 < gap_seconds <= MAX_GAP_SECONDS and distance <= max_distance)
