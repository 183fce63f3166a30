"""Sightings from synthetic detections, through the tracker and the sighting manager."""

from functools import partial

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from app.demo_data import load_sample_image
from runtime.common.embeddings import l2_normalize
from runtime.common.images import resize_image
from runtime.training.augmentation import apply_jpeg_compression
from tests.support.factories import ANN, BOB, DIMENSIONS, THRESHOLDS, make_similar_embedding
from tracking.single_camera.config import TrackerConfig
from tracking.single_camera.detections import Detections
from tracking.single_camera.sighting_manager import SightingManager
from tracking.single_camera.tracker import Tracker
from tracking.video.frame_buffer import CpuFrameBuffer

CONFIG = TrackerConfig(min_score=0.5, appearance_threshold=THRESHOLDS.association_threshold)
IMAGE = resize_image(load_sample_image(), 640, 300)
ALTERED_ANN = make_similar_embedding(ANN, 0.7)


def make_box(x, confidence=0.9):
    return np.array([x, 100, x + 40, 200, confidence])


def look_up_embeddings(people, boxes):
    """`boxes` are a subsequence of the boxes of `people`. They are matched in order, since two may be equal."""
    remaining_people = iter(people)
    embeddings = []
    for requested_box in boxes:
        embeddings.append(next(embedding for box, embedding in remaining_people if np.array_equal(box, requested_box)))
    return np.array(embeddings).reshape(-1, DIMENSIONS)


def track_frames(frames, get_image=lambda time: IMAGE):
    """`frames` is a list of (timestamp, [(box, embedding), ...]). Return the closed sightings."""
    tracker = Tracker(CONFIG)
    manager = SightingManager("door", CONFIG)
    for time, people in frames:
        buffer = CpuFrameBuffer(get_image(time))
        detections = Detections(np.array([box for box, _ in people]).reshape(-1, 5), buffer.size)
        tracker_update = tracker.update(detections, time, partial(look_up_embeddings, people))
        observations = manager.add_frame(time, buffer, detections, tracker_update)
        assert len({observation.key for observation in observations}) == len(observations)
    return manager.drain_updates(close_all=True)


@pytest.mark.parametrize("fps", [1, 3, 10, 30, 60])
def test_crossing_people_keep_their_tracks(fps):
    times = np.arange(0, 6, 1 / fps)
    frames = [(time, [(make_box(50 + 70 * time), ANN), (make_box(470 - 70 * time), BOB)]) for time in times]
    updates = track_frames(frames)
    assert sorted(float(update.embedding @ ANN) for update in updates) == pytest.approx([0, 1])
    assert all((update.start, update.end, update.open) == (0, times[-1], False) for update in updates)


def test_track_survives_a_short_gap_and_low_confidence_detections():
    times = [time for time in np.arange(0, 5, 0.1) if not 2 < time < 2.8]
    (update,) = track_frames([(time, [(make_box(50 + 70 * time, 0.9 if time < 3.5 else 0.35), ANN)]) for time in times])
    assert update.end == times[-1]


def test_low_confidence_detections_create_no_sighting():
    assert track_frames([(time, [(make_box(50 + 70 * time, 0.4), ANN)]) for time in np.arange(0, 3, 0.1)]) == []


def test_short_track_creates_no_sighting():
    assert track_frames([(0, [(make_box(50), ANN)]), (0.1, [(make_box(60), ANN)]), (0.2, [])]) == []


def test_different_embedding_at_the_same_position_starts_a_new_sighting():
    frames = [(time, [(make_box(50 + 20 * time), ANN if time < 2 else BOB)]) for time in np.arange(0, 4, 0.1)]
    assert len(track_frames(frames)) == 2


def test_static_object_is_filtered_despite_jitter_and_occlusion():
    generator = np.random.default_rng(0)
    frames = []
    for time in np.arange(0, 60, 0.2):
        occluded_pixels = 25 if time % 5 > 4 else 0  # by an undetected object
        jitter = generator.normal([occluded_pixels, 0, 0, -occluded_pixels], 1.5)
        people = [(make_box(300) + np.append(jitter, 0), ANN)]
        if time < 10:
            people.append((make_box(60 * time), BOB))
        frames.append((time, people))
    (update,) = track_frames(frames)
    assert update.embedding @ BOB > 0.99


