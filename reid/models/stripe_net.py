"""`resnet18-stripes`: three stages of ResNet-18 with instance normalization, pooled globally and in stripes."""

import timm
import torch
from torch import Tensor, nn

from reid.models.config import AttentionType
from reid.models.layers import BaseEmbedder, FineStripes, InstanceNorm, MultiAttention, PartHead

STRIPE_COUNT = 4
# The weights of two parts in the embedding. Training favors the global part, which generalizes worst to new cameras.
GLOBAL_PART_WEIGHT = 0.6
FINE_PART_WEIGHT = 1.3


class HalfInstanceNorm(nn.Module):
    """The IBN-a layer of IBN-Net: instance normalization for half of the channels, batch normalization for the rest."""

    def __init__(self, batch_norm: nn.BatchNorm2d) -> None:
        """Both halves are initialized from `batch_norm`."""
        super().__init__()
        half_channels = batch_norm.num_features // 2
        state = batch_norm.state_dict()
        self.instance = InstanceNorm(half_channels)
        self.batch = nn.BatchNorm2d(half_channels)
        self.instance.load_state_dict({key: state[key][:half_channels] for key in ("weight", "bias")})
        self.batch.load_state_dict(
            {key: tensor[half_channels:] if tensor.ndim else tensor for key, tensor in state.items()}
        )

    def forward(self, features: Tensor) -> Tensor:
        first_half, second_half = (half.contiguous(memory_format=torch.channels_last) for half in features.chunk(2, 1))
        return torch.cat([self.instance(first_half), self.batch(second_half)], 1)


class StripeNet(BaseEmbedder):
    """The embedding has a global part, STRIPE_COUNT stripe parts and, with `fine_stripes`, a FineStripes part."""

    def __init__(self, attention: AttentionType, fine_stripes: bool, pretrained: bool) -> None:
        super().__init__()
        layers = dict(timm.create_model("resnet18.a1_in1k", pretrained=pretrained).named_children())
        for block in (*layers["layer1"].children(), *layers["layer2"].children()):
            assert isinstance(block.bn1, nn.BatchNorm2d)
            block.bn1 = HalfInstanceNorm(block.bn1)
        self.trunk = nn.Sequential(
            *(layers[name] for name in ("conv1", "bn1", "act1", "maxpool", "layer1")),
            InstanceNorm(64),
            layers["layer2"],
            InstanceNorm(128),
            layers["layer3"],
        )
        self.attention = MultiAttention(256, attention)
        self.sizes = [192, *[48] * STRIPE_COUNT, 128] if fine_stripes else [256, *[64] * STRIPE_COUNT]
        self.parts = nn.ModuleList(PartHead(256, size) for size in self.sizes[: 1 + STRIPE_COUNT])
        self.fine = FineStripes(128, self.sizes[-1]) if fine_stripes else None

    def forward_parts(self, images: Tensor) -> list[Tensor]:
        early_features = self.trunk[:-1](images)
        features = self.attention(self.trunk[-1](early_features))
        stripe_height = int(features.shape[2]) // STRIPE_COUNT
        regions = [features, *features.split(stripe_height, 2)]
        parts = [
            head(region.mean((2, 3)) + region.amax((2, 3))) for head, region in zip(self.parts, regions, strict=True)
        ]
        if self.fine is not None:
            parts.append(self.fine(early_features))
        return parts

    def forward(self, images: Tensor) -> Tensor:
        if self.fine is None:
            return super().forward(images)
        global_part, *stripe_parts, fine_part = self.forward_parts(images)
        return torch.cat([GLOBAL_PART_WEIGHT * global_part, *stripe_parts, FINE_PART_WEIGHT * fine_part], 1)
