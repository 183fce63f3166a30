"""Skipping static frames, and estimating camera motion."""

import numpy as np
import pytest

from app.demo_data import create_person_sprite, load_sample_image, paste_sprite, render_background
from tests.support.media import make_frame
from tracking.single_camera.config import MotionConfig
from tracking.single_camera.motion_detector import MotionDetector, compute_thumbnail


def detect_motions(images, is_occupied=False):
    """Return the detector's result for each of `images`, at 10 frames per second."""
    detector = MotionDetector(MotionConfig())
    thumbnails = [compute_thumbnail(make_frame(image)) for image in images]
    return [detector.detect_motion(index / 10, thumbnail, is_occupied) for index, thumbnail in enumerate(thumbnails)]


@pytest.fixture(scope="module")
def noisy_images():
    generator = np.random.default_rng(0)
    background = render_background(0)
    return [(background + generator.normal(0, 4, background.shape)).clip(0, 255).astype(np.uint8) for _ in range(20)]


@pytest.mark.parametrize(("is_occupied", "expected_count"), [(False, 1), (True, 3)])
def test_static_noisy_scene_is_analyzed_only_periodically(noisy_images, is_occupied, expected_count):
    assert sum(motion is not None for motion in detect_motions(noisy_images, is_occupied)) == expected_count


def test_distant_person_is_motion_but_not_camera_motion(noisy_images):
    images = [image.copy() for image in noisy_images]
    sprite = create_person_sprite("dark-coat", 36)
    for index, image in enumerate(images):
        paste_sprite(image, sprite, 100 + 3 * index)
    assert all(motion is not None and not motion.any() for motion in detect_motions(images))


def test_camera_motion_is_estimated():
    image = load_sample_image()
    _, camera_motion = detect_motions([image[400:760, 100:740], image[388:748, 140:780]])
    assert camera_motion * (640, 360) == pytest.approx([-40, 12], abs=2)
