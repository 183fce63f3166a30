"""OSNet (Zhou et al., "Omni-Scale Feature Learning for Person Re-Identification"), and its IBN and AIN variants.

Layers are created in the order in which torchreid's checkpoints list them.
"""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn

from reid.models.layers import InstanceNorm

BASE_CHANNELS = (64, 256, 384, 512)  # of the stem and the three stages
BLOCKS_PER_STAGE = 2


@dataclass(frozen=True)
class OsnetVariant:
    """The six residual blocks have the indices 0 to 5."""

    width_multiplier: float
    inner_norm_blocks: tuple[int, ...] = ()  # those with instance normalization inside the residual branch
    outer_norm_blocks: tuple[int, ...] = ()  # those with instance normalization after the residual addition


OSNET_VARIANTS = {
    "osnet_x0_25": OsnetVariant(0.25),
    "osnet_x0_5": OsnetVariant(0.5),
    "osnet_x0_75": OsnetVariant(0.75),
    "osnet_x1_0": OsnetVariant(1),
    "osnet_ibn_x1_0": OsnetVariant(1, outer_norm_blocks=(0, 1)),
    "osnet_ain_x1_0": OsnetVariant(1, inner_norm_blocks=(0, 1, 3, 4)),
}


def _create_projection(in_channels: int, out_channels: int, *trailing_layers: nn.Module) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), *trailing_layers)


def _create_lite_conv(channels: int) -> nn.Sequential:
    """Return the paper's Lite 3x3 layer: a pointwise convolution followed by a depthwise convolution."""
    return nn.Sequential(
        nn.Conv2d(channels, channels, 1, bias=False),
        nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(inplace=True),
    )


class OmniScaleBlock(nn.Module):
    """A residual block with four streams of depth 1 to 4, each weighted by a shared channel gate."""

    def __init__(self, in_channels: int, out_channels: int, has_inner_norm: bool, has_outer_norm: bool) -> None:
        super().__init__()
        channels = out_channels // 4
        self.reduce = _create_projection(in_channels, channels, nn.ReLU(inplace=True))
        self.streams = nn.ModuleList(
            nn.Sequential(*(_create_lite_conv(channels) for _ in range(depth))) for depth in range(1, 5)
        )
        self.gate = nn.Sequential(
            nn.Conv2d(channels, channels // 16, 1), nn.ReLU(), nn.Conv2d(channels // 16, channels, 1)
        )
        self.restore = _create_projection(channels, out_channels)
        if has_inner_norm:
            del self.restore[-1]  # the instance norm replaces the batch norm
        self.shortcut = nn.Identity() if in_channels == out_channels else _create_projection(in_channels, out_channels)
        self.inside = InstanceNorm(out_channels) if has_inner_norm else nn.Identity()
        self.after = InstanceNorm(out_channels) if has_outer_norm else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        reduced = self.reduce(features)
        stream_outputs = [stream(reduced) for stream in self.streams]
        gated_outputs = [output * self.gate(output.mean((2, 3), keepdim=True)).sigmoid() for output in stream_outputs]
        aggregated = sum(gated_outputs[1:], start=gated_outputs[0])
        residual = self.inside(self.restore(aggregated))
        return self.after(residual + self.shortcut(features)).relu()


def build_osnet_stages(name: str) -> list[tuple[nn.Module, int]]:
    """Return the stem and the three stages of the variant `name`, each with its output channel count."""
    variant = OSNET_VARIANTS[name]
    channel_counts = [int(channels * variant.width_multiplier) for channels in BASE_CHANNELS]

    def create_block(in_channels: int, out_channels: int, block_index: int) -> OmniScaleBlock:
        has_inner_norm = block_index in variant.inner_norm_blocks
        has_outer_norm = block_index in variant.outer_norm_blocks
        return OmniScaleBlock(in_channels, out_channels, has_inner_norm, has_outer_norm)

    stem_norm_class = InstanceNorm if variant.inner_norm_blocks or variant.outer_norm_blocks else nn.BatchNorm2d
    stem = nn.Sequential(
        nn.Conv2d(3, channel_counts[0], 7, 2, 3, bias=False),
        stem_norm_class(channel_counts[0]),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
    )
    stages = [stem]
    for stage_index, (in_channels, out_channels) in enumerate(pairwise(channel_counts)):
        first_block = create_block(in_channels, out_channels, BLOCKS_PER_STAGE * stage_index)
        second_block = create_block(out_channels, out_channels, BLOCKS_PER_STAGE * stage_index + 1)
        downsampling = [nn.AvgPool2d(2)] if stage_index < 2 else []
        transition = _create_projection(out_channels, out_channels, nn.ReLU(inplace=True), *downsampling)
        stages.append(nn.Sequential(first_block, second_block, transition))
    for stage in stages:
        for layer in stage.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return list(zip(stages, channel_counts, strict=True))
