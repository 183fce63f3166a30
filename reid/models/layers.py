"""Normalization layers, attention modules and heads that the embedders share.

Attribute names are the keys of stored weights. Change neither the names nor their order.
"""

import torch
from timm.layers import EcaModule
from torch import Tensor, nn
from torch.nn import functional

from reid.models.config import AttentionType
from runtime.training.layers import Conv, ZeroInitConv2d

FINE_STRIPE_COUNT = 8


class InstanceNorm(nn.InstanceNorm2d):
    """Affine instance normalization that trains several times faster than PyTorch's on channels-last tensors."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, affine=True)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        centered = input - input.mean((2, 3), keepdim=True)
        variance = (centered * centered).mean((2, 3), keepdim=True)
        scale = self.weight[:, None, None] * (variance + self.eps).rsqrt()
        return centered * scale.to(input.dtype) + self.bias[:, None, None].to(input.dtype)


class PositionAttention(nn.Module):
    """PAM, from "A Multi-Attention Approach for Person Re-Identification Using Deep Learning".

    As in the paper, there is no value convolution. The batch norm's weight starts at zero, so that a new module is the
    identity and does not disturb a pretrained backbone.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(channels, channels // 16, 1)
        self.key = nn.Conv2d(channels, channels // 16, 1)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, features: Tensor) -> Tensor:
        queries = self.query(features).flatten(2).transpose(1, 2)
        keys = self.key(features).flatten(2)
        attention_weights = (queries @ keys).softmax(2)
        attended = features.flatten(2) @ attention_weights.transpose(1, 2)
        return features + self.norm(attended.reshape_as(features))


class MultiAttention(nn.Sequential):
    """PAM and ECA, in the arrangements that the PAM paper compares."""

    def __init__(self, channels: int, attention_type: AttentionType) -> None:
        pam = PositionAttention(channels)
        eca = EcaModule(kernel_size=3)
        layers_by_type: dict[AttentionType, list[nn.Module]] = {
            "false": [],
            "pam": [pam],
            "eca": [eca],
            "true": [pam, eca],
            "eca-pam": [eca, pam],
            "pam+eca": [pam, eca],
        }
        super().__init__(*layers_by_type[attention_type])
        self._side_by_side = attention_type == "pam+eca"

    def forward(self, input: Tensor) -> Tensor:
        if self._side_by_side:
            return (self[0](input) + self[1](input)) / 2
        return super().forward(input)


class ResidualAttention(nn.Module):
    """Multiplies a feature map by a mask from an encoder-decoder with two levels and skip connections.

    From "A practical object detection-based multiscale attention strategy for person reidentification".
    The mask is twice a sigmoid whose input starts at zero, so a new module is the identity.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = channels // 8
        self.reduce = Conv(channels, hidden_channels)
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(3, 2, 1), Conv(hidden_channels, hidden_channels, 3)) for _ in range(2)
        )
        self.up = nn.ModuleList(Conv(hidden_channels, hidden_channels, 3) for _ in range(2))
        self.mix = Conv(hidden_channels, hidden_channels)
        self.expand = ZeroInitConv2d(hidden_channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        encoder_maps = [self.reduce(features)]
        for layer in self.down:
            encoder_maps.append(layer(encoder_maps[-1]))
        mask = encoder_maps.pop()
        for layer, skip_map in zip(self.up, reversed(encoder_maps), strict=True):
            mask = skip_map + functional.interpolate(layer(mask), skip_map.shape[2:], mode="bilinear")
        return features * 2 * self.expand(self.mix(mask)).sigmoid()


class PartHead(nn.Sequential):
    """Projects pooled features, (n, in_features), to a part of the embedding, (n, part_size)."""

    def __init__(self, in_features: int, part_size: int) -> None:
        super().__init__(
            nn.BatchNorm1d(in_features), nn.Linear(in_features, part_size, bias=False), nn.BatchNorm1d(part_size)
        )


class FineStripes(nn.Module):
    """Attention pooling within thin horizontal stripes of an early feature map.

    Colors and textures at this depth depend less on the training cameras than the features of the last stage do.
    """

    def __init__(self, channels: int, part_size: int) -> None:
        super().__init__()
        self.person = nn.Conv2d(channels, 1, 3, padding=1)
        self.part = PartHead(channels * FINE_STRIPE_COUNT, part_size)

    def forward(self, features: Tensor) -> Tensor:
        attention_weights = self.person(features).reshape(features.shape[0], FINE_STRIPE_COUNT, 1, -1).softmax(3)
        stripes = features.permute(0, 2, 3, 1).reshape(features.shape[0], FINE_STRIPE_COUNT, -1, features.shape[1])
        return self.part((attention_weights @ stripes).flatten(1))


class BaseEmbedder(nn.Module):
    """A network whose embedding is the concatenation of parts with the dimensions in `sizes`."""

    sizes: list[int]

    def forward_parts(self, images: Tensor) -> list[Tensor]:
        """Return a tensor of shape (n, size) for each element of `sizes`. `images` are as for `forward`."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        """Standardized RGB, NCHW -> (n, sum(sizes)) embeddings, before L2 normalization."""
        return torch.cat(self.forward_parts(images), 1)
