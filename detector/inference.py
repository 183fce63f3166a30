"""Person detection: resizing, inference at up to two scales, and non-maximum suppression."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from detector.calibration import calibrate_scores, compute_raw_score
from detector.constants import PADDING_COLOR
from detector.spec import DETECTOR_SPEC
from runtime.backends.base import DEFAULT_THREAD_CONFIG, ThreadConfig, run_in_batches, warm_up_backend
from runtime.backends.loader import load_backend
from runtime.common.boxes import compute_iou, get_box_sizes
from runtime.common.errors import UserError
from runtime.common.images import resize_image
from runtime.common.types import FloatArray, Image, IntArray
from runtime.device import DeviceChoice

# All lengths are in pixels.
MAX_INPUT_SIDE = 640  # of the base scale, at which every image is processed
MAX_FINE_INPUT_SIDE = 2560  # of the fine scale, which is for distant people
MIN_FINE_SCALE_RATIO = 1.25  # of the fine scale to the base scale; below this, the fine scale is skipped
MIN_RELIABLE_HEIGHT = 48  # of a person in the network's input
MAX_DISTANT_HEIGHT = 80  # at the base scale; the fine scale detects shorter people better
LARGE_IMAGE_SIDE = 2100  # without min_height, only images with a longer side get a fine scale
LARGE_IMAGE_FINE_SCALE = 0.5
INPUT_SIDE_MULTIPLE = 32
WARM_UP_SIDE = 64
NMS_IOU_THRESHOLD = 0.55
VOTE_IOU_THRESHOLD = 0.7
MAX_BOXES = 300
MIN_BOX_SIDE = 2
MAX_BATCH_PIXELS = 8 * 640 * 640


@dataclass(frozen=True)
class InferenceScale:
    """A resolution at which the network processes an image. Sizes are (width, height) in pixels."""

    scaled_size: IntArray
    padded_size: IntArray
    max_box_side: float = np.inf  # in pixels of the original image; boxes that reach it are discarded

    @property
    def batch_size(self) -> int:
        return max(1, MAX_BATCH_PIXELS // int(self.padded_size.prod()))


class Detector:
    """A person detector on any back end."""

    def __init__(
        self,
        model: str,
        device: DeviceChoice = "auto",
        min_height: float | None = None,
        thread_config: ThreadConfig = DEFAULT_THREAD_CONFIG,
    ) -> None:
        """Load `model`, which is a name or a path.

        `min_height` is the height in pixels of the smallest person to detect. If the base scale shrinks such a person
        below MIN_RELIABLE_HEIGHT, images are also processed at a finer scale.
        """
        self.backend, self.weights = load_backend(DETECTOR_SPEC, model, device, thread_config)
        self._height, self._width = self.backend.input_shape[2:]
        self._min_height = min_height
        self.calibration: list[float] | None = self.weights.card.calibration
        output = warm_up_backend(self.backend, self.weights, self._height or WARM_UP_SIDE, self._width or WARM_UP_SIDE)
        if output.ndim != 3 or output.shape[2] != 5:
            raise UserError(
                f"{model} is no detector: its output has shape {output.shape}, not n x k x (x1, y1, x2, y2, score). "
                "For an ultralytics model, give its .pt file"
            )

    def detect(self, images: Sequence[Image], min_score: float) -> list[FloatArray]:
        """Return for each RGB image an (n, 5) array of x1, y1, x2, y2 in pixels and score, by descending score.

        `min_score` applies to the calibrated score. Images of equal size are batched.
        """
        indices_by_size = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_size[image.shape[:2]].append(index)
        detections_by_index: dict[int, FloatArray] = {}
        for indices in indices_by_size.values():
            candidates_by_image = self._detect_candidates([images[index] for index in indices], min_score)
            for index, candidates in zip(indices, candidates_by_image, strict=True):
                detections = apply_nms(candidates)
                detections[:, 4] = calibrate_scores(detections[:, 4], self.calibration)
                detections_by_index[index] = detections
        return [detections_by_index[index] for index in range(len(images))]

    def select_scales(self, image_size: IntArray) -> list[InferenceScale]:
        """Return the base scale and, if it is needed, the fine scale for an image of (width, height) `image_size`."""
        if self._width and self._height:
            input_size = np.array([self._width, self._height])
            factor = min(1, *input_size / image_size)
            return [InferenceScale(_scale_size(image_size, factor), input_size)]

        longest_side = image_size.max()
        if self._min_height:
            required_factor = MIN_RELIABLE_HEIGHT / self._min_height
        else:
            required_factor = LARGE_IMAGE_FINE_SCALE if longest_side > LARGE_IMAGE_SIDE else 0
        base_factor = min(1, MAX_INPUT_SIDE / longest_side)
        fine_factor = min(required_factor, MAX_FINE_INPUT_SIDE / longest_side)
        scales = [_create_dynamic_scale(image_size, base_factor)]
        if fine_factor >= MIN_FINE_SCALE_RATIO * base_factor:
            # At the fine scale a large person is detected in fragments, so that scale contributes only small boxes.
            scales.append(_create_dynamic_scale(image_size, fine_factor, MAX_DISTANT_HEIGHT / base_factor))
        return scales

    def _detect_candidates(self, images: list[Image], min_score: float) -> list[FloatArray]:
        """Return each image's boxes before NMS, with raw scores. All `images` have the same size."""
        height, width = images[0].shape[:2]
        image_size = np.array([width, height])
        min_raw_score = compute_raw_score(min_score, self.calibration)
        candidates_by_image: list[list[FloatArray]] = [[] for _ in images]
        for scale in self.select_scales(image_size):
            inputs = [pad_image(resize_image(image, *scale.scaled_size), scale.padded_size) for image in images]
            outputs = run_in_batches(self.backend, inputs, scale.batch_size)
            box_scale = np.tile(image_size / scale.scaled_size, 2)
            box_limits = np.tile(image_size, 2)
            for candidates, output in zip(candidates_by_image, outputs, strict=True):
                rows = output[output[:, 4] >= min_raw_score]
                rows[:, :4] = (rows[:, :4] * box_scale).clip(0, box_limits)
                box_sizes = get_box_sizes(rows)
                has_valid_size = (box_sizes.min(1) >= MIN_BOX_SIDE) & (box_sizes.max(1) < scale.max_box_side)
                candidates.append(rows[has_valid_size])
        return [np.concatenate(candidates) for candidates in candidates_by_image]


