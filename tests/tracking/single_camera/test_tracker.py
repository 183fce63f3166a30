"""Track ids, ended tracks and the embedding callback of Tracker.update."""

import numpy as np
import pytest

from tests.support.factories import ANN, THRESHOLDS
from tracking.single_camera.config import TrackerConfig
from tracking.single_camera.detections import Detections
from tracking.single_camera.tracker import Tracker

CONFIG = TrackerConfig(min_score=0.5, appearance_threshold=THRESHOLDS.association_threshold)


def make_detections(*left_edges):
    return Detections(np.array([[x, 100, x + 40, 200, 0.9] for x in left_edges]).reshape(-1, 5), (640, 300))


def embed_identically(boxes):
    return np.tile(ANN, (len(boxes), 1))


def list_track_ids(update):
    return [detection.track_id for detection in update.tracked_detections]


def test_expired_track_is_reported_once():
    tracker = Tracker(CONFIG)
    (track_id,) = list_track_ids(tracker.update(make_detections(50), 0, embed_identically))
    assert list_track_ids(tracker.update(make_detections(55), 0.1, embed_identically)) == [track_id]
    updates = [tracker.update(make_detections(), timestamp, embed_identically) for timestamp in (2, 2.2, 2.4)]
    assert [[track.track_id for track in update.ended_tracks] for update in updates] == [[], [track_id], []]


def test_ambiguous_matches_end_tracks_and_assign_new_ids():
    tracker = Tracker(CONFIG)
    old_ids = list_track_ids(tracker.update(make_detections(50, 60), 0, embed_identically))
    update = tracker.update(make_detections(54, 56), 0.1, embed_identically)
    assert len(old_ids) == 2
    assert [track.track_id for track in update.ended_tracks] == old_ids
    assert len(set(list_track_ids(update)) - set(old_ids)) == 2


@pytest.mark.parametrize("is_prefetched", [False, True])
def test_update_embeds_only_boxes_without_a_reusable_embedding(is_prefetched):
    tracker = Tracker(CONFIG)
    requests = []

    def record_request(boxes):
        requests.append(boxes)
        return embed_identically(boxes)

    for index in range(8):
        detections = make_detections(50 + 5 * index)
        selected_boxes = tracker.select_boxes_to_embed(detections, index / 10) if is_prefetched else None
        tracker.update(detections, index / 10, record_request)
        assert not is_prefetched or np.array_equal(requests[-1], selected_boxes)
    assert [len(boxes) for boxes in requests] == [1, 1, 1, 0, 0, 0, 0, 1]


def test_embedding_error_leaves_tracks_unchanged():
    def raise_error(boxes):
        raise RuntimeError("the embedder failed")

    tracker = Tracker(CONFIG)
    track_ids = list_track_ids(tracker.update(make_detections(50), 0, embed_identically))
    with pytest.raises(RuntimeError, match="embedder failed"):
        tracker.update(make_detections(55), 0.1, raise_error)
    assert tracker.last_update_time == 0
    assert list_track_ids(tracker.update(make_detections(55), 0.1, embed_identically)) == track_ids
