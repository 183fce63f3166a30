"""A grid of images with the ground truth in green and the detections in red."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from detector.inference import Detector, pad_image
from detector.training.annotations import AnnotatedImage
from runtime.common.images import read_image, resize_to_max_side, write_image
from runtime.common.types import Image

ROW_COUNT = 3
COLUMN_COUNT = 4
TILE_SIDE = 416  # pixels
MIN_SCORE = 0.25
GREEN = (0, 255, 0)
RED = (255, 0, 0)


def draw_samples(detector: Detector, annotated_images: Sequence[AnnotatedImage], output_path: Path) -> None:
    """Write a grid of evenly spaced elements of `annotated_images` to `output_path`."""
    tiles = np.zeros((ROW_COUNT * COLUMN_COUNT, TILE_SIDE, TILE_SIDE, 3), np.uint8)
    stride = max(1, len(annotated_images) // len(tiles))
    for tile, annotated in zip(tiles, annotated_images[::stride], strict=False):
        tile[:] = _draw_tile(detector, annotated)
    rows = [np.hstack(list(row_tiles)) for row_tiles in np.split(tiles, ROW_COUNT)]
    write_image(output_path, np.vstack(rows))


def _draw_tile(detector: Detector, annotated: AnnotatedImage) -> Image:
    image = read_image(annotated.path)
    detections = detector.detect([image], MIN_SCORE)[0]
    thumbnail = resize_to_max_side(image, TILE_SIDE)
    height, width = thumbnail.shape[:2]
    tile = pad_image(thumbnail, np.array([TILE_SIDE, TILE_SIDE]))
    true_boxes = (annotated.boxes * [width, height, width, height]).astype(int)
    for left, top, right, bottom in true_boxes.tolist():
        cv2.rectangle(tile, (left, top), (right, bottom), GREEN)
    detected_boxes = (detections[:, :4] * height / len(image)).astype(int)
    for (left, top, right, bottom), score in zip(detected_boxes.tolist(), detections[:, 4], strict=True):
        cv2.rectangle(tile, (left, top), (right, bottom), RED)
        cv2.putText(tile, f"{score:.2f}", (left + 2, top + 12), cv2.FONT_HERSHEY_SIMPLEX, 0.4, RED)
    return tile
