"""Augmentations that simulate differences between cameras."""

import cv2
import numpy as np

from runtime.common.images import encode_jpeg
from runtime.common.types import Image

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def apply_color_jitter(image: Image, generator: np.random.Generator, strength: float) -> Image:
    """Randomize saturation, exposure, color cast, gamma and contrast. `strength` 1 is typical between cameras."""
    saturation = np.exp(generator.normal(0, 0.2 * strength))
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS
    log_exposure = generator.normal(0, 0.12 * strength)
    log_color_cast = generator.normal(0, 0.035 * strength, 3)
    gain = np.exp(log_exposure + log_color_cast)
    gamma = np.exp(generator.normal(0, 0.15 * strength))
    black_level = generator.normal(0, 0.04 * strength)
    tone_curves = np.linspace(0, 1, 256)[:, None] ** gamma * gain * (1 - black_level) + black_level
    lookup_table = (tone_curves * 255).clip(0, 255).astype(np.uint8)[:, None]
    return cv2.LUT(cv2.transform(image, saturation_matrix), lookup_table)


def degrade_resolution(image: Image, scale: float) -> Image:
    """Downsample `image` by the factor `scale`, between 0 and 1, and upsample it to its original size."""
    height, width = image.shape[:2]
    downsampled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.resize(downsampled, (width, height))


def apply_jpeg_compression(image: Image, quality: int) -> Image:
    """Add the blocking and ringing artifacts of JPEG at `quality`, from 0 to 100."""
    encoded = np.frombuffer(encode_jpeg(image, quality), np.uint8)
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