def test_person_stationary_for_an_hour_is_tracked_again_after_an_occlusion():
    times = [time for time in [*np.arange(0, 3, 0.2), *np.arange(3, 3600, 1.5)] if not 1800 < time < 1830]
    before, after = track_frames([(time, [(make_box(50 + 70 * min(time, 3)), ANN)]) for time in times])
    assert (before.start, after.end) == (0, times[-1])
    assert after.start - before.end < 33


@pytest.mark.parametrize("tint", [(1, 1, 1), (1.1, 0.85, 1.2), (0.3, 1, 0.3)])
def test_color_and_night_mode_embeddings_are_never_mixed(tint):
    green_channel = IMAGE[..., 1:2]
    night_image = apply_jpeg_compression((green_channel * np.array(tint)).clip(0, 255).astype(np.uint8), 70)
    times = np.arange(0, 12, 0.2)
    frames = [(time, [(make_box(50 + 40 * time), ANN if time < 4 else ALTERED_ANN)]) for time in times]

    (update,) = track_frames(frames, lambda time: IMAGE if time < 4 else night_image)
    assert (update.monochrome, update.end) == (False, times[-1])
    assert update.embedding @ ANN > 0.99
    assert max(crop.time for crop in update.crops) < 5

    updates = track_frames(frames, lambda time: night_image if time < 4 else IMAGE)
    assert [update.monochrome for update in updates] == [True, False]
    updates = track_frames(frames, lambda time: night_image if time < 1 else IMAGE)
    assert [update.monochrome for update in updates] == [False]


GRAY_IMAGE = IMAGE[..., 1:2].repeat(3, 2)
NIGHT_ANN = make_similar_embedding(ANN, 0.5)


def track_night_break(gap_seconds, x_offset, embedding, has_rival=False):
    """Night mode starts after 3 s, and the tracks break after 6 s. Return the sighting that starts after the gap."""
    frames = []
    for time in np.arange(0, 8 + gap_seconds, 0.2):
        people = []
        if time < 6:
            people.append((make_box(50 + 10 * time), ANN if time < 3 else NIGHT_ANN))
            if has_rival:
                people.append((make_box(200 + 10 * time), ALTERED_ANN if time < 3 else NIGHT_ANN))
        elif time > 6 + gap_seconds:
            people.append((make_box(50 + x_offset + 10 * time), embedding))
        frames.append((time, people))
    updates = track_frames(frames, lambda time: IMAGE if time < 3 else GRAY_IMAGE)
    (update,) = [update for update in updates if update.start > 6]
    assert update.monochrome
    return update


def test_track_that_breaks_in_night_mode_reports_the_color_embedding():
    update = track_night_break(2.5, 0, NIGHT_ANN)
    assert update.embedding @ ANN > 0.95
    assert update.crops[0].embedding == pytest.approx(NIGHT_ANN)


@pytest.mark.parametrize(
    ("gap_seconds", "x_offset", "embedding", "has_rival"),
    [(6, 0, NIGHT_ANN, False), (2.5, 420, NIGHT_ANN, False), (2.5, 0, BOB, False), (2.5, 0, NIGHT_ANN, True)],
    ids=["timeout", "unreachable", "dissimilar", "ambiguous"],
)
def test_uncertain_night_mode_link_is_rejected(gap_seconds, x_offset, embedding, has_rival):
    update = track_night_break(gap_seconds, x_offset, embedding, has_rival)
    assert update.embedding == pytest.approx(embedding, abs=1e-5)


def test_dissimilar_detection_after_an_occlusion_starts_a_sighting_without_moving():
    dissimilar_embedding = make_similar_embedding(ANN, 0.58)
    frames = []
    for time in np.arange(0, 6, 0.2):
        people = [(make_box(50 + 20 * min(time, 2)), ANN if time < 4 else dissimilar_embedding)]
        frames.append((time, [] if 3.5 < time < 4.1 else people))
    before, after = track_frames(frames)
    assert before.embedding == pytest.approx(ANN)
    assert after.embedding == pytest.approx(dissimilar_embedding)


