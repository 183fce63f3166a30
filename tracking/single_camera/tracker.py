"""Track people from frame to frame on one camera, by motion and appearance."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from runtime.common.embeddings import l2_normalize
from runtime.common.types import BoolArray, FloatArray, IntArray
from tracking.single_camera.config import TrackerConfig
from tracking.single_camera.detections import Detections, compute_contained_fractions, compute_crop_quality
from tracking.single_camera.kalman_filter import KalmanFilter, KalmanState

EmbedFunction = Callable[[FloatArray], FloatArray]
"""Maps n rows of `Detections.boxes` to L2-normalized embeddings of shape (n, dimensions). n may be 0."""


@dataclass(frozen=True)
class CachedEmbedding:
    timestamp: float
    embedding: FloatArray
    quality: float


@dataclass
class Track:
    track_id: int  # unique within its Tracker
    state: KalmanState
    appearance: FloatArray  # the sum of its embeddings, weighted by crop quality and decayed over time
    cached_embedding: CachedEmbedding  # the last embedding that was computed for it
    last_update_time: float
    hit_count: int = 1


@dataclass(frozen=True)
class TrackedDetection:
    track_id: int
    box: FloatArray  # a row of Detections.boxes
    embedding: FloatArray
    quality: float  # see compute_crop_quality
    has_new_embedding: bool  # whether `embedding` was computed from this frame
    previous_track_id: int | None = None  # if the track was given a new id in this frame, after an occlusion


@dataclass(frozen=True)
class TrackerUpdate:
    tracked_detections: list[TrackedDetection]
    ended_tracks: list[Track]  # their ids never appear again


@dataclass(frozen=True)
class _Prediction:
    """Everything about a frame that does not depend on its embeddings."""

    detections: Detections
    timestamp: float
    tracks: list[Track]  # those that have not expired
    states: list[KalmanState]  # of `tracks`, predicted to `timestamp`
    motion_costs: FloatArray  # shape (len(tracks), len(detections))
    quality: FloatArray
    reused_embeddings: dict[int, FloatArray]  # by detection index
    needs_embedding: BoolArray


class Tracker:
    """The tracker of one camera. `update` is the only method that changes its tracks."""

    def __init__(self, config: TrackerConfig) -> None:
        self.tracks: list[Track] = []
        self.last_update_time = -math.inf
        self._config = config
        self._kalman_filter = KalmanFilter(config.kalman)
        self._track_ids = itertools.count(1)
        self._cached_prediction: _Prediction | None = None

    def select_boxes_to_embed(self, detections: Detections, timestamp: float) -> FloatArray:
        """Return the boxes that `update(detections, timestamp, embed_fn)` would pass to `embed_fn`.

        Calling this is optional. It lets a caller embed the boxes of several cameras in one batch beforehand.
        """
        return detections.boxes[self._predict_tracks(detections, timestamp).needs_embedding]

    def update(self, detections: Detections, timestamp: float, embed_fn: EmbedFunction) -> TrackerUpdate:
        """Match one frame's `detections` to the tracks, and start and end tracks.

        `timestamp` is in seconds, and increases from call to call. `embed_fn` is called exactly once, with the boxes
        that cannot reuse a cached embedding. If it raises, the tracks are unchanged.
        """
        prediction = self._predict_tracks(detections, timestamp)
        embeddings = _gather_embeddings(prediction, embed_fn)

        previous_tracks = self.tracks
        previous_time = self.last_update_time
        self.tracks = list(prediction.tracks)
        self.last_update_time = timestamp
        self._cached_prediction = None
        for track, state in zip(self.tracks, prediction.states, strict=True):
            track.state = state

        tracks_by_detection = {}
        previous_track_ids = {}  # by detection index
        for track_index, detection_index, margin in self._match_detections(prediction, embeddings):
            track = self.tracks[track_index]
            was_missed = track.last_update_time < previous_time
            is_unverified = was_missed and not self._can_reacquire(track, timestamp, embeddings[detection_index])
            if is_unverified:
                previous_track_ids[detection_index] = track.track_id
            if is_unverified or margin < self._config.min_assignment_margin:  # a possible ID switch
                track = replace(track, track_id=next(self._track_ids))
                self.tracks[track_index] = track
            self._extend_track(track, prediction, detection_index, embeddings[detection_index])
            tracks_by_detection[detection_index] = track
        for detection_index in self._list_track_start_indices(prediction):
            if detection_index not in tracks_by_detection:
                track = self._create_track(prediction, detection_index, embeddings[detection_index])
                self.tracks.append(track)
                tracks_by_detection[detection_index] = track

        tracked_detections = [
            TrackedDetection(
                track_id=track.track_id,
                box=detections.boxes[index],
                embedding=embeddings[index],
                quality=float(prediction.quality[index]),
                has_new_embedding=bool(prediction.needs_embedding[index]),
                previous_track_id=previous_track_ids.get(index),
            )
            for index, track in tracks_by_detection.items()
        ]
        active_ids = {track.track_id for track in self.tracks}
        ended_tracks = [track for track in previous_tracks if track.track_id not in active_ids]
        return TrackerUpdate(tracked_detections, ended_tracks)

    def _predict_tracks(self, detections: Detections, timestamp: float) -> _Prediction:
        """The result is memoized, so that `select_boxes_to_embed` adds no work to `update`."""
        cached = self._cached_prediction
        if cached is not None and cached.detections is detections and cached.timestamp == timestamp:
            return cached
        elapsed_seconds = timestamp - self.last_update_time
        tracks = [track for track in self.tracks if not self._is_expired(track, timestamp)]
        states = [
            self._kalman_filter.predict(track.state, elapsed_seconds, detections.camera_motion) for track in tracks
        ]
        motion_costs = self._kalman_filter.compute_motion_costs(states, detections.xyxy)
        quality = compute_crop_quality(detections)
        is_high_confidence = detections.confidence >= self._config.min_score
        reused_embeddings = self._reuse_cached_embeddings(tracks, timestamp, motion_costs, is_high_confidence, quality)
        needs_embedding = self._compute_candidate_mask(motion_costs, is_high_confidence)
        needs_embedding[list(reused_embeddings)] = False
        self._cached_prediction = _Prediction(
            detections, timestamp, tracks, states, motion_costs, quality, reused_embeddings, needs_embedding
        )
        return self._cached_prediction

    def _is_expired(self, track: Track, timestamp: float) -> bool:
        """A track expires after max_track_age_seconds without a match, or if it missed its second frame."""
        if track.hit_count == 1 and track.last_update_time != self.last_update_time:
            return True
        return timestamp - track.last_update_time > self._config.max_track_age_seconds

    def _can_reacquire(self, track: Track, timestamp: float, embedding: FloatArray) -> bool:
        """Return whether a track that missed frames keeps its id. Position is weak evidence after an occlusion."""
        if timestamp - track.last_update_time <= self._config.max_unverified_gap_seconds:
            return True
        return bool(l2_normalize(track.appearance) @ embedding >= self._config.appearance_threshold)

    def _compute_candidate_mask(self, motion_costs: FloatArray, is_high_confidence: BoolArray) -> BoolArray:
        """Select the high-confidence detections, and the others that fit a track better than any of those does."""
        high_confidence_costs = np.where(is_high_confidence, motion_costs, np.inf)
        cost_limits = high_confidence_costs.min(axis=1, keepdims=True, initial=self._config.max_low_confidence_cost)
        return is_high_confidence | (motion_costs < cost_limits).any(axis=0)

    def _reuse_cached_embeddings(
        self,
        tracks: list[Track],
        timestamp: float,
        motion_costs: FloatArray,
        is_high_confidence: BoolArray,
        quality: FloatArray,
    ) -> dict[int, FloatArray]:
        """Return cached embeddings, by detection index, for the detections that unambiguously continue a track."""
        if not motion_costs.size:
            return {}
        config = self._config
        # A low-confidence detection makes a match ambiguous only within half the margin.
        penalized_costs = motion_costs + config.reuse_min_margin * ~is_high_confidence / 2
        reused_embeddings = {}
        for track_index, detection_index in enumerate(motion_costs.argmin(axis=1).tolist()):
            track = tracks[track_index]
            cached = track.cached_embedding
            cost = motion_costs[track_index, detection_index]
            is_reusable = (
                cost < config.reuse_max_cost
                and timestamp - cached.timestamp < config.reuse_max_age_seconds
                and track.hit_count >= config.reuse_min_hit_count
                and quality[detection_index] < config.reuse_max_quality_ratio * cached.quality
            )
            if not is_reusable:
                continue
            cost_limit = cost + config.reuse_min_margin
            plausible_track_count = (motion_costs[:, detection_index] < cost_limit).sum()
            plausible_detection_count = (penalized_costs[track_index] < cost_limit).sum()
            if plausible_track_count == 1 and plausible_detection_count == 1:
                reused_embeddings[detection_index] = cached.embedding
        return reused_embeddings

    def _match_detections(self, prediction: _Prediction, embeddings: FloatArray) -> list[tuple[int, int, float]]:
        """Solve the linear assignment. Return the track index, detection index and margin of each match."""
        if not prediction.motion_costs.size:
            return []
        config = self._config
        track_embeddings = l2_normalize(np.stack([track.appearance for track in prediction.tracks]))
        cosine_distances = 1 - track_embeddings @ embeddings.T
        appearance_costs = config.appearance_cost * cosine_distances / (1 - config.appearance_threshold)
        costs = prediction.motion_costs + appearance_costs
        is_high_confidence = prediction.detections.confidence >= config.min_score
        max_costs = np.where(is_high_confidence, config.max_cost, config.max_low_confidence_cost)
        gains = (max_costs - costs).clip(0)
        track_indices, detection_indices = linear_sum_assignment(gains, maximize=True)
        is_match = gains[track_indices, detection_indices] > 0
        track_indices = track_indices[is_match]
        detection_indices = detection_indices[is_match]
        margins = compute_assignment_margins(gains, track_indices, detection_indices)
        return list(zip(track_indices.tolist(), detection_indices.tolist(), margins.tolist(), strict=True))

    def _list_track_start_indices(self, prediction: _Prediction) -> list[int]:
        """Return the indices of the detections that start a track if they are unmatched."""
        is_high_confidence = prediction.detections.confidence >= self._config.min_score
        is_separate = compute_contained_fractions(prediction.detections) < self._config.max_contained_fraction
        return np.flatnonzero(is_high_confidence & is_separate & prediction.needs_embedding).tolist()

    def _create_track(self, prediction: _Prediction, detection_index: int, embedding: FloatArray) -> Track:
        quality = prediction.quality[detection_index]
        return Track(
            track_id=next(self._track_ids),
            state=self._kalman_filter.create_state(prediction.detections.xyxy[detection_index]),
            appearance=embedding * quality,
            cached_embedding=CachedEmbedding(prediction.timestamp, embedding, quality),
            last_update_time=prediction.timestamp,
        )

    def _extend_track(self, track: Track, prediction: _Prediction, detection_index: int, embedding: FloatArray) -> None:
        quality = prediction.quality[detection_index]
        decay = np.exp((track.last_update_time - prediction.timestamp) / self._config.appearance_decay_seconds)
        track.state = self._kalman_filter.update(track.state, prediction.detections.xyxy[detection_index])
        track.appearance = track.appearance * decay + embedding * quality
        track.last_update_time = prediction.timestamp
        track.hit_count += 1
        if prediction.needs_embedding[detection_index]:
            track.cached_embedding = CachedEmbedding(prediction.timestamp, embedding, quality)


def _gather_embeddings(prediction: _Prediction, embed_fn: EmbedFunction) -> FloatArray:
    """Return a row for each detection: a new embedding, a reused embedding, or zeros if no track can use it."""
    new_embeddings = embed_fn(prediction.detections.boxes[prediction.needs_embedding])
    embeddings = np.zeros((len(prediction.detections), new_embeddings.shape[1]), np.float32)
    embeddings[prediction.needs_embedding] = new_embeddings
    for detection_index, embedding in prediction.reused_embeddings.items():
        embeddings[detection_index] = embedding
    return embeddings


def compute_assignment_margins(gains: FloatArray, track_indices: IntArray, detection_indices: IntArray) -> FloatArray:
    """Return, for each match, the total gain that the best swap of detections with another track would lose.

    `gains` has shape (track count, detection count), and match i pairs track_indices[i] with detection_indices[i].
    The margin is infinite if no other track has a positive gain for the detection.
    """
    track_count = len(gains)
    match_count = len(track_indices)
    current_gains = np.zeros(track_count)
    current_gains[track_indices] = gains[track_indices, detection_indices]
    # The following have shape (match_count, track_count): element (i, j) describes a swap between match i and track j.
    other_track_gains = gains[:, detection_indices].T
    matched_track_gains = np.zeros((match_count, track_count))
    matched_track_gains[:, track_indices] = gains[np.ix_(track_indices, detection_indices)]
    losses = current_gains[track_indices, None] + current_gains - other_track_gains - matched_track_gains
    losses = np.where(other_track_gains > 0, losses, np.inf)
    losses[np.arange(match_count), track_indices] = np.inf
    return losses.min(axis=1)
