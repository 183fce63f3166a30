"""Each term of the embedder's loss, against its formula."""

import pytest
import torch
from torch.nn import functional

from reid.models.layers import BaseEmbedder
from reid.training.losses import LossConfig, ReidLoss

PART_SIZES = (2, 3)
EMBEDDINGS = torch.randn(4, sum(PART_SIZES), generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 2, 2, 1])


class IdentityEmbedder(BaseEmbedder):
    sizes = PART_SIZES

    def forward_parts(self, images):
        return list(images.split(self.sizes, 1))


def build_loss(dataset_indices=(0, 0, 0), **options):
    """Return a loss for three people, in which every term that `options` does not weight is disabled."""
    torch.manual_seed(1)
    config = LossConfig(**{"identity_weight": 0, "soft_triple_weight": 0} | options)
    return ReidLoss(IdentityEmbedder(), torch.tensor(dataset_indices), config)


def test_identity_loss_is_mean_smoothed_cross_entropy_of_parts():
    loss = build_loss(identity_weight=2)
    part_losses = [
        functional.cross_entropy(classifier(part), LABELS, label_smoothing=0.1)
        for classifier, part in zip(loss.classifiers, EMBEDDINGS.split(PART_SIZES, 1), strict=True)
    ]
    assert loss(EMBEDDINGS, LABELS).item() == pytest.approx(2 * torch.stack(part_losses).mean().item())


def test_soft_triple_loss_matches_formula():
    loss = build_loss(soft_triple_weight=1, centers_per_person=2, margin=0.01, scale=20)
    cosines = functional.cosine_similarity(EMBEDDINGS[:, None, None], loss.centres.view(2, 3, 5), -1)
    similarities = (cosines * (cosines / 0.1).softmax(1)).sum(1) - 0.01 * functional.one_hot(LABELS)
    expected_loss = functional.cross_entropy(20 * similarities, LABELS)
    assert loss(EMBEDDINGS, LABELS).item() == pytest.approx(expected_loss.item(), rel=1e-5)


def test_center_loss_is_half_mean_squared_distance():
    expected_loss = EMBEDDINGS.square().sum() / 2 / len(EMBEDDINGS)  # the centers start at zero
    assert build_loss(center_weight=1)(EMBEDDINGS, LABELS).item() == pytest.approx(expected_loss.item())


def test_people_of_other_datasets_are_not_negatives():
    loss = build_loss(dataset_indices=(0, 1, 2), identity_weight=1, soft_triple_weight=1)
    assert loss(EMBEDDINGS, LABELS).item() == pytest.approx(0)
