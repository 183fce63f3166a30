"""Augmentations that make photographs resemble surveillance video: rotation, occlusion, infrared and sensor noise."""

from functools import cache

import cv2
import numpy as np

from detector.constants import PADDING_COLOR
from runtime.common.boxes import compute_intersection_areas, get_box_centers, get_box_sizes
from runtime.common.types import FloatArray, Image

TILT_STD_DEGREES = 14
QUARTER_TURN_FRACTION = 0.15  # of rotations; a ceiling camera sees people in any orientation
MIN_VISIBLE_FRACTION = 0.25
MAX_OCCLUDED_FRACTION = 0.7
NOISE_SIDE = 1024  # pixels


def rotate_image(image: Image, boxes: FloatArray, generator: np.random.Generator) -> tuple[Image, FloatArray]:
    """Rotate `image` about its center, and return it with those of `boxes` (corners, in pixels) that stay visible."""
    height, width = image.shape[:2]
    degrees = generator.normal(0, TILT_STD_DEGREES)
    if generator.random() < QUARTER_TURN_FRACTION:
        degrees += generator.choice([-90, 90])
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    rotated = cv2.warpAffine(image, matrix, (width, height), borderValue=PADDING_COLOR)

    # The bounds of the inscribed ellipse fit a rotated person; those of the rotated corners would be loose.
    rotation = matrix[:, :2]
    half_sides = np.sqrt(get_box_sizes(boxes) ** 2 @ rotation.T**2) / 2
    box_centers = get_box_centers(boxes) @ rotation.T + matrix[:, 2]
    rotated_boxes = np.c_[box_centers - half_sides, box_centers + half_sides]
    clipped_boxes = rotated_boxes.clip(0, [width, height] * 2)
    is_visible = get_box_sizes(clipped_boxes).prod(1) > MIN_VISIBLE_FRACTION * (2 * half_sides).prod(1)
    return rotated, clipped_boxes[is_visible]


def occlude_person(image: Image, boxes: FloatArray, generator: np.random.Generator) -> FloatArray:
    """Draw a post, a sign or both over a random person, modifying `image`, and return the boxes that stay visible.

    `boxes` is (n, 4) in pixels, with n > 0. An occluded person's box keeps its full extent.
    """
    box_sizes = get_box_sizes(boxes)
    heights = box_sizes[:, 1]
    index = generator.choice(len(boxes), p=heights / heights.sum())
    center = boxes[index, :2] + box_sizes[index] * generator.uniform([-0.1, 0.35], [1.1, 0.8])
    # Half of the width and height of each occluder, in fractions of the person's height.
    post = generator.uniform([0.02, 0.6], [0.08, 1.5])
    sign = generator.uniform([0.1, 0.08], [0.35, 0.3])
    combinations = [[post], [sign], [post, sign]]
    half_sizes = heights[index] * np.array(combinations[generator.integers(len(combinations))])
    height, width = image.shape[:2]
    occluders = np.c_[center - half_sizes, center + half_sizes].clip(0, [width, height] * 2).astype(int)
    occluded_fractions = compute_intersection_areas(boxes, occluders).sum(1) / box_sizes.prod(1)
    for left, top, right, bottom in occluders[get_box_sizes(occluders).min(1) > 0]:
        texture = generator.normal(0, generator.uniform(0, 60), (*generator.integers(1, 9, 2), 1))
        brightness = generator.uniform(10, 245)
        tint = generator.normal(0, generator.uniform(0, 60), 3)
        pattern = (brightness + tint + texture).clip(0, 255).astype(np.uint8)
        image[top:bottom, left:right] = cv2.resize(pattern, (right - left, bottom - top))
    return boxes[occluded_fractions < MAX_OCCLUDED_FRACTION]


def simulate_low_light(image: Image, generator: np.random.Generator) -> Image:
    """Return `image` with a lower gain and sensor noise, and in a third of calls in monochrome, as in night mode."""
    if generator.random() < 1 / 3:
        channel_weights = generator.dirichlet([3, 2, 1])
        image = cv2.transform(image, np.tile(channel_weights, (3, 1)))
    height, width = image.shape[:2]
    noise = _generate_noise(max(NOISE_SIDE, height, width))
    top, left = generator.integers(0, [len(noise) - height + 1, len(noise) - width + 1])
    gain = min(1, generator.uniform(0.4, 1.4))
    noise_gain = generator.uniform(0.03, 0.25)
    return cv2.addWeighted(image, gain, noise[top : top + height, left : left + width], noise_gain, -128 * noise_gain)


@cache
def _generate_noise(side: int) -> Image:
    """Return side x side x 3 monochrome Gaussian noise of mean 128 and standard deviation 32."""
    levels = np.random.default_rng(0).normal(128, 32, (side, side, 1))
    return levels.clip(0, 255).astype(np.uint8).repeat(3, 2)
