"""The YOLOv7 family for a single class, with multiscale attention after each backbone stage that feeds the neck."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.models.blocks import ConvFactory, Elan, MpConv, RepConv, SppCsp, SppCspc
from detector.models.heads import (
    ANCHORS_PER_CELL,
    STRIDES,
    IDetect,
    create_anchor_free_layer,
    decode_anchor_free,
    decode_anchored,
)
from runtime.training.layers import Conv, MultiscaleAttention


@dataclass(frozen=True)
class YoloVariant:
    base_channels: int  # of the neck's finest output; all other channel counts derive from it
    activation: str
    is_deep: bool = False  # selects the blocks of the full model instead of those of the tiny model
    anchors: tuple[int, ...] = ()  # widths and heights in pixels, finest stride first; empty for an anchor-free head


VARIANTS = {
    "yolov7": YoloVariant(
        base_channels=128,
        activation="SiLU",
        is_deep=True,
        anchors=(12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401),
    ),
    "yolov7-tiny": YoloVariant(
        base_channels=64,
        activation="LeakyReLU",
        anchors=(10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326),
    ),
    "yolov7-nano": YoloVariant(base_channels=32, activation="ReLU"),
}

Stage = tuple[list[nn.Module], int]
"""The layers of a backbone stage, and its output channel count."""


def _build_deep_backbone(create_conv: ConvFactory, channels: int) -> tuple[nn.Sequential, list[Stage]]:
    """Return the stem and the three stages of the full model."""
    stem = nn.Sequential(
        create_conv(3, channels // 4, 3),
        create_conv(channels // 4, channels // 2, 3, 2),
        create_conv(channels // 2, channels // 2, 3),
        create_conv(channels // 2, channels, 3, 2),
        Elan(create_conv, channels, 2 * channels, channels // 2, channels // 2, depth=4, spacing=2),
    )
    stages: list[Stage] = []
    in_channels = 2 * channels
    for out_channels in (4 * channels, 8 * channels, 8 * channels):
        downsampling = MpConv(create_conv, in_channels, in_channels)
        elan = Elan(create_conv, in_channels, out_channels, out_channels // 4, out_channels // 4, depth=4, spacing=2)
        stages.append(([downsampling, elan], out_channels))
        in_channels = out_channels
    return stem, stages


def _build_tiny_backbone(create_conv: ConvFactory, channels: int) -> tuple[nn.Sequential, list[Stage]]:
    """Return the stem and the three stages of the tiny and nano models."""
    stem = nn.Sequential(
        create_conv(3, channels // 2, 3, 2),
        create_conv(channels // 2, channels, 3, 2),
        Elan(create_conv, channels, channels, channels // 2, channels // 2),
    )
    stages: list[Stage] = []
    for in_channels in (channels, 2 * channels, 4 * channels):
        out_channels = 2 * in_channels
        elan = Elan(create_conv, in_channels, out_channels, in_channels, in_channels)
        stages.append(([nn.MaxPool2d(2), elan], out_channels))
    return stem, stages


class Neck(nn.Module):
    """PAFPN: a top-down path followed by a bottom-up path. The digit in a name is log2 of the stride."""

    def __init__(self, create_conv: ConvFactory, variant: YoloVariant, in_channels: list[int]) -> None:
        super().__init__()

        def create_merge_block(out_channels: int) -> Elan:
            branch_channels = out_channels if variant.is_deep else out_channels // 2
            depth = 4 if variant.is_deep else 2
            return Elan(create_conv, 2 * out_channels, out_channels, branch_channels, out_channels // 2, depth)

        def create_downsampling_block(block_channels: int) -> nn.Module:
            if variant.is_deep:
                return MpConv(create_conv, block_channels, 2 * block_channels)
            return create_conv(block_channels, 2 * block_channels, 3, 2)

        channels = variant.base_channels
        pooling_class = SppCspc if variant.is_deep else SppCsp
        self.pool = pooling_class(create_conv, in_channels[2], 4 * channels)
        self.up4 = create_conv(4 * channels, 2 * channels)
        self.side4 = create_conv(in_channels[1], 2 * channels)
        self.top4 = create_merge_block(2 * channels)
        self.up3 = create_conv(2 * channels, channels)
        self.side3 = create_conv(in_channels[0], channels)
        self.out3 = create_merge_block(channels)
        self.down4 = create_downsampling_block(channels)
        self.out4 = create_merge_block(2 * channels)
        self.down5 = create_downsampling_block(2 * channels)
        self.out5 = create_merge_block(4 * channels)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> list[Tensor]:
        top5 = self.pool(c5)
        top4 = self.top4(torch.cat([self.side4(c4), functional.interpolate(self.up4(top5), scale_factor=2)], 1))
        p3 = self.out3(torch.cat([self.side3(c3), functional.interpolate(self.up3(top4), scale_factor=2)], 1))
        p4 = self.out4(torch.cat([self.down4(p3), top4], 1))
        p5 = self.out5(torch.cat([self.down5(p4), top5], 1))
        return [p3, p4, p5]


def _build_head(create_conv: ConvFactory, variant: YoloVariant, level: int) -> nn.Sequential:
    """Return the head for STRIDES[level]."""
    in_channels = variant.base_channels * 2**level
    hidden_channels = 2 * in_channels if variant.anchors else (2 + level) * variant.base_channels
    hidden_layer: nn.Module
    if variant.is_deep:
        hidden_layer = RepConv(in_channels, hidden_channels, variant.activation)
    else:
        hidden_layer = create_conv(in_channels, hidden_channels, 3)
    output_layer = IDetect(hidden_channels) if variant.anchors else create_anchor_free_layer(hidden_channels)
    return nn.Sequential(hidden_layer, output_layer)


class Yolo(nn.Module):
    """A person detector. The constructor's parameter names are the keys of a model card's `network`."""

    anchors: Tensor | None  # (strides, ANCHORS_PER_CELL, 2) of width and height in pixels

    def __init__(self, size: str = "yolov7-nano", attention: bool = True) -> None:
        """`size` is a key of VARIANTS, and `attention` adds multiscale attention after each backbone stage."""
        super().__init__()
        variant = VARIANTS[size]
        create_conv = partial(Conv, activation=variant.activation)
        build_backbone = _build_deep_backbone if variant.is_deep else _build_tiny_backbone
        self.stem, stages = build_backbone(create_conv, variant.base_channels)
        self.stages = nn.ModuleList(
            nn.Sequential(*layers, MultiscaleAttention(channels) if attention else nn.Identity())
            for layers, channels in stages
        )
        self.neck = Neck(create_conv, variant, [channels for _, channels in stages])
        self.heads = nn.ModuleList(_build_head(create_conv, variant, level) for level in range(len(STRIDES)))
        anchors = None
        if variant.anchors:
            anchors = torch.tensor(variant.anchors).float().view(len(STRIDES), ANCHORS_PER_CELL, 2)
        self.register_buffer("anchors", anchors)

    def forward_maps(self, images: Tensor) -> list[Tensor]:
        """Return the head's NCHW logits for each stride. `images` are as for `forward`."""
        features = self.stem(images)
        stage_outputs = []
        for stage in self.stages:
            features = stage(features)
            stage_outputs.append(features)
        neck_outputs = self.neck(*stage_outputs)
        return [head(neck_output) for head, neck_output in zip(self.heads, neck_outputs, strict=True)]

    def forward(self, images: Tensor) -> Tensor:
        """RGB / 255, NCHW, with sides that are multiples of 32 -> (n, candidates, 5), before NMS.

        The last axis has x1, y1, x2, y2 in pixels and the raw score.
        """
        maps = self.forward_maps(images)
        if self.anchors is None:
            return decode_anchor_free(maps)
        candidates = [decode_anchored(maps[level], stride, self.anchors[level]) for level, stride in enumerate(STRIDES)]
        return torch.cat(candidates, 1)
