"""Augmentation of single uint8 RGB crops on the CPU."""

from collections.abc import Callable

import cv2
import numpy as np

from runtime.common.images import resize_image
from runtime.common.types import Image
from runtime.training.augmentation import apply_color_jitter, degrade_resolution

MASK_WIDTH = 32  # pixels
MASK_HEIGHT = 64
GRABCUT_MODEL_SHAPE = (1, 65)
# The first three probabilities are multiplied by the augmentation strength.
BACKGROUND_PROBABILITY = 0.5
TRUNCATION_PROBABILITY = 0.12
DEGRADATION_PROBABILITY = 0.35
OCCLUSION_PROBABILITY = 0.3
COLOR_JITTER_STRENGTH = 1.8


def estimate_foreground_mask(crop: Image) -> Image:
    """Return a coarse (height, width) mask of the person, from 0 to 255, by GrabCut from a standing-person prior."""
    labels = np.full((MASK_HEIGHT, MASK_WIDTH), cv2.GC_PR_BGD, np.uint8)
    labels[12:60, 8:24] = cv2.GC_PR_FGD  # body
    labels[3:12, 12:20] = cv2.GC_PR_FGD  # head
    labels[3:36, 14:18] = cv2.GC_FGD  # vertical axis
    labels[16:34, 12:20] = cv2.GC_FGD  # torso
    labels[36:52:2, 12:20:2] = cv2.GC_FGD  # a sparse grid on the legs
    labels[:, :2] = cv2.GC_BGD  # left and right margins
    labels[:, -2:] = cv2.GC_BGD
    labels[:9, :8] = cv2.GC_BGD  # top corners
    labels[:9, -8:] = cv2.GC_BGD
    cv2.setRNGSeed(0)
    background_model = np.zeros(GRABCUT_MODEL_SHAPE)
    foreground_model = np.zeros(GRABCUT_MODEL_SHAPE)
    thumbnail = resize_image(crop, MASK_WIDTH, MASK_HEIGHT)
    cv2.grabCut(thumbnail, labels, (0, 0, 0, 0), background_model, foreground_model, 1, cv2.GC_INIT_WITH_MASK)
    foreground = (labels & 1) * np.uint8(255)  # GC_FGD and GC_PR_FGD are the odd labels
    mask = cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, np.ones((5, 3), np.uint8))
    height, width = crop.shape[:2]
    return cv2.blur(resize_image(mask, width, height), (3, 3))


def apply_camera_augmentation(
    crop: Image, get_mask: Callable[[], Image], distractor: Image, strength: float, generator: np.random.Generator
) -> Image:
    """Return `crop` with a random background, framing, occlusion, resolution and color, as from another camera.

    `get_mask` returns the crop's foreground mask, and is called only if the background is replaced. `distractor` is
    another crop of the same size, which supplies backgrounds and occluders. The default `strength` is 1.
    """
    if generator.random() < BACKGROUND_PROBABILITY * strength:
        crop = _replace_background(crop, get_mask(), distractor, generator)
    crop = _apply_random_affine(crop, strength, generator)
    if generator.random() < OCCLUSION_PROBABILITY:
        _paste_occluder(crop, distractor, generator)
    if generator.random() < 0.5:
        crop = cv2.flip(crop, 1)
    if generator.random() < DEGRADATION_PROBABILITY * strength:
        crop = degrade_resolution(crop, generator.uniform(0.3, 0.8))
    return apply_color_jitter(crop, generator, COLOR_JITTER_STRENGTH * strength)


def apply_standard_augmentation(crop: Image, generator: np.random.Generator) -> Image:
    """Return `crop` with the augmentation of the papers: random translation, random erasing and a horizontal flip."""
    height, width = crop.shape[:2]
    translation = generator.integers(-10, 11, 2)
    crop = cv2.warpAffine(crop, np.c_[np.eye(2), translation], (width, height))
    if generator.random() < 0.5:
        area = generator.uniform(0.02, 0.4) * height * width
        aspect_ratio = np.exp(generator.uniform(-1.2, 1.2))
        erased_size = np.sqrt([area * aspect_ratio, area / aspect_ratio]).astype(int)
        erased_height, erased_width = np.minimum(erased_size, [height, width])
        top, left = generator.integers(0, [height - erased_height + 1, width - erased_width + 1])
        crop[top : top + erased_height, left : left + erased_width] = crop.mean((0, 1))
    return cv2.flip(crop, 1) if generator.random() < 0.5 else crop


def _replace_background(crop: Image, mask: Image, distractor: Image, generator: np.random.Generator) -> Image:
    """Without this, instance normalization makes the whole embedding depend on the background's color."""
    height, width = crop.shape[:2]
    if generator.random() < 0.4:
        shifted_distractor = np.roll(distractor, generator.integers(distractor.shape[1]), 1)
        background = apply_color_jitter(shifted_distractor, generator, 2)
    else:
        brightness = generator.uniform(20, 240)
        texture = generator.normal(0, generator.uniform(0, 50), (*generator.integers(1, 7, 2), 1))
        tint = generator.normal(0, generator.uniform(0, 50), (len(texture), 1, 3))
        interpolation = int(generator.choice([cv2.INTER_NEAREST, cv2.INTER_LINEAR]))
        pattern = (brightness + texture + tint).clip(0, 255).astype(np.uint8)
        background = cv2.resize(pattern, (width, height), interpolation=interpolation)
    opacity = mask / np.float32(255)
    return cv2.blendLinear(crop, background, opacity, 1 - opacity)


def _apply_random_affine(crop: Image, strength: float, generator: np.random.Generator) -> Image:
    """Return a new array with the scale and translation errors of a detector's boxes."""
    height, width = crop.shape[:2]
    zoom = np.exp(generator.normal(np.array([0.15, 0.04]) * strength, np.array([0.15, 0.06]) * strength))
    shift = generator.normal(0, [0.05 * width, 0.025 * height]) + (1 - zoom) * [width / 2, height / 2]
    if generator.random() < TRUNCATION_PROBABILITY * strength:  # the legs are outside the frame
        zoom[1] = generator.uniform(1.15, 1.7)
        shift[1] = -generator.uniform(0, 0.06 * height)
    return cv2.warpAffine(crop, np.c_[np.diag(zoom), shift], (width, height), borderMode=cv2.BORDER_REPLICATE)


def _paste_occluder(crop: Image, distractor: Image, generator: np.random.Generator) -> None:
    """Copy a random rectangle of `distractor` to a random position in `crop`."""
    height, width = crop.shape[:2]
    patch_height, patch_width = (generator.uniform([0.2, 0.2], [0.5, 0.7]) * [height, width]).astype(int)
    tops, lefts = generator.integers(0, [[height - patch_height], [width - patch_width]], (2, 2))
    target_top, source_top = tops
    target_left, source_left = lefts
    patch = distractor[source_top : source_top + patch_height, source_left : source_left + patch_width]
    crop[target_top : target_top + patch_height, target_left : target_left + patch_width] = patch
