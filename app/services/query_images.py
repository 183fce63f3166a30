"""Locates and embeds the people in an uploaded image, which may be a whole scene or a crop of a person."""

from typing import Literal

import numpy as np

from detector.inference import Detector
from runtime.common.boxes import get_box_sizes
from runtime.common.errors import UserError
from runtime.common.images import crop_image, resize_image
from runtime.common.types import FloatArray, Image
from tracking.pipeline.model_bundle import ModelBundle

QueryMode = Literal["auto", "scene", "crop"]

MIN_SIDE = 8
MIN_DETECTOR_SIDE = 256  # a smaller image is enlarged to this longer side for the detector
STANDING_ASPECT_RATIO = 1.8  # height over width; just above that of a phone's portrait format

# Fractions of the image's sides, by which the mode "auto" recognizes a crop.
TALL_BOX_HEIGHT_FRACTION = 0.75
FULL_BOX_WIDTH_FRACTION = 0.6
BACKGROUND_BOX_HEIGHT_FRACTION = 0.7  # a shorter box indicates a scene


def detect_and_embed(
    image: Image, models: ModelBundle, mode: QueryMode, box: FloatArray | None
) -> tuple[FloatArray, FloatArray]:
    """Return the boxes of `locate_people`, and their embeddings with shape (people, dimensions)."""
    boxes = locate_people(image, models.detector, models.min_score, mode, box)
    return boxes, models.embedder.embed([crop_image(image, person_box) for person_box in boxes])


def locate_people(
    image: Image, detector: Detector, min_score: float, mode: QueryMode, box: FloatArray | None
) -> FloatArray:
    """Return rows of x1, y1, x2, y2 in pixels, from left to right. A given `box` is only clipped to the image."""
    height, width = image.shape[:2]
    full_image_boxes = np.array([[0.0, 0.0, width, height]])
    if min(width, height) < MIN_SIDE:
        raise UserError(f"an image of {width}x{height} pixels is too small to show a person")
    if box is not None:
        clipped_boxes = box.clip(0, [width, height, width, height])[None]
        if get_box_sizes(clipped_boxes).min() < MIN_SIDE:
            raise UserError(f"the box must cover at least {MIN_SIDE} pixels each way of the {width}x{height} image")
        return clipped_boxes
    if mode == "crop":
        return full_image_boxes

    scale = max(1, MIN_DETECTOR_SIDE / max(width, height))
    detector_input = resize_image(image, round(width * scale), round(height * scale)) if scale > 1 else image
    (detections,) = detector.detect([detector_input], min_score)
    boxes = detections[:, :4] / scale
    if mode == "auto" and _is_person_crop(get_box_sizes(boxes) / [width, height], height / width):
        return full_image_boxes
    return np.asarray(boxes[boxes[:, 0].argsort()])


def _is_person_crop(size_fractions: FloatArray, aspect_ratio: float) -> bool:
    """`size_fractions`, of shape (people, 2), are the widths and heights of the boxes over those of the image."""
    width_fractions, height_fractions = size_fractions.T
    is_tall = height_fractions >= TALL_BOX_HEIGHT_FRACTION
    fills_image = is_tall & (width_fractions >= FULL_BOX_WIDTH_FRACTION)
    if aspect_ratio >= STANDING_ASPECT_RATIO:
        return bool(fills_image.any() or (height_fractions >= BACKGROUND_BOX_HEIGHT_FRACTION).all())
    return bool(fills_image.any() and is_tall.sum() == 1)
