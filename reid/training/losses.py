"""The three losses of "A Multi-Attention Approach for Person Re-Identification Using Deep Learning"."""

from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from reid.models.layers import BaseEmbedder
from runtime.training.config import RecipeSection

LABEL_SMOOTHING = 0.1
CENTER_TEMPERATURE = 0.1  # gamma in SoftTriple
MASKED_LOGIT = -1e4


class LossConfig(RecipeSection):
    """The weight of each loss, and the parameters of SoftTriple, which with a single center is a cosine-margin loss."""

    identity_weight: Annotated[float, Field(alias="identity")] = 1  # of the mean cross-entropy over the parts
    soft_triple_weight: Annotated[float, Field(alias="soft_triple")] = 0.5
    center_weight: Annotated[float, Field(alias="centre")] = 0
    centers_per_person: Annotated[int, Field(alias="centres")] = 1
    margin: float = 0.25
    scale: float = 24

    @model_validator(mode="after")
    def check_center_count(self) -> Self:
        self.require_positive("centers_per_person")
        return self


class ReidLoss(nn.Module):
    """A network with its classifiers and class centers. Attribute names are keys in the state.pt of a run.

    Each softmax covers only the people of the sample's data set. Otherwise the network would learn to distinguish the
    data sets by their cameras.
    """

    sources: Tensor  # (people,), the data set index of each person

    def __init__(self, network: BaseEmbedder, dataset_indices: Tensor, config: LossConfig) -> None:
        """`dataset_indices[label]` is the data set of the person with that label."""
        super().__init__()
        person_count = len(dataset_indices)
        embedding_size = sum(network.sizes)
        self.network = network
        self._losses = config
        self.classifiers = nn.ModuleList(nn.Linear(part_size, person_count, bias=False) for part_size in network.sizes)
        self.centres = nn.Parameter(torch.randn(person_count * config.centers_per_person, embedding_size) * 0.02)
        self.means = nn.Parameter(torch.zeros(person_count, embedding_size)) if config.center_weight else None
        self.register_buffer("sources", dataset_indices, persistent=False)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss for standardized NCHW `images` and their (n,) person `labels`."""
        config = self._losses
        parts = self.network.forward_parts(images)
        embeddings = torch.cat(parts, 1).float()
        targets = functional.one_hot(labels, len(self.sources))
        is_same_dataset = self.sources[labels, None] == self.sources

        def compute_cross_entropy(logits: Tensor, target_probabilities: Tensor) -> Tensor:
            log_probabilities = logits.float().masked_fill(~is_same_dataset, MASKED_LOGIT).log_softmax(1)
            return -(target_probabilities * log_probabilities).sum(1).mean()

        class_counts = is_same_dataset.sum(1, keepdim=True)
        smoothed_targets = (1 - LABEL_SMOOTHING) * targets + LABEL_SMOOTHING * is_same_dataset / class_counts
        identity_losses = [
            compute_cross_entropy(classifier(part), smoothed_targets)
            for classifier, part in zip(self.classifiers, parts, strict=True)
        ]
        center_similarities = (functional.normalize(embeddings) @ functional.normalize(self.centres).T).float()
        center_similarities = center_similarities.unflatten(1, (config.centers_per_person, -1))
        class_similarities = ((center_similarities / CENTER_TEMPERATURE).softmax(1) * center_similarities).sum(1)

        loss = config.identity_weight * torch.stack(identity_losses).mean()
        soft_triple_logits = config.scale * (class_similarities - config.margin * targets)
        loss += config.soft_triple_weight * compute_cross_entropy(soft_triple_logits, targets)
        if self.means is not None:
            squared_distances = (embeddings - self.means[labels]).square().sum(1)
            loss += config.center_weight * squared_distances.mean() / 2
        return loss
