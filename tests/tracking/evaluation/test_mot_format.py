"""Converting observations to MOTChallenge rows."""

import numpy as np

from tests.support.factories import ANN, get_sightings_by_key, make_sighting_update, store_updates
from tracking.engines.offline import CameraResults
from tracking.evaluation.mot_format import build_mot_rows
from tracking.single_camera.sighting_builder import Observation


def test_rows_are_interpolated_only_across_short_gaps(gallery):
    spans = {"a": (0, 1), "b": (2, 3), "c": (20, 21)}
    updates = [make_sighting_update(key, ANN, start=start, end=end) for key, (start, end) in spans.items()]
    store_updates(gallery, *updates)
    observations = [
        Observation(key, timestamp, np.array([10 * timestamp, 100, 10 * timestamp + 40, 200, 0.9]))
        for key, span in spans.items()
        for timestamp in span
    ]
    results = CameraResults(list(np.arange(0, 22, 0.5)), observations)
    sightings = list(get_sightings_by_key(gallery).values())
    rows = build_mot_rows(results, sightings, "global")
    assert rows[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 41, 42, 43]
    assert rows[3, 2:6].tolist() == [15, 100, 40, 100]
    assert set(rows[:, 1]) == {sightings[0].identity_id}
    assert build_mot_rows(results, sightings, "camera")[:, 1].tolist() == [1] * 7 + [2] * 3
