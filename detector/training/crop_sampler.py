"""Batches of augmented training crops from annotated images."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Self

import cv2
import numpy as np
from pydantic import Field, model_validator

from detector.constants import PADDING_COLOR
from detector.training.annotations import DetectionDatasetConfig, load_annotated_images
from detector.training.augmentation import occlude_person, rotate_image, simulate_low_light
from runtime.common.boxes import get_box_centers, get_box_sizes
from runtime.common.errors import UserError
from runtime.common.images import read_image, resize_image, resize_to_max_side
from runtime.common.types import FloatArray, Image, IntArray
from runtime.training.augmentation import apply_color_jitter, apply_jpeg_compression, degrade_resolution
from runtime.training.config import RecipeSection

MAX_SOURCE_SIDE = 800  # pixels
IMAGE_CACHE_SIZE = 40_000
MIN_VISIBLE_FRACTION = 0.2
MIN_VISIBLE_SIZE = (3, 8)  # width and height in pixels
MAX_ZOOM = 2.5
MAX_SAMPLING_ATTEMPTS = 4
MOSAIC_PROBABILITY = 0.5
RANDOM_VIEW_PROBABILITY = 0.08
DEGRADATION_PROBABILITY = 0.2
COMPRESSION_PROBABILITY = 0.15
COLOR_JITTER_STRENGTH = 1.2


class CropConfig(RecipeSection):
    """A batch of square crops of `side` pixels, each around a person who is scaled into the given range of heights."""

    sampling_weight: Annotated[float, Field(alias="odds")]
    batch_size: Annotated[int, Field(alias="count")]
    side: int
    min_person_height: Annotated[int, Field(alias="shortest")]  # pixels
    max_person_height: Annotated[int, Field(alias="tallest")]

    @model_validator(mode="after")
    def check_crop_geometry(self) -> Self:
        self.require_positive("sampling_weight", "batch_size", "min_person_height", "max_person_height")
        if self.side < 64 or self.side % 32:
            raise UserError(f"a crop's side must be a multiple of 32 and at least 64, got {self.side}")
        return self

    @property
    def batch_shape(self) -> tuple[int, int, int, int]:
        return self.batch_size, self.side, self.side, 3


DEFAULT_CROP_CONFIGS = (
    CropConfig(sampling_weight=0.5, batch_size=24, side=224, min_person_height=20, max_person_height=240),
    CropConfig(sampling_weight=0.3, batch_size=10, side=384, min_person_height=100, max_person_height=480),
    CropConfig(sampling_weight=0.2, batch_size=4, side=640, min_person_height=340, max_person_height=720),
)


def sample_crop_config(crop_configs: Sequence[CropConfig], generator: np.random.Generator) -> CropConfig:
    """Return an element of `crop_configs`, with a probability proportional to its sampling weight."""
    weights = np.array([config.sampling_weight for config in crop_configs])
    return crop_configs[generator.choice(len(weights), p=weights / weights.sum())]


@dataclass(frozen=True)
class _SourceImage:
    image: Image
    boxes: FloatArray  # (n, 4) in pixels
    horizontal_stretch: float

    @property
    def size(self) -> IntArray:
        """The width and height in pixels."""
        height, width = self.image.shape[:2]
        return np.array([width, height])


class DetectionBatchSampler:
    """Samples batches of crops. The most recently used source images stay decoded in memory."""

    def __init__(
        self,
        datasets: list[DetectionDatasetConfig],
        occlusion_probability: float = 0,
        rotation_probability: float = 0,
        low_light_probability: float = 0,
    ) -> None:
        """Each probability applies to each crop independently."""
        self._occlusion_probability = occlusion_probability
        self._rotation_probability = rotation_probability
        self._low_light_probability = low_light_probability
        self.samples = [(annotated, dataset) for dataset in datasets for annotated in load_annotated_images(dataset)]
        if not any(len(annotated.boxes) for annotated, _ in self.samples):
            raise UserError("the labels of the training sets contain no people; check `labels` and `person`")
        self._cumulative_weights = np.cumsum([dataset.sampling_weight for _, dataset in self.samples])
        self._load_image = lru_cache(IMAGE_CACHE_SIZE)(_load_source_image)

    def preload_images(self) -> None:
        """Decode the images now, so that processes forked later share a single copy."""
        paths = [annotated.path for annotated, _ in self.samples[:IMAGE_CACHE_SIZE]]
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._load_image, paths))

    def sample_batch(
        self, config: CropConfig, generator: np.random.Generator, output: Image | None = None
    ) -> tuple[Image, FloatArray]:
        """Return uint8 images of `config.batch_shape`, and (n, 5) targets of image index, x1, y1, x2, y2 in pixels.

        If `output` is given, the images are written into it.
        """
        images = np.empty(config.batch_shape, np.uint8) if output is None else output
        targets = []
        for image_index, canvas in enumerate(images):
            split_column = int(config.side * generator.uniform(0.35, 0.65))
            is_mosaic = generator.random() < MOSAIC_PROBABILITY
            column_ranges = [(0, split_column), (split_column, config.side)] if is_mosaic else [(0, config.side)]
            for left, right in column_ranges:
                crop, boxes = self._sample_crop(right - left, config, generator)
                crop, boxes = self._augment_crop(crop, boxes, generator)
                canvas[:, left:right] = crop
                canvas_boxes = boxes + np.array([left, 0, left, 0])
                targets.append(np.c_[np.full(len(boxes), image_index), canvas_boxes])
        return images, np.concatenate(targets)

    def _sample_source(self, generator: np.random.Generator) -> _SourceImage:
        index = np.searchsorted(self._cumulative_weights, generator.uniform(0, self._cumulative_weights[-1]))
        annotated, dataset = self.samples[index]
        image = self._load_image(annotated.path)
        height, width = image.shape[:2]
        boxes = annotated.boxes.clip(0, 1) * [width, height, width, height]
        return _SourceImage(image, boxes[get_box_sizes(boxes).min(1) > 1], dataset.horizontal_stretch)

    def _sample_view(
        self, config: CropConfig, generator: np.random.Generator
    ) -> tuple[_SourceImage, float, FloatArray]:
        """Return a source image, a zoom factor, and a point (x, y) for the crop to contain, usually on a person."""
        source = self._sample_source(generator)
        if not len(source.boxes) or generator.random() < RANDOM_VIEW_PROBABILITY:
            zoom = np.exp(generator.uniform(-0.7, 0.4))
            return source, zoom, generator.uniform(0, source.size)
        target_height = np.exp(generator.uniform(np.log(config.min_person_height), np.log(config.max_person_height)))
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            # Rejection sampling: strong upscaling gives a blurred crop, and strong downscaling mostly padding.
            zooms = target_height / get_box_sizes(source.boxes)[:, 1]
            sharpness = 1.3 / zooms
            coverage = zooms * len(source.image) / config.side
            box_weights = np.minimum(1, np.minimum(sharpness, coverage)) ** 3
            if generator.random() < box_weights.max():
                break
            next_source = self._sample_source(generator)
            if len(next_source.boxes):
                source = next_source
        else:
            box_weights = get_box_sizes(source.boxes)[:, 1]
        box = source.boxes[generator.choice(len(source.boxes), p=box_weights / box_weights.sum())]
        zoom = min(target_height / get_box_sizes(box)[1], MAX_ZOOM)
        return source, zoom, get_box_centers(box)

    def _sample_crop(self, width: int, config: CropConfig, generator: np.random.Generator) -> tuple[Image, FloatArray]:
        """Return a crop of `width` x `config.side` pixels, and the boxes that are sufficiently visible in it."""
        source, zoom, focus_point = self._sample_view(config, generator)
        source_size = source.size
        crop_size = np.array([width, config.side])
        aspect_jitter = np.exp(generator.normal(0, 0.12))
        scale = zoom * np.array([source.horizontal_stretch * aspect_jitter, 1])

        # The window is in source pixels. It extends beyond the image only along an axis on which it is larger.
        window_size = crop_size / scale
        window_origin = focus_point - window_size * generator.uniform(0.08, 0.92, 2)
        slack = source_size - window_size
        window_origin = window_origin.clip(np.minimum(0, slack), np.maximum(0, slack))
        start = window_origin.clip(0).astype(int)
        end = np.ceil(np.minimum(window_origin + window_size, source_size)).astype(int)

        content_size = np.clip(((end - start) * scale).round().astype(int), 1, crop_size)
        offset = np.minimum((-window_origin * scale).clip(0).astype(int), crop_size - content_size)
        content = resize_image(source.image[start[1] : end[1], start[0] : end[0]], *content_size)
        left, top = offset
        right, bottom = crop_size - content_size - offset
        crop = cv2.copyMakeBorder(content, top, bottom, left, right, cv2.BORDER_CONSTANT, value=PADDING_COLOR)

        full_boxes = (source.boxes - np.tile(start, 2)) * np.tile(content_size / (end - start), 2)
        clipped_boxes = full_boxes.clip(0, np.tile(content_size, 2))
        clipped_sizes = get_box_sizes(clipped_boxes)
        has_visible_area = clipped_sizes.prod(1) > MIN_VISIBLE_FRACTION * get_box_sizes(full_boxes).prod(1)
        has_min_size = (clipped_sizes > MIN_VISIBLE_SIZE).all(1)
        return crop, clipped_boxes[has_visible_area & has_min_size] + np.tile(offset, 2)

    def _augment_crop(self, crop: Image, boxes: FloatArray, generator: np.random.Generator) -> tuple[Image, FloatArray]:
        if generator.random() < 0.5:
            crop = cv2.flip(crop, 1)
            boxes[:, [0, 2]] = crop.shape[1] - boxes[:, [2, 0]]
        if self._rotation_probability and generator.random() < self._rotation_probability:
            crop, boxes = rotate_image(crop, boxes, generator)
        if len(boxes) and generator.random() < self._occlusion_probability:
            boxes = occlude_person(crop, boxes, generator)
        if generator.random() < DEGRADATION_PROBABILITY:
            crop = degrade_resolution(crop, generator.uniform(0.5, 0.9))
        crop = apply_color_jitter(crop, generator, COLOR_JITTER_STRENGTH)
        if self._low_light_probability and generator.random() < self._low_light_probability:
            crop = simulate_low_light(crop, generator)
        if generator.random() < COMPRESSION_PROBABILITY:
            crop = apply_jpeg_compression(crop, int(generator.integers(20, 70)))
        return crop, boxes


def _load_source_image(path: Path) -> Image:
    return resize_to_max_side(read_image(path), MAX_SOURCE_SIDE)
