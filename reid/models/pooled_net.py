"""`resnet15`: a short ResNet with PAM and ECA, attention pooling and an MLP. It is the student in distillation."""

import timm
import torch
from torch import Tensor, nn

from reid.models.config import AttentionType
from reid.models.layers import BaseEmbedder, MultiAttention

STAGE_DEPTHS = {"layer1": 1, "layer2": 2, "layer3": 4}  # the leading blocks of ResNet-34 that each stage keeps
FEATURE_CHANNELS = 256
POOLING_HEAD_COUNT = 8
HIDDEN_SIZE = 1024
EMBEDDING_SIZE = 512
STRIPE_PRIOR_SHARPNESS = 12.0


class AttentionPooling(nn.Module):
    """Pools a feature map once per head. Each head has a learned spatial softmax, biased to one horizontal stripe."""

    def __init__(self, channels: int, head_count: int) -> None:
        super().__init__()
        self.logits = nn.Conv2d(channels, head_count, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        """(n, channels, height, width) -> (n, head_count * channels, 1, 1)."""
        head_count = self.logits.out_channels
        height = int(features.shape[2])
        row_centers = (torch.arange(height, device=features.device) + 0.5) / height
        stripe_centers = (torch.arange(head_count, device=features.device) + 0.5) / head_count
        stripe_prior = -STRIPE_PRIOR_SHARPNESS * (row_centers - stripe_centers[:, None]) ** 2
        attention_weights = (self.logits(features) + stripe_prior[..., None]).flatten(2).softmax(2)
        pooled = attention_weights @ features.flatten(2).transpose(1, 2)
        return pooled.reshape(-1, head_count * self.logits.in_channels, 1, 1)


class PooledNet(BaseEmbedder):
    def __init__(self, attention: AttentionType, pretrained: bool) -> None:
        """`pretrained` initializes the trunk from timm's ResNet-34, which is downloaded once."""
        super().__init__()
        resnet = timm.create_model("resnet34.a1_in1k", pretrained=pretrained)
        stem = [resnet.get_submodule(name) for name in ("conv1", "bn1", "act1", "maxpool")]
        stages = [
            nn.Sequential(*list(resnet.get_submodule(name).children())[:depth]) for name, depth in STAGE_DEPTHS.items()
        ]
        self.trunk = nn.Sequential(*stem, *stages)
        self.attention = MultiAttention(FEATURE_CHANNELS, attention)
        self.pooling = AttentionPooling(FEATURE_CHANNELS, POOLING_HEAD_COUNT)
        # 1x1 convolutions instead of linear layers, because only convolutions are quantized and trained with Muon.
        self.head = nn.Sequential(
            nn.Conv2d(POOLING_HEAD_COUNT * FEATURE_CHANNELS, HIDDEN_SIZE, 1, bias=False),
            nn.BatchNorm2d(HIDDEN_SIZE),
            nn.ReLU(inplace=True),
            nn.Conv2d(HIDDEN_SIZE, EMBEDDING_SIZE, 1, bias=False),
            nn.BatchNorm2d(EMBEDDING_SIZE),
        )
        self.sizes = [EMBEDDING_SIZE]

    def forward_parts(self, images: Tensor) -> list[Tensor]:
        features = self.attention(self.trunk(images))
        return [self.head(self.pooling(features)).flatten(1)]
