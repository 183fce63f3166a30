"""The blocks of YOLOv7.

Attribute names are the keys of stored weights, and their order matches the published checkpoints. Change neither.
"""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from runtime.training.layers import ACTIVATIONS, Conv, Fusable


class ConvFactory(Protocol):
    """Creates a `Conv` with the activation of a network variant."""

    def __call__(self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> Conv: ...


class Elan(nn.Module):
    """E-ELAN: two 1x1 branches, the second of which continues with `depth` 3x3 layers.

    The output concatenates both branches and the result of every `spacing`-th 3x3 layer.
    """

    def __init__(
        self,
        create_conv: ConvFactory,
        in_channels: int,
        out_channels: int,
        branch_channels: int,
        inner_channels: int,
        depth: int = 2,
        spacing: int = 1,
    ) -> None:
        super().__init__()
        self.short = create_conv(in_channels, branch_channels)
        self.long = create_conv(in_channels, branch_channels)
        self.first = create_conv(branch_channels, inner_channels, 3)
        self.second = create_conv(inner_channels, inner_channels, 3)
        self.further = nn.ModuleList(create_conv(inner_channels, inner_channels, 3) for _ in range(depth - 2))
        self.join = create_conv(2 * branch_channels + inner_channels * depth // spacing, out_channels)
        self._spacing = spacing

    def forward(self, features: Tensor) -> Tensor:
        maps = [self.long(features)]  # deepest first
        for layer in (self.first, self.second, *self.further):
            maps.insert(0, layer(maps[0]))
        return self.join(torch.cat([*maps[:: self._spacing], self.short(features)], 1))


class MpConv(nn.Module):
    """Downsamples by 2 in two branches, max pooling and a strided convolution, and concatenates them."""

    def __init__(self, create_conv: ConvFactory, in_channels: int, out_channels: int) -> None:
        super().__init__()
        branch_channels = out_channels // 2
        self.pooled = nn.Sequential(nn.MaxPool2d(2), create_conv(in_channels, branch_channels))
        self.strided = nn.Sequential(
            create_conv(in_channels, branch_channels), create_conv(branch_channels, branch_channels, 3, 2)
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.strided(features), self.pooled(features)], 1)


def _compute_pooling_pyramid(features: Tensor) -> list[Tensor]:
    """Return `features` and its max pools of size 5, 9 and 13, computed as three successive pools of size 5."""
    maps = [features]
    for _ in range(3):
        maps.append(functional.max_pool2d(maps[-1], 5, 1, 2))
    return maps


class SppCsp(nn.Module):
    """The spatial pyramid pooling of YOLOv7-tiny."""

    def __init__(self, create_conv: ConvFactory, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.short = create_conv(in_channels, out_channels)
        self.long = create_conv(in_channels, out_channels)
        self.mix = create_conv(4 * out_channels, out_channels)
        self.join = create_conv(2 * out_channels, out_channels)

    def forward(self, features: Tensor) -> Tensor:
        pyramid = _compute_pooling_pyramid(self.long(features))
        pooled = self.mix(torch.cat(pyramid[::-1], 1))
        return self.join(torch.cat([pooled, self.short(features)], 1))


class SppCspc(nn.Module):
    """The spatial pyramid pooling of YOLOv7, with convolutions before and after the pools."""

    def __init__(self, create_conv: ConvFactory, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.long = create_conv(in_channels, out_channels)
        self.short = create_conv(in_channels, out_channels)
        self.before = nn.Sequential(create_conv(out_channels, out_channels, 3), create_conv(out_channels, out_channels))
        self.mix = nn.Sequential(
            create_conv(4 * out_channels, out_channels), create_conv(out_channels, out_channels, 3)
        )
        self.join = create_conv(2 * out_channels, out_channels)

    def forward(self, features: Tensor) -> Tensor:
        pyramid = _compute_pooling_pyramid(self.before(self.long(features)))
        pooled = self.mix(torch.cat(pyramid, 1))
        return self.join(torch.cat([pooled, self.short(features)], 1))


class RepConv(Fusable):
    """Parallel 3x3 and 1x1 convolutions in training, reparameterized to a single 3x3 convolution for inference.

    YOLOv7 uses it only where the channel count changes, so it has no identity branch.
    """

    def __init__(self, in_channels: int, out_channels: int, activation: str) -> None:
        super().__init__()
        self.wide = Conv(in_channels, out_channels, 3, activation="Identity")
        self.narrow = Conv(in_channels, out_channels, 1, activation="Identity")
        self.activation = ACTIVATIONS[activation]()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.wide(features) + self.narrow(features))

    @torch.no_grad()
    def create_fused_layer(self) -> nn.Module:
        conv_3x3 = self.wide.create_fused_layer()[0]
        conv_1x1 = self.narrow.create_fused_layer()[0]
        conv_3x3.get_parameter("weight")[..., 1:2, 1:2] += conv_1x1.get_parameter("weight")
        conv_3x3.get_parameter("bias").add_(conv_1x1.get_parameter("bias"))
        return nn.Sequential(conv_3x3, self.activation)
