"""Train the adapters of SigLIP 2 on identity-labeled crops."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reid.models.siglip import EMBEDDING_SIZE, FEATURE_SIZE, SiglipNet
from reid.training.device_augmentation import apply_camera_augmentation
from reid.training.device_crops import CropSet, InputFormat, convert_to_float
from reid.training.recipe import ReidRecipe
from runtime.common.types import IntArray
from runtime.training.trainer import create_autocast, train_model

IMAGES_PER_PERSON = 4
PEOPLE_PER_BLOCK = 24
PROXY_NORM = 0.2  # Adam's steps do not depend on a proxy's norm, so a small norm speeds up its rotation
PROXY_MARGIN = 0.15
PROXY_LOGIT_SCALE = 24.0
CONTRASTIVE_TEMPERATURE = 0.07
MASKED_LOGIT = -1e4
MAX_PCA_SAMPLES = 16_384


class BlockSampler:
    """Samples blocks of people from one set each, so that no negative is distinguishable by its data set alone."""

    def __init__(self, crop_sets: Sequence[CropSet]) -> None:
        sampling_weights = np.array([crop_set.sampling_weight for crop_set in crop_sets])
        self._set_probabilities = sampling_weights / sampling_weights.sum()
        self._camera_indices = torch.cat([crop_set.camera_indices for crop_set in crop_sets]).cpu().numpy()
        self._images_by_person: list[list[IntArray]] = []
        offset = 0
        for crop_set in crop_sets:
            person_indices = crop_set.person_indices.cpu().numpy()
            boundaries = np.bincount(person_indices).cumsum()[:-1]
            self._images_by_person.append(np.split(offset + person_indices.argsort(), boundaries))
            offset += len(person_indices)

    def sample_batch(self, batch_size: int, generator: np.random.Generator) -> IntArray:
        """Return `batch_size` indices into the concatenated sets."""
        indices: list[int] = []
        while len(indices) < batch_size:
            people = self._images_by_person[generator.choice(len(self._set_probabilities), p=self._set_probabilities)]
            weights = np.sqrt([len(image_indices) for image_indices in people])
            block_size = min(PEOPLE_PER_BLOCK, len(people))
            for person in generator.choice(len(people), block_size, replace=False, p=weights / weights.sum()):
                indices.extend(self._sample_person(people[person], generator))
        return np.array(indices[:batch_size])

    def _sample_person(self, image_indices: IntArray, generator: np.random.Generator) -> IntArray:
        """Each camera is equally likely, however many images it has of the person."""
        cameras = self._camera_indices[image_indices]
        sort_keys = generator.exponential(size=len(cameras)) * np.bincount(cameras)[cameras]
        return np.resize(image_indices[sort_keys.argsort()], IMAGES_PER_PERSON)


class AdaptationLoss(nn.Module):
    """A margin softmax over one proxy per person, plus a supervised contrastive loss. Both stay within each set."""

    set_indices: Tensor

    def __init__(self, network: SiglipNet, initial_proxies: Tensor, set_indices: Tensor) -> None:
        """`initial_proxies` is (people, FEATURE_SIZE), and `set_indices` gives each person's set."""
        super().__init__()
        self.network = network
        self.proxies = nn.Parameter(functional.normalize(initial_proxies) * PROXY_NORM)
        self.register_buffer("set_indices", set_indices)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        features = functional.normalize(features.float())
        batch_sets = self.set_indices[labels]
        cosines = features @ functional.normalize(self.proxies).T
        proxy_logits = PROXY_LOGIT_SCALE * (cosines - PROXY_MARGIN * functional.one_hot(labels, len(self.proxies)))
        proxy_logits = proxy_logits.masked_fill(batch_sets[:, None] != self.set_indices, MASKED_LOGIT)

        pair_logits = features @ features.T / CONTRASTIVE_TEMPERATURE
        is_same_person = labels[:, None] == labels
        is_excluded_from_negatives = is_same_person | (batch_sets[:, None] != batch_sets)
        negative_logits = pair_logits.masked_fill(is_excluded_from_negatives, MASKED_LOGIT).logsumexp(1, keepdim=True)
        is_positive = is_same_person.clone().fill_diagonal_(False)
        pair_losses = functional.softplus(negative_logits - pair_logits) * is_positive
        return functional.cross_entropy(proxy_logits, labels) + pair_losses.sum() / is_positive.sum()


def train_adapters(
    network: SiglipNet,
    input_format: InputFormat,
    crop_sets: Sequence[CropSet],
    recipe: ReidRecipe,
    validate: Callable[[SiglipNet, int], dict[str, float]],
) -> None:
    """Train or resume. `validate` gets the EMA model, with its PCA projection fitted, and the step."""
    batch_size = recipe.batch_size
    strength = recipe.augmentation_strength
    images = torch.cat([crop_set.images for crop_set in crop_sets])
    device = images.device.type
    person_counts = torch.tensor([int(crop_set.person_indices.max()) + 1 for crop_set in crop_sets])
    label_offsets = (person_counts.cumsum(0) - person_counts).tolist()
    labels = torch.cat(
        [crop_set.person_indices + offset for crop_set, offset in zip(crop_sets, label_offsets, strict=True)]
    )
    set_indices = torch.arange(len(crop_sets)).repeat_interleave(person_counts)

    features = _extract_features(network.to(device).eval(), input_format, images, batch_size, strength=0)
    standardized = (features - features.mean(0)) / features.std(0)
    initial_proxies = features.new_zeros(len(set_indices), FEATURE_SIZE).index_add_(0, labels, standardized)
    model = AdaptationLoss(network, initial_proxies, set_indices)
    sampler = BlockSampler(crop_sets)
    if device == "cuda":
        for block in network.encoder.blocks:
            block.compile(dynamic=False)

    def compute_batch_loss(indices: IntArray) -> Tensor:
        device_indices = torch.from_numpy(indices).to(device)
        augmented = apply_camera_augmentation(convert_to_float(images[device_indices], input_format.size), strength)
        with create_autocast(device):
            batch_features = network.extract_features(input_format.normalize_images(augmented))
        return model(batch_features, labels[device_indices])

    def project_and_validate(ema_model: AdaptationLoss, step: int) -> dict[str, float]:
        sample = images[torch.randperm(len(images))[:MAX_PCA_SAMPLES]]
        sample_features = _extract_features(ema_model.network, input_format, sample, batch_size, strength)
        eigenvectors = torch.linalg.eigh(sample_features.T @ sample_features).eigenvectors
        ema_model.network.projection.copy_(eigenvectors.flip(1)[:, :EMBEDDING_SIZE])
        return validate(ema_model.network, step)

    def sample_batch(generator: np.random.Generator) -> IntArray:
        return sampler.sample_batch(batch_size, generator)

    train_model(model, sample_batch, compute_batch_loss, project_and_validate, recipe, device)


@torch.no_grad()
def _extract_features(
    network: SiglipNet, input_format: InputFormat, images: Tensor, batch_size: int, strength: float
) -> Tensor:
    """Return (n, FEATURE_SIZE). A `strength` of 0 disables augmentation."""
    features = []
    for stored_batch in images.split(batch_size):
        batch = convert_to_float(stored_batch, input_format.size)
        if strength:
            batch = apply_camera_augmentation(batch, strength)
        with create_autocast(images.device.type):
            features.append(network.extract_features(input_format.normalize_images(batch)).float())
    return torch.cat(features)
