"""The accuracy gate of a fresh clone: IDF1 across three cameras, on rendered videos with exact labels."""

from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest

from app.cli.track import run_tracking
from app.demo_data import (
    FPS,
    FRAME_HEIGHT,
    FRAME_WIDTH,
    Trajectory,
    create_person_sprite,
    paste_sprite,
    render_background,
)
from app.settings import Settings
from tracking.evaluation.metrics import evaluate_tracking
from tracking.single_camera.tracker import Tracker

MIN_IDF1 = 90
FRAME_COUNT = 70
# By name: the person in the sample image, and RGB gains for its torso and for its legs.
PEOPLE = {
    "light": ("light-coat", (1, 1, 1), (1, 1, 1)),
    "dark": ("dark-coat", (1, 1, 1), (1, 1, 1)),
    "red": ("light-coat", (1, 0.2, 0.2), (2, 2, 1.2)),
}
# Two people cross on the first two cameras. On the last, one enters after another has left.
CAMERAS = {
    "door": [Trajectory("light", 0, 4), Trajectory("dark", 0, 4, 200, leftward=True), Trajectory("red", 4, 3, 210)],
    "hall": [
        Trajectory("dark", 0, 3, 220),
        Trajectory("red", 3, 4, 190),
        Trajectory("light", 3, 4, 215, leftward=True),
    ],
    "yard": [Trajectory("red", 0, 3, 225, leftward=True), Trajectory("dark", 4, 3, 195)],
}
START_ARGUMENTS = [f"{camera}=2026-05-17T06:00:{10 * index:02}Z" for index, camera in enumerate(CAMERAS)]


def create_recolored_sprite(trajectory):
    """Return the RGBA sprite of the person of `trajectory`."""
    base_name, torso_gains, leg_gains = PEOPLE[trajectory.person]
    sprite = create_person_sprite(base_name, trajectory.height).astype(float)
    shoulder_row = round(0.14 * trajectory.height)
    hip_row = round(0.57 * trajectory.height)
    sprite[shoulder_row:hip_row, :, :3] *= torso_gains
    sprite[hip_row:, :, :3] *= leg_gains
    sprite = sprite.clip(0, 255).astype(np.uint8)
    return np.fliplr(sprite) if trajectory.leftward else sprite


def write_labeled_video(path, trajectories, seed):
    """Write the video at `path`, and MOTChallenge labels beside it. A partly visible person does not count."""
    background = render_background(seed)
    sprites = [
        (trajectory, create_recolored_sprite(trajectory))
        for trajectory in sorted(trajectories, key=lambda trajectory: trajectory.height)
    ]
    labels = []
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", FPS, {"preset": "ultrafast", "crf": "20"}, width=FRAME_WIDTH, height=FRAME_HEIGHT
        )
        for frame_index in range(FRAME_COUNT):
            image = background.copy()
            for trajectory, sprite in sprites:
                progress = (frame_index / FPS - trajectory.start_seconds) / trajectory.duration_seconds
                if not 0 <= progress <= 1:
                    continue
                height, width = sprite.shape[:2]
                left = round((1 - progress if trajectory.leftward else progress) * (FRAME_WIDTH + width)) - width
                paste_sprite(image, sprite, left)
                top = min(FRAME_HEIGHT, 190 + height * 3 // 5) - height
                visible_width = min(left + width, FRAME_WIDTH) - max(left, 0)
                person_id = list(PEOPLE).index(trajectory.person) + 1
                labels.append(
                    (frame_index + 1, person_id, max(left, 0), top, visible_width, height, visible_width == width)
                )
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    np.savetxt(path.with_suffix(".txt"), labels, "%d", ",")


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scene")
    for seed, (camera, trajectories) in enumerate(CAMERAS.items()):
        write_labeled_video(directory / f"{camera}.mp4", trajectories, seed)
    return directory


@pytest.fixture(scope="module")
def detection_cache():
    return {}


@pytest.fixture
def measure_idf1(scene_directory, models, detection_cache, monkeypatch):
    """Runs `track` with the default settings. The detector runs once per distinct frame for the whole module."""
    detect = models.detector.detect

    def detect_with_cache(images, min_score):
        (image,) = images
        key = hash(image.tobytes())
        if key not in detection_cache:
            detection_cache[key] = detect(images, min_score)
        return detection_cache[key]

    monkeypatch.setattr(models.detector, "detect", detect_with_cache)

    def run_and_evaluate(**threshold_overrides):
        overridden_models = replace(models, thresholds=replace(models.thresholds, **threshold_overrides))
        monkeypatch.setattr("app.cli.track.load_models", lambda _: overridden_models)
        run_tracking(
            Settings(), [str(scene_directory)], Path("out"), None, "global", START_ARGUMENTS, write_videos=False
        )
        scores = evaluate_tracking(scene_directory, Path("out"), 0.5)
        print(scores)
        return scores["IDF1"]

    return run_and_evaluate


def test_identities_are_consistent_across_cameras(measure_idf1):
    assert measure_idf1() >= MIN_IDF1


def test_gate_fails_without_association(measure_idf1):
    assert measure_idf1(association_window_seconds=0.001) < MIN_IDF1 - 10


def test_gate_fails_when_appearance_is_ignored(measure_idf1, models, monkeypatch):
    constant_embedding = np.full(models.embedder.dimensions, models.embedder.dimensions**-0.5, np.float32)
    monkeypatch.setattr(models.embedder, "embed", lambda crops, **_: np.tile(constant_embedding, (len(crops), 1)))
    assert measure_idf1() < MIN_IDF1 - 10


def test_gate_fails_when_the_tracker_switches_ids(measure_idf1, monkeypatch):
    update = Tracker.update

    def assign_from_left_to_right(self, detections, timestamp, embed_fn):
        """Assign the oldest track to the leftmost box, so that two people exchange tracks when they cross."""
        result = update(self, detections, timestamp, embed_fn)
        tracked_detections = sorted(result.tracked_detections, key=lambda detection: detection.box[0])
        track_ids = sorted(detection.track_id for detection in tracked_detections)
        switched_detections = [
            replace(detection, track_id=track_id)
            for detection, track_id in zip(tracked_detections, track_ids, strict=True)
        ]
        return replace(result, tracked_detections=switched_detections)

    monkeypatch.setattr(Tracker, "update", assign_from_left_to_right)
    assert measure_idf1() < MIN_IDF1 - 5
