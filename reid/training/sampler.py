"""Batches of augmented training crops from several data sets."""

from functools import cache, partial
from typing import Literal

import numpy as np

from reid.datasets.loaders import ReidDatasetConfig, read_split
from reid.training.augmentation import apply_camera_augmentation, apply_standard_augmentation, estimate_foreground_mask
from runtime.common.errors import UserError
from runtime.common.images import read_image, resize_image
from runtime.common.types import Image, IntArray

AugmentationType = Literal["cameras", "plain"]


class ReidBatchSampler:
    """Samples labeled crops. Each image is decoded on first use and then cached in memory.

    People are labeled consecutively across all data sets, and `dataset_indices[label]` is a person's data set.
    """

    def __init__(self, datasets: list[ReidDatasetConfig], width: int, height: int) -> None:
        """`width` and `height` are the size of the returned crops in pixels."""
        paths = []
        labels = []
        dataset_weights = []
        dataset_indices: list[int] = []
        for dataset_index, dataset in enumerate(datasets):
            samples = read_split(dataset, "train")
            people = dict.fromkeys(sample.person for sample in samples)
            if len(people) < 2:
                raise UserError(f"{dataset.directory} has fewer than two people to train on")
            labels_by_person = {person: label for label, person in enumerate(people, len(dataset_indices))}
            dataset_indices += [dataset_index] * len(people)
            paths += [sample.path for sample in samples]
            labels += [labels_by_person[sample.person] for sample in samples]
            dataset_weights += [dataset.sampling_weight] * len(samples)
        self.dataset_indices = np.array(dataset_indices, int)
        self._labels = np.array(labels)
        # A person's probability grows with the square root of their image count, which limits class imbalance.
        image_counts = np.bincount(self._labels)[self._labels]
        weights = image_counts**-0.5 * dataset_weights
        self._probabilities = weights / weights.sum()
        self._load_crop = cache(lambda index: resize_image(read_image(paths[index]), width, height))
        self._get_mask = cache(lambda index: estimate_foreground_mask(self._load_crop(index)))

    def sample_batch(
        self, batch_size: int, augmentation: AugmentationType, strength: float, generator: np.random.Generator
    ) -> tuple[Image, IntArray]:
        """Return uint8 crops of shape (batch_size, height, width, 3), and their labels."""
        indices, distractor_indices = generator.choice(len(self._labels), (2, batch_size), p=self._probabilities)
        crops = []
        for index, distractor_index in zip(indices.tolist(), distractor_indices.tolist(), strict=True):
            crop = self._load_crop(index)
            if augmentation == "plain":
                crops.append(apply_standard_augmentation(crop, generator))
            else:
                get_mask = partial(self._get_mask, index)
                distractor = self._load_crop(distractor_index)
                crops.append(apply_camera_augmentation(crop, get_mask, distractor, strength, generator))
        return np.stack(crops), self._labels[indices]
