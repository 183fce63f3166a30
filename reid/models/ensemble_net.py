"""`siglip2-base-ensemble`: the adapted SigLIP 2 encoder and resnet18-stripes, whose errors differ, as one embedder."""

import math

from torch import Tensor
from torch.nn import functional

from reid.models.layers import BaseEmbedder
from reid.models.siglip import FEATURE_SIZE, SiglipNet
from reid.models.stripe_net import StripeNet

INPUT_SIZE = (192, 96)  # height, width
RESNET_INPUT_SIZE = (128, 64)
SIGLIP_WEIGHT = 0.7  # of SigLIP's cosine similarity in that of the whole embedding


class EnsembleNet(BaseEmbedder):
    """The embedding concatenates both networks' unit embeddings, so its cosine is a weighted mean of theirs."""

    def __init__(self, published_state: dict[str, Tensor] | None = None) -> None:
        """`published_state` is passed to `SiglipNet`. The ResNet is uninitialized."""
        super().__init__()
        self.siglip = SiglipNet(published_state, INPUT_SIZE)
        self.resnet = StripeNet("true", fine_stripes=True, pretrained=False)
        self.sizes = [FEATURE_SIZE, sum(self.resnet.sizes)]

    def forward_parts(self, images: Tensor) -> list[Tensor]:
        siglip_embeddings = self.siglip.extract_features(images)
        resnet_embeddings = self.resnet(functional.interpolate(images, RESNET_INPUT_SIZE, mode="bilinear"))
        return [
            math.sqrt(SIGLIP_WEIGHT) * functional.normalize(siglip_embeddings.float()),
            math.sqrt(1 - SIGLIP_WEIGHT) * functional.normalize(resnet_embeddings.float()),
        ]
