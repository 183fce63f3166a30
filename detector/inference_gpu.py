"""Resizing and NMS for images that are on the detector's device. Only the final boxes are copied to the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms, box_iou

from detector.calibration import calibrate_scores, compute_raw_score
from detector.constants import PADDING_COLOR
from detector.inference import (
    MAX_BOXES,
    MIN_BOX_SIDE,
    NMS_IOU_THRESHOLD,
    VOTE_IOU_THRESHOLD,
    Detector,
    InferenceScale,
)
from runtime.common.types import FloatArray, IntArray

DEVICE_BATCH_FACTOR = 8  # the batch size on the device, relative to InferenceScale.batch_size


def resize_images(images: Tensor, width: int, height: int) -> Tensor:
    """Resize NCHW `images` by the algorithm of runtime.common.images.resize_image."""
    while images.shape[3] >= 2 * width and images.shape[2] >= 2 * height:
        row_count = round(images.shape[2] / 2)
        column_count = round(images.shape[3] / 2)
        images = functional.avg_pool2d(images, 2, ceil_mode=True)[..., :row_count, :column_count]
    return functional.interpolate(images, (height, width), mode="bilinear")


def detect_on_device(
    detector: Detector, network: Callable[[Tensor], Tensor], images: Tensor, min_score: float
) -> list[FloatArray]:
    """Return the result of `Detector.detect` for NCHW `images` with RGB levels from 0 to 255."""
    image_size = np.array([images.shape[3], images.shape[2]])
    candidates_by_scale = [
        _detect_candidates(detector, network, images, image_size, scale) for scale in detector.select_scales(image_size)
    ]
    candidates = torch.cat(candidates_by_scale, 1)
    min_raw_score = compute_raw_score(min_score, detector.calibration)
    image_indices, cell_indices = (candidates[..., 4] >= min_raw_score).nonzero().T
    boxes = candidates[image_indices, cell_indices, :4]
    scores = candidates[image_indices, cell_indices, 4]

    surviving_indices = batched_nms(boxes, scores, image_indices, NMS_IOU_THRESHOLD)
    is_overlapping = box_iou(boxes[surviving_indices], boxes) > VOTE_IOU_THRESHOLD
    is_same_image = image_indices[surviving_indices, None] == image_indices
    votes = (is_overlapping & is_same_image) * scores**2
    voted_boxes = votes @ boxes / votes.sum(1, keepdim=True)

    # The image index is a sixth column, so that a single transfer returns all results.
    rows = torch.column_stack([voted_boxes, scores[surviving_indices], image_indices[surviving_indices]]).cpu().numpy()
    rows[:, 4] = calibrate_scores(rows[:, 4], detector.calibration)
    return [rows[rows[:, 5] == image_index, :5][:MAX_BOXES] for image_index in range(len(images))]


def _detect_candidates(
    detector: Detector, network: Callable[[Tensor], Tensor], images: Tensor, image_size: IntArray, scale: InferenceScale
) -> Tensor:
    """Return (images, cells, 5) boxes in pixels of `images`. A box of invalid size gets the score -1."""
    right, bottom = (scale.padded_size - scale.scaled_size).tolist()
    resized = resize_images(images, *scale.scaled_size.tolist())
    inputs = functional.pad(resized, (0, right, 0, bottom), value=PADDING_COLOR[0])
    batch_size = detector.backend.input_shape[0] or DEVICE_BATCH_FACTOR * scale.batch_size
    rows = torch.cat([network(batch) for batch in inputs.split(batch_size)])
    box_scale, box_limits = rows.new_tensor(np.tile([image_size / scale.scaled_size, image_size], 2))
    boxes = (rows[..., :4] * box_scale).clamp(min=0).minimum(box_limits)
    box_sizes = boxes[..., 2:] - boxes[..., :2]
    has_valid_size = (box_sizes.amin(2) >= MIN_BOX_SIDE) & (box_sizes.amax(2) < scale.max_box_side)
    scores = torch.where(has_valid_size, rows[..., 4], -1)
    return torch.cat([boxes, scores[..., None]], 2)
