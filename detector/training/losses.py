"""The losses of the anchor-free and anchor-based heads.

Both take the head's NCHW logits for each stride, and (n, 5) targets of image index, x1, y1, x2, y2 in pixels.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import complete_box_iou_loss

from detector.models.heads import (
    ANCHORS_PER_CELL,
    BIN_COUNT,
    STRIDES,
    VALUES_PER_ANCHOR,
    compute_anchored_corners,
    compute_expected_distances,
    locate_cells,
)
from runtime.common.types import FloatArray

MAX_ANCHOR_RATIO = 4
OBJECT_GAINS = (2.8, 0.7, 0.28)  # for each stride
BOX_GAIN = 0.05
PERSON_GAIN = 0.01
IOU_GAIN = 7.5
DISTRIBUTION_GAIN = 1.5
CELLS_PER_BOX = 10
EPSILON = 1e-9


def pad_boxes(targets: FloatArray, image_count: int, box_count: int) -> FloatArray:
    """Convert (n, 5) `targets` to boxes of shape (image_count, box_count, 4), padded with zeros.

    An image with more than `box_count` boxes keeps the tallest.
    """
    padded = np.zeros((image_count, box_count, 4), np.float32)
    heights = targets[:, 4] - targets[:, 2]
    targets = targets[np.lexsort((-heights, targets[:, 0]))]
    image_indices = targets[:, 0].astype(int)
    ranks = np.arange(len(targets)) - np.searchsorted(image_indices, image_indices)
    is_within_limit = ranks < box_count
    padded[image_indices[is_within_limit], ranks[is_within_limit]] = targets[is_within_limit, 1:]
    return padded


class AnchorFreeLoss:
    """The task-aligned loss of TOOD (Feng et al., 2021) with complete IoU and distribution focal loss, as in YOLOv8."""

    def __call__(self, maps: list[Tensor], targets: Tensor) -> Tensor:
        box_count = int(targets[:, 0].long().bincount(minlength=1).max().clamp(1))
        boxes = pad_boxes(targets.cpu().numpy(), len(maps[0]), box_count)
        return compute_aligned_loss(maps, torch.from_numpy(boxes).to(targets.device))


def compute_aligned_loss(maps: list[Tensor], boxes: Tensor) -> Tensor:
    """Return the loss for `boxes` from pad_boxes. No shape depends on values, so a CUDA graph can capture it."""
    logits = torch.cat([level_logits.flatten(2) for level_logits in maps], 2).float()
    bin_logits = logits[:, :-1]
    score_logits = logits[:, -1]
    centers, strides = locate_cells(maps)
    left_top, right_bottom = (compute_expected_distances(bin_logits) * strides).chunk(2, 1)
    predicted = torch.cat([centers - left_top, centers + right_bottom], 1)
    with torch.no_grad():
        target_boxes, target_scores = _assign_cells(predicted, score_logits.sigmoid(), centers, boxes)
        distances = torch.cat([centers - target_boxes[:, :2], target_boxes[:, 2:] - centers], 1) / strides
        bins = torch.arange(BIN_COUNT, device=logits.device)[:, None]
        target_bins = (1 - (distances.clamp(0, BIN_COUNT - 1.01)[:, :, None] - bins).abs()).clamp(0)

    score_loss = functional.binary_cross_entropy_with_logits(score_logits, target_scores, reduction="sum")
    box_losses = 1 - _compute_complete_iou(predicted, target_boxes)
    bin_losses = -(bin_logits.unflatten(1, (4, BIN_COUNT)).log_softmax(2) * target_bins).sum(2).mean(1)
    regression_loss = ((IOU_GAIN * box_losses + DISTRIBUTION_GAIN * bin_losses) * target_scores).sum()
    return (score_loss + regression_loss) / target_scores.sum().clamp(1)


def _assign_cells(predicted: Tensor, scores: Tensor, centers: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cell's target box (images x 4 x cells) and target score (images x cells; 0 for background).

    `predicted` is images x 4 x cells, `scores` images x cells, `centers` 2 x cells and `boxes` images x boxes x 4.
    """
    boxes = boxes.transpose(1, 2)
    starts, ends = boxes[..., None].chunk(2, 1)
    # A box narrower than a cell might contain no cell center, so the candidate region has a minimum size.
    half_sides = (ends - starts).clamp(STRIDES[1]) / 2
    is_candidate = ((centers[:, None] - (starts + ends) / 2).abs() < half_sides).all(1)
    ious = _compute_iou(predicted[:, :, None], boxes[..., None]) * is_candidate
    alignments = scores[:, None].sqrt() * ious**6
    cutoffs = alignments.topk(CELLS_PER_BOX, 2).values[..., -1:]
    is_selected = (alignments >= cutoffs) & (alignments > 0)

    # A cell that several boxes select is assigned to the box with the highest IoU.
    box_indices = (ious * is_selected).argmax(1, keepdim=True)
    is_selected &= box_indices == torch.arange(boxes.shape[2], device=boxes.device)[:, None]
    alignments = alignments * is_selected
    best_ious = (ious * is_selected).amax(2, keepdim=True)
    target_scores = (alignments * (best_ious / (alignments.amax(2, keepdim=True) + EPSILON))).amax(1)
    return boxes.gather(2, box_indices.expand(-1, 4, -1)), target_scores


