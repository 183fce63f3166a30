"""The losses of the anchor-free and anchor-based heads."""

import numpy as np
import torch

from detector.models.heads import BIN_COUNT, STRIDES, decode_anchor_free, decode_anchored
from detector.models.yolov7 import Yolo
from detector.training.losses import AnchorLoss, compute_aligned_loss, pad_boxes
from runtime.common.boxes import compute_iou


def optimize_maps(maps, compute_loss, learning_rate, step_count):
    optimizer = torch.optim.Adam(maps, learning_rate)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


def test_padding_keeps_tallest_boxes_of_each_image():
    targets = np.array([[2, 0, 0, 5, 10], [0, 1, 1, 4, 4], [2, 0, 0, 5, 30], [2, 0, 0, 5, 20]])
    assert pad_boxes(targets, 3, 2)[..., 3].tolist() == [[4, 0], [0, 0], [30, 20]]


def test_aligned_loss_converges_to_targets_and_ignores_padding():
    targets = np.array([[0, 20, 10, 60, 110], [0, 50, 20, 100, 120]])
    boxes = torch.from_numpy(pad_boxes(targets, 2, 4))
    maps = [torch.zeros(2, 4 * BIN_COUNT + 1, 128 // stride, 128 // stride, requires_grad=True) for stride in STRIDES]
    optimize_maps(maps, lambda: compute_aligned_loss(maps, boxes), learning_rate=0.3, step_count=60)
    candidates, background_candidates = decode_anchor_free(maps).detach().numpy()
    ious = compute_iou(candidates[candidates[:, 4] > 0.5], targets[:, 1:])
    assert ious.max(0).min() > 0.9
    assert ious.max(1).min() > 0.8
    assert background_candidates[:, 4].max() < 0.3
    torch.testing.assert_close(compute_aligned_loss(maps, boxes), compute_aligned_loss(maps, boxes[:, :2]))


def test_anchor_loss_converges_to_targets_and_accepts_empty_targets():
    anchors = Yolo("yolov7-tiny", attention=False).anchors
    criterion = AnchorLoss(anchors)
    targets = torch.tensor([[0, 20, 10, 60, 110], [1, 90, 60, 102, 90.0]])
    maps = [torch.zeros(2, 18, 128 // stride, 160 // stride, requires_grad=True) for stride in STRIDES]
    optimize_maps(maps, lambda: criterion(maps, targets), learning_rate=0.05, step_count=120)
    candidates_by_level = [decode_anchored(*level) for level in zip(maps, STRIDES, anchors, strict=True)]
    candidates_by_image = torch.cat(candidates_by_level, 1).detach().numpy()
    for candidates, target in zip(candidates_by_image, targets.numpy(), strict=True):
        assert compute_iou(candidates[candidates[:, 4] > 0.3], target[None, 1:]).min() > 0.8
    assert criterion(maps, targets[:0]).isfinite()
