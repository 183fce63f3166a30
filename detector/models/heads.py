"""The anchor-based and anchor-free heads: their output layers, and the decoding of their logits into boxes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from runtime.training.layers import Fusable

STRIDES = (8, 16, 32)
BIN_COUNT = 12  # of the distribution over each distance that the anchor-free head predicts
ANCHORS_PER_CELL = 3
VALUES_PER_ANCHOR = 6  # x, y, width, height, objectness, person
BACKGROUND_LOGIT = -5.0  # the initial bias of a score, since nearly every cell is background


def create_anchor_free_layer(in_channels: int) -> nn.Conv2d:
    """Return a layer that outputs BIN_COUNT logits for each distance (left, top, right, bottom), then a score logit."""
    layer = nn.Conv2d(in_channels, 4 * BIN_COUNT + 1, 1)
    nn.init.constant_(layer.get_parameter("bias")[-1:], BACKGROUND_LOGIT)
    return layer


class IDetect(Fusable):
    """The output layer of YOLOv7: a 1x1 convolution between a learned shift and a learned scale."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, ANCHORS_PER_CELL * VALUES_PER_ANCHOR, 1)
        self.shift = nn.Parameter(torch.zeros(in_channels))
        self.scale = nn.Parameter(torch.ones(ANCHORS_PER_CELL * VALUES_PER_ANCHOR))
        bias = self.conv.get_parameter("bias").data.view(ANCHORS_PER_CELL, VALUES_PER_ANCHOR)
        bias[:, 4] = BACKGROUND_LOGIT
        bias[:, 5] = -BACKGROUND_LOGIT

    def forward(self, features: Tensor) -> Tensor:
        shifted = features + self.shift[:, None, None].to(features.dtype)
        return self.conv(shifted) * self.scale[:, None, None]

    @torch.no_grad()
    def create_fused_layer(self) -> nn.Module:
        weight = self.conv.weight
        bias = self.conv.get_parameter("bias")
        bias.add_(weight.flatten(1) @ self.shift).mul_(self.scale)
        weight.mul_(self.scale[:, None, None, None])
        return self.conv


def _create_cell_grid(logits: Tensor) -> Tensor:
    """Return the column and row of each cell of NCHW `logits`, with shape (2, cells)."""
    rows, columns = (torch.arange(size, device=logits.device, dtype=torch.float32) for size in logits.shape[2:])
    row_grid, column_grid = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([column_grid, row_grid]).reshape(2, -1)


def compute_expected_distances(bin_logits: Tensor) -> Tensor:
    """(n, 4 * BIN_COUNT, cells) -> (n, 4, cells), in strides.

    The bins are not the last axis, because a softmax along a short last axis is several times slower.
    """
    probabilities = bin_logits.reshape(bin_logits.shape[0], 4, BIN_COUNT, -1).softmax(2)
    bin_values = torch.arange(BIN_COUNT, device=bin_logits.device, dtype=torch.float32)[:, None]
    return (probabilities * bin_values).sum(2)


def locate_cells(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the centers (2, cells) and strides (1, cells) of the cells of all `maps`, in pixels."""
    # A third row of ones becomes the row of strides in the multiplication.
    geometry_by_level = [
        functional.pad(_create_cell_grid(logits) + 0.5, (0, 0, 0, 1), value=1) * stride
        for logits, stride in zip(maps, STRIDES, strict=True)
    ]
    centers, strides = torch.cat(geometry_by_level, 1).split([2, 1])
    return centers, strides


def decode_anchor_free(maps: list[Tensor]) -> Tensor:
    """Convert the NCHW logits of each stride to (n, cells, 5) of x1, y1, x2, y2 in pixels and score."""
    logits = torch.cat([level_logits.flatten(2) for level_logits in maps], 2).float()
    centers, strides = locate_cells(maps)
    bin_logits, score_logits = logits.split([4 * BIN_COUNT, 1], 1)
    left_top, right_bottom = (compute_expected_distances(bin_logits) * strides).split([2, 2], 1)
    # The head predicts IoU, which is lower than a YOLO confidence; its square root is on the same scale.
    return torch.cat([centers - left_top, centers + right_bottom, score_logits.sigmoid().sqrt()], 1).transpose(1, 2)


def compute_anchored_corners(activations: Tensor, cells: Tensor, anchors: Tensor, stride: int) -> Tensor:
    """Return x1, y1, x2, y2 in pixels, on the last axis.

    On their last axes, `activations` starts with the sigmoids of x, y, width and height, `cells` has the column and
    row, and `anchors` has the width and height in pixels.
    """
    centers = (activations[..., :2] * 2 - 0.5 + cells) * stride
    half_sizes = activations[..., 2:4].square() * 2 * anchors
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def decode_anchored(logits: Tensor, stride: int, anchors: Tensor) -> Tensor:
    """Convert the NCHW `logits` of a stride to (n, anchors * cells, 5) of x1, y1, x2, y2 in pixels and score."""
    logits_by_anchor = logits.reshape(logits.shape[0], ANCHORS_PER_CELL, VALUES_PER_ANCHOR, -1).transpose(2, 3)
    activations = logits_by_anchor.float().sigmoid()
    corners = compute_anchored_corners(activations, _create_cell_grid(logits).T, anchors[:, None], stride)
    scores = activations[..., 4:5] * activations[..., 5:]
    return torch.cat([corners, scores], 3).flatten(1, 2)