def draw_square(x, y, size, time):
    """Return the test image with a square whose brightness changes every second."""
    image = IMAGE.copy()
    image[y : y + size, x : x + size] = 97 * int(time) % 256
    return image


STATIONARY_FRAMES = [(float(time), [(make_box(300), ANN)]) for time in range(20)]


def test_stationary_person_with_head_motion_is_a_sighting_from_the_first_frame():
    (update,) = track_frames(STATIONARY_FRAMES, lambda time: draw_square(315, 105, 10, time))
    assert (update.start, update.end) == (0, 19)


def add_sensor_noise(time):
    noise = np.random.default_rng(int(time)).normal(0, 12, IMAGE.shape)
    return apply_jpeg_compression((IMAGE + noise).clip(0, 255).astype(np.uint8), 40)


MANNEQUIN_IMAGES = {
    "frozen": lambda time: IMAGE,
    "sensor noise": add_sensor_noise,
    "flickering light": lambda time: (IMAGE * (1 - 0.2 * (time % 4))).astype(np.uint8),
    "camera shake": lambda time: np.roll(IMAGE, int(time) % 4, 1),
    "undetected passers-by": lambda time: draw_square(270, 130, 60, time),
    "single lasting change": lambda time: draw_square(315, 105, 10, 0) if time > 8 else IMAGE,
}


@pytest.mark.parametrize("disturbance", MANNEQUIN_IMAGES)
def test_mannequin_fails_the_liveness_check(disturbance):
    assert track_frames(STATIONARY_FRAMES, MANNEQUIN_IMAGES[disturbance]) == []


def test_liveness_check_ignores_pixels_of_other_tracks():
    neighbor_box = np.array([325, 120, 365, 220, 0.9])
    frames = [(time, [*people, (neighbor_box, BOB)]) for time, people in STATIONARY_FRAMES]
    assert track_frames(frames, lambda time: draw_square(328, 130, 10, time)) == []


def test_occluded_crops_have_little_weight_in_the_embedding():
    foreground_offset = np.array([0, 10, 0, 20, 0])
    frames = []
    for time in np.arange(0, 3, 0.1):
        box = make_box(50 + 70 * time)
        occluder_box = make_box(55 + 70 * time) + foreground_offset
        frames.append((time, [(box, ANN)] if time < 1 else [(box, ALTERED_ANN), (occluder_box, BOB)]))
    assert max(update.embedding @ ANN for update in track_frames(frames)) > 0.99


@given(st.integers(0, 1000))
@example(21)  # two frames within one millisecond
def test_random_detections_at_irregular_times_give_valid_sightings(seed):
    generator = np.random.default_rng(seed)
    frames = []
    for time in generator.exponential(0.3, 30).cumsum():
        clutter_count = generator.integers(4)
        clutter = [(make_box(generator.uniform(0, 90), generator.uniform(0.3, 1)), ANN) for _ in range(clutter_count)]
        frames.append((time, [*clutter, (make_box(250 + 20 * time), ANN)]))
    updates = track_frames(frames)
    assert updates  # at least the moving person beside the clutter
    assert len({update.key for update in updates}) == len(updates)
    for update in updates:
        assert all(update.start <= crop.time <= update.end for crop in update.crops)
        assert update.embedding == pytest.approx(l2_normalize(ANN), abs=1e-5)


def test_sighting_key_depends_on_the_pixels_but_not_on_box_rounding():
    def get_keys(box_offset, image):
        frames = [
            (time, [(make_box(50 + 70 * time + box_offset), ANN), (make_box(400 + 70 * time), BOB)])
            for time in np.arange(0, 2, 0.1)
        ]
        return {update.key for update in track_frames(frames, lambda time: image)}

    assert get_keys(0, IMAGE) == get_keys(0.03, IMAGE)
    assert len(get_keys(0, IMAGE) | get_keys(0, np.flipud(IMAGE))) == 4
