"""Accuracy on labeled videos, which are not part of the repository."""

import numpy as np
import pytest

from tests.e2e.helpers import SHARED_DIRECTORY, measure_idf1
from tracking.video.file_source import read_video_frames

pytestmark = pytest.mark.skipif(not (SHARED_DIRECTORY / "footage").exists(), reason="requires the labeled videos")


@pytest.mark.parametrize(
    ("scene", "id_mode", "min_idf1"),
    [
        ("terrace", "global", 87),
        ("terrace", "announced", 82),
        ("terrace-handoff", "global", 84),
        ("pets09-s2l1", "camera", 84),
    ],
)
def test_idf1_is_near_the_documented_value(scene, id_mode, min_idf1):
    assert measure_idf1(scene, "--ids", id_mode) >= min_idf1


def test_third_party_onnx_models_track_accurately():
    detector_path = SHARED_DIRECTORY / "baselines/yolov5n-person.onnx"
    reid_path = SHARED_DIRECTORY / "baselines/osnet_x0_25_msmt17.onnx"
    assert measure_idf1("tud-stadtmitte", "--ids", "camera", "--detector", detector_path, "--reid", reid_path) >= 70


def test_empty_frames_have_no_detections(models):
    for video_path in (SHARED_DIRECTORY / "footage/terrace-handoff").glob("*.mp4"):
        labeled_frame_numbers = set(np.loadtxt(video_path.with_suffix(".txt"), delimiter=",")[:, 0])
        empty_frames = [
            frame
            for frame_number, frame in enumerate(read_video_frames(video_path.stem, [video_path], 0), 1)
            if labeled_frame_numbers.isdisjoint(range(frame_number - 5, frame_number + 6))
        ]
        images = [frame.to_image() for frame in empty_frames[::10]]
        assert len(images) > 3
        assert not any(map(len, models.detector.detect(images, models.min_score)))
