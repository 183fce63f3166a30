"""The networks of the attention papers: an OSNet or ResNet backbone, attention after its stages, and part heads."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from reid.models.config import EmbedderConfig
from reid.models.layers import BaseEmbedder, MultiAttention, PartHead, ResidualAttention
from reid.models.osnet import OSNET_VARIANTS, build_osnet_stages
from runtime.training.layers import MultiscaleAttention

GLOBAL_PART_SIZE = 512
STRIPE_PART_SIZE = 128
FIRST_MAS_STAGE = 2  # as in the detector, multiscale attention applies to the three coarsest feature maps


class TorchreidHead(nn.Sequential):
    """The fully connected layer of torchreid's OSNet."""

    def __init__(self, in_features: int) -> None:
        super().__init__(nn.Linear(in_features, GLOBAL_PART_SIZE), nn.BatchNorm1d(GLOBAL_PART_SIZE), nn.ReLU())


def _build_resnet_stages(name: str, pretrained: bool) -> list[tuple[nn.Module, int]]:
    """Return the four stages, each with its output channel count. The first includes the stem."""
    resnet = timm.create_model(f"{name}.a1_in1k", pretrained=pretrained)
    layers = dict(resnet.named_children())
    # A last stride of 1, which is standard in re-identification, gives a 16x8 feature map for a 256x128 input.
    for layer in layers["layer4"].modules():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)
    first_stage = nn.Sequential(*(layers[key] for key in ("conv1", "bn1", "act1", "maxpool", "layer1")))
    stages = [first_stage, layers["layer2"], layers["layer3"], layers["layer4"]]
    channel_counts = [feature["num_chs"] for feature in resnet.feature_info[1:]]  # type: ignore[index]
    return list(zip(stages, channel_counts, strict=True))


class AttentionReidNet(BaseEmbedder):
    """The embedding has a global part, followed by a part for each of `config.stripes` horizontal stripes."""

    def __init__(self, config: EmbedderConfig, pretrained: bool) -> None:
        super().__init__()
        if config.backbone in OSNET_VARIANTS:
            stages = build_osnet_stages(config.backbone)
        else:
            stages = _build_resnet_stages(config.backbone, pretrained)
        self.stages = nn.ModuleList(stage for stage, _ in stages)
        self.attention = nn.ModuleList()
        for stage_number, (_, channels) in enumerate(stages, 1):
            attention = nn.Sequential()
            if config.residual_attention and stage_number < len(stages):
                attention.add_module("mask", ResidualAttention(channels))
            if config.mas and stage_number >= FIRST_MAS_STAGE:
                attention.add_module("mas", MultiscaleAttention(channels))
            if stage_number in config.attention_after:
                attention.add_module("multi", MultiAttention(channels, config.attention))
            self.attention.append(attention)
        _, out_channels = stages[-1]
        self.sizes = [GLOBAL_PART_SIZE, *[STRIPE_PART_SIZE] * config.stripes]
        is_torchreid = config.head == "torchreid"
        global_head = TorchreidHead(out_channels) if is_torchreid else PartHead(out_channels, GLOBAL_PART_SIZE)
        stripe_heads = [PartHead(out_channels, STRIPE_PART_SIZE) for _ in range(config.stripes)]
        self.parts = nn.ModuleList([global_head, *stripe_heads])

    def forward_parts(self, images: Tensor) -> list[Tensor]:
        features = images
        for stage, attention in zip(self.stages, self.attention, strict=True):
            features = attention(stage(features))
        # Pooling is a matrix product, because OpenVINO 2026.5 computes incorrect means of slices of this feature map.
        identity = torch.eye(int(features.shape[2]))
        stripe_count = len(self.parts) - 1
        stripe_weights = [functional.adaptive_avg_pool1d(identity, stripe_count)] if stripe_count else []
        row_means = features.mean(3)
        pooling_matrix = torch.cat([identity.mean(1, keepdim=True), *stripe_weights], 1)  # (rows, parts)
        pooled = row_means @ pooling_matrix.to(features)
        return [head(pooled[..., index]) for index, head in enumerate(self.parts)]