def _compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Axis 1 of both tensors has x1, y1, x2, y2; the other axes broadcast."""
    sides = (torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])).clamp(0)
    intersections = sides[:, 0] * sides[:, 1]
    first_areas, second_areas = ((box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1]) for box in (first, second))
    return intersections / (first_areas + second_areas - intersections + EPSILON)


def _compute_complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """Axes as in _compute_iou. torchvision's version indexes with a mask, which synchronizes the host with the GPU."""
    ious = _compute_iou(first, second)
    hull_sides = torch.maximum(first[:, 2:], second[:, 2:]) - torch.minimum(first[:, :2], second[:, :2])
    center_offsets = (first[:, :2] + first[:, 2:] - second[:, :2] - second[:, 2:]) / 2
    distance_penalty = center_offsets.square().sum(1) / (hull_sides.square().sum(1) + EPSILON)
    first_angles, second_angles = (
        torch.atan((box[:, 2] - box[:, 0]) / (box[:, 3] - box[:, 1]).clamp(1e-3)) for box in (first, second)
    )
    aspect_penalty = (2 / math.pi * (first_angles - second_angles)).square()
    aspect_weight = (aspect_penalty / (1 - ious + aspect_penalty).clamp(1e-6)).detach()
    return ious - distance_penalty - aspect_weight * aspect_penalty


class AnchorLoss:
    """The loss of YOLOv7 without OTA.

    A target is assigned to each anchor of similar size, in the cell of its center and the two nearest adjacent cells.
    Those positives regress the box by complete IoU, which is also the target of their objectness.
    """

    def __init__(self, anchors: Tensor) -> None:
        """`anchors` is (strides, ANCHORS_PER_CELL, 2) of width and height in pixels."""
        self._anchors = anchors

    def __call__(self, maps: list[Tensor], targets: Tensor) -> Tensor:
        levels = zip(maps, STRIDES, self._anchors, OBJECT_GAINS, strict=True)
        level_losses = [_compute_level_loss(targets, *level) for level in levels]
        batch_size = len(maps[0])
        return torch.stack(level_losses).sum() * batch_size


def _compute_level_loss(targets: Tensor, logits: Tensor, stride: int, anchors: Tensor, object_gain: float) -> Tensor:
    """Return the anchor-based loss of the NCHW `logits` of a single stride."""
    row_count, column_count = logits.shape[2:]
    logits = logits.float().unflatten(1, (ANCHORS_PER_CELL, VALUES_PER_ANCHOR)).movedim(2, -1)
    size_ratios = (targets[:, 3:] - targets[:, 1:3])[:, None] / anchors
    has_similar_size = torch.maximum(size_ratios, 1 / size_ratios).amax(2) < MAX_ANCHOR_RATIO
    target_indices, anchor_indices = has_similar_size.nonzero().T

    centers = (targets[target_indices, 1:3] + targets[target_indices, 3:]) / 2 / stride
    neighbor_directions = torch.where(centers % 1 < 0.5, -1, 1)
    neighbor_axes = targets.new_tensor([[[0, 0]], [[1, 0]], [[0, 1]]]).long()  # the cell itself, along x, along y
    cells = centers.long() + neighbor_directions * neighbor_axes
    is_in_bounds = ((cells >= 0) & (cells < cells.new_tensor([column_count, row_count]))).all(2)
    target_indices = target_indices.expand(3, -1)[is_in_bounds]
    anchor_indices = anchor_indices.expand(3, -1)[is_in_bounds]
    cells = cells[is_in_bounds]

    image_indices = targets[target_indices, 0].long()
    positive_indices = (image_indices, anchor_indices, cells[:, 1], cells[:, 0])
    positive_logits = logits[positive_indices]
    corners = compute_anchored_corners(positive_logits.sigmoid(), cells, anchors[anchor_indices], stride)
    box_losses = complete_box_iou_loss(corners, targets[target_indices, 1:])
    ious = (1 - box_losses.detach()).clamp(0)
    target_objectness = torch.zeros_like(logits[..., 4]).index_put(positive_indices, ious)
    # Published weights also output a class score, which must stay high for people.
    positive_losses = BOX_GAIN * box_losses - PERSON_GAIN * functional.logsigmoid(positive_logits[:, 5])
    objectness_loss = functional.binary_cross_entropy_with_logits(logits[..., 4], target_objectness)
    return positive_losses.sum() / max(1, len(positive_losses)) + object_gain * objectness_loss
