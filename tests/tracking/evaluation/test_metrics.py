"""Tracking metrics for MOTChallenge files."""

import json
from pathlib import Path

import pytest

from runtime.common.errors import UserError
from tests.support.processes import run_crosscam
from tracking.evaluation.metrics import evaluate_tracking


def write_rows(path, rows, separator=","):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(separator.join(map(str, row)) + "\r\n" for row in rows), "utf-8-sig")


def make_track_rows(identity_id, frame_numbers=range(1, 11), x=0, is_scored=True):
    return [(number, identity_id, x + number, 0, 40, 100, int(is_scored)) for number in frame_numbers]


@pytest.fixture
def labels_directory():
    """Two cameras, each with a scored and an unscored person, and results for "door" that match both."""
    for camera in ("door", "hall"):
        write_rows(f"labels/{camera}.txt", make_track_rows(1) + make_track_rows(2, x=200, is_scored=False))
    write_rows("out/door.txt", make_track_rows(5) + make_track_rows(9, x=200))
    return Path("labels")


def test_unscored_people_are_neither_misses_nor_false_positives(labels_directory):
    write_rows("out/hall.txt", make_track_rows(5), ", ")
    assert evaluate_tracking(labels_directory, Path("out"), 0.5)["HOTA"] == 100


def test_ids_must_agree_across_cameras(labels_directory):
    write_rows("out/hall.txt", make_track_rows(6, range(1, 9)))
    metrics = json.loads(run_crosscam("eval", "tracking", labels_directory, "out").stdout)
    # 10 of 20 labeled and 18 result boxes share an id; there are 2 misses and 1 ID switch.
    assert (metrics["IDF1"], metrics["MOTA"], metrics["ids"], metrics["people"]) == (52.6, 85, 2, 1)


def test_empty_result_file_scores_zero(labels_directory):
    write_rows("out/hall.txt", [])
    assert evaluate_tracking(labels_directory / "hall.txt", Path("out/hall.txt"), 0.5)["IDF1"] == 0


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ([("frame", "id")], "MOTChallenge rows"),
        ([(1, 2, 3)], "must start"),
        (make_track_rows(1, [3, 3]), "frame 3 has the id 1 twice"),
    ],
)
def test_invalid_rows_are_reported(rows, expected_message):
    write_rows("a.txt", rows)
    with pytest.raises(UserError, match=expected_message):
        evaluate_tracking(Path("a.txt"), Path("a.txt"), 0.5)