def pad_image(image: Image, size: IntArray) -> Image:
    """Pad `image` on the right and at the bottom to (width, height) `size`."""
    height, width = image.shape[:2]
    right, bottom = size - (width, height)
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=PADDING_COLOR)


def apply_nms(candidates: FloatArray) -> FloatArray:
    """Apply non-maximum suppression with box voting to (n, 5) `candidates`.

    Each surviving box becomes the mean of the candidates whose IoU with it exceeds VOTE_IOU_THRESHOLD, weighted by
    their squared scores. This reduces jitter between frames.
    """
    rectangles: Any = np.c_[candidates[:, :2], get_box_sizes(candidates)]
    surviving_indices = cv2.dnn.NMSBoxes(rectangles, candidates[:, 4].tolist(), 0, NMS_IOU_THRESHOLD)
    detections = candidates[list(surviving_indices[:MAX_BOXES])]
    votes = (compute_iou(detections, candidates) > VOTE_IOU_THRESHOLD) * candidates[:, 4] ** 2
    detections[:, :4] = votes @ candidates[:, :4] / votes.sum(1, keepdims=True)
    return detections


def _scale_size(image_size: IntArray, factor: float) -> IntArray:
    return (image_size * factor).round().astype(int).clip(1)


def _create_dynamic_scale(image_size: IntArray, factor: float, max_box_side: float = np.inf) -> InferenceScale:
    """Return the scale for a network that accepts any sides that are multiples of INPUT_SIDE_MULTIPLE."""
    scaled_size = _scale_size(image_size, factor)
    padding = -scaled_size % INPUT_SIDE_MULTIPLE
    return InferenceScale(scaled_size, scaled_size + padding, max_box_side)
