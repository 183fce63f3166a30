"""Resumes the analysis of a recording without splitting or duplicating the sightings that span the interruption.

A checkpoint holds the latest box of each recent track, and no image. A resumed run starts `WARM_UP_SECONDS` before
the checkpoint. A new track that passes through one of those boxes continues the sighting of that box.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gallery.records import Sighting
from runtime.common.boxes import compute_iou
from runtime.common.embeddings import l2_normalize
from runtime.common.records import Crop, SightingUpdate
from tracking.single_camera.sighting_builder import MAX_CROP_COUNT, Observation

TRACK_WINDOW_SECONDS = 4  # before a checkpoint, in which a track's latest box must lie to be recorded
WARM_UP_SECONDS = TRACK_WINDOW_SECONDS + 1
MAX_TIME_DIFFERENCE_SECONDS = 0.25
MIN_IOU = 0.5


@dataclass(frozen=True)
class Checkpoint:
    """Stored as JSON. Times count from the job's `time_origin`, as the pipeline reports them."""

    time: float = -math.inf  # of the last frame whose results are stored
    tracks: dict[str, list[float]] = field(default_factory=dict)  # time, x1, y1, x2, y2, by sighting key


@dataclass(frozen=True)
class StoredSighting:
    sighting: Sighting
    crops: tuple[Crop, ...]


class TrackStitcher:
    """Translates the results of a run into continuations of what was stored up to `checkpoint`."""

    def __init__(self, checkpoint: Checkpoint, stored_sightings: Mapping[str, StoredSighting]) -> None:
        """`stored_sightings` holds those of the checkpoint's tracks that are in the gallery, by key."""
        self._checkpoint = checkpoint
        self._stored_sightings = stored_sightings
        self._warm_up_observations: list[Observation] = []
        self._original_keys: dict[str, str] = {}  # by the key of the new track
        self._latest_boxes = dict(checkpoint.tracks)

    def add_observations(self, observations: Iterable[Observation]) -> None:
        """Call with each chunk's observations, before `translate_updates` with its updates."""
        later_observations = []
        for observation in observations:
            if observation.time <= self._checkpoint.time:
                self._warm_up_observations.append(observation)
            else:
                later_observations.append(observation)
        if later_observations and self._warm_up_observations:
            self._original_keys = _match_tracks(self._checkpoint, self._warm_up_observations)
            self._warm_up_observations = []
        for observation in later_observations:
            key = self._original_keys.get(observation.key, observation.key)
            self._latest_boxes[key] = [observation.time, *observation.box[:4].tolist()]

    def translate_updates(self, updates: Iterable[SightingUpdate]) -> list[SightingUpdate]:
        """Drop updates that end before the checkpoint, and merge the others into the sightings that they continue."""
        return [self._translate_update(update) for update in updates if update.end > self._checkpoint.time]

    def create_checkpoint(self, time: float) -> Checkpoint:
        cutoff = time - TRACK_WINDOW_SECONDS
        self._latest_boxes = {key: box for key, box in self._latest_boxes.items() if box[0] >= cutoff}
        return Checkpoint(time, dict(self._latest_boxes))

    def _translate_update(self, update: SightingUpdate) -> SightingUpdate:
        key = self._original_keys.get(update.key, update.key)
        previous = self._stored_sightings.get(key)
        if previous is None:
            return replace(update, key=key)
        new_fraction = min(1, (update.end - self._checkpoint.time) / (update.end - update.start))
        new_weight = update.weight * new_fraction
        new_crops = tuple(crop for crop in update.crops if crop.time > self._checkpoint.time)
        embedding_sum = previous.sighting.embedding * previous.sighting.weight + update.embedding * new_weight
        return replace(
            update,
            key=key,
            embedding=l2_normalize(embedding_sum),
            weight=previous.sighting.weight + new_weight,
            crops=(previous.crops + new_crops)[:MAX_CROP_COUNT],
        )


def _match_tracks(checkpoint: Checkpoint, observations: Sequence[Observation]) -> dict[str, str]:
    """Map the keys of new tracks to the checkpoint's keys. The most recently observed track is matched first."""
    original_keys: dict[str, str] = {}
    for key, (time, *box) in sorted(checkpoint.tracks.items(), key=lambda track: -track[1][0]):
        candidates = [
            observation
            for observation in observations
            if abs(observation.time - time) <= MAX_TIME_DIFFERENCE_SECONDS and observation.key not in original_keys
        ]
        if candidates:
            ious = compute_iou(np.array([box]), np.stack([candidate.box[:4] for candidate in candidates]))[0]
            if ious.max() >= MIN_IOU:
                original_keys[candidates[int(ious.argmax())].key] = key
    return original_keys
