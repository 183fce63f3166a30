"""The built-in sample on which GPU stages are compared with the CPU at startup."""

import cv2
import numpy as np

from runtime.backends.acceleration import SelfTestError
from runtime.common.types import FloatArray, Image

MAX_RELATIVE_ERROR = 0.05  # between embeddings, this is a cosine similarity of 0.999
MAX_ABSOLUTE_ERROR = 1e-3  # for detection scores near 0, which float16 rounds coarsely


def draw_sample_image(width: int, height: int, seed: int = 0) -> Image:
    """Return an RGB image of a standing figure on a smooth background. `seed` selects the colors."""
    generator = np.random.default_rng(seed)
    background = generator.integers(70, 200, (6, 8, 3), np.uint8)
    image = cv2.resize(background, (width, height), interpolation=cv2.INTER_CUBIC)
    shirt_color, trouser_color = generator.integers(20, 160, (2, 3)).tolist()
    unit_length = height / 20

    def draw_limb(start: tuple[float, float], end: tuple[float, float], thickness: float, color: list[int]) -> None:
        points = [(round(width / 2 + x * unit_length), round(y * unit_length)) for x, y in (start, end)]
        cv2.line(image, points[0], points[1], color, max(1, round(thickness * unit_length)), cv2.LINE_AA)

    for side in (-1, 1):
        draw_limb((0.7 * side, 10.5), (1.4 * side, 18), 1.5, trouser_color)
        draw_limb((1.6 * side, 5.3), (2.4 * side, 10.5), 1, shirt_color)
    draw_limb((0, 6), (0, 9.5), 3.2, shirt_color)
    draw_limb((0, 2.6), (0, 3.2), 1.9, [200, 160, 135])
    return image


def check_outputs_match(actual: FloatArray, expected: FloatArray) -> None:
    """Raise SelfTestError unless two outputs of a network agree within rounding error.

    Norms are taken along axis 1. This compares each embedding of an (n, dimensions) output, and each column of an
    (n, boxes, 5) output, so that large coordinates cannot hide wrong scores.
    """
    if actual.shape != expected.shape:
        raise SelfTestError(f"the output has shape {actual.shape}, expected {expected.shape}")
    if not np.isfinite(actual).all():
        raise SelfTestError("the output contains NaN or infinity")
    errors = np.linalg.norm(actual - expected, axis=1)
    norms = np.linalg.norm(expected, axis=1)
    absolute_tolerance = MAX_ABSOLUTE_ERROR * np.sqrt(expected.shape[1]) if expected.ndim == 3 else 0
    if (errors > MAX_RELATIVE_ERROR * norms + absolute_tolerance).any():
        relative_error = (errors / np.maximum(norms, 1e-12)).max()
        raise SelfTestError(f"the output has a relative error of {relative_error:.2f}, above {MAX_RELATIVE_ERROR}")
