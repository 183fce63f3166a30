"""Training crops that reside in device memory, so that data loading does not limit a GPU's throughput."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reid.datasets.loaders import ReidDatasetConfig, read_split
from reid.spec import DEFAULT_HEIGHT, DEFAULT_WIDTH, REID_SPEC
from runtime.common.errors import UserError
from runtime.common.images import read_image, resize_image
from runtime.common.types import Image
from runtime.model_card import ModelCard

STORED_SIZE = (192, 96)  # height, width
CALIBRATION_IMAGES_PER_SET = 32
CALIBRATION_BATCH_SIZE = 8


@dataclass(frozen=True)
class CropSet:
    images: Tensor  # uint8 RGB, (n, *STORED_SIZE, 3)
    person_indices: Tensor  # (n,), consecutive from 0
    camera_indices: Tensor  # (n,)
    sampling_weight: float  # of the whole set, relative to the other sets


@dataclass(frozen=True)
class InputFormat:
    """The input size and normalization of an embedder."""

    size: tuple[int, int]  # height and width in pixels
    mean: tuple[float, float, float]  # of RGB levels from 0 to 255
    std: tuple[float, float, float]

    @classmethod
    def from_card(cls, card: ModelCard) -> Self:
        _, _, height, width = card.input_shape
        size = (height or DEFAULT_HEIGHT, width or DEFAULT_WIDTH)
        return cls(size, card.mean or REID_SPEC.mean, card.std or REID_SPEC.std)

    def normalize_images(self, images: Tensor) -> Tensor:
        """RGB in [0, 1], NCHW -> the embedder's input, in channels-last memory format."""
        channels = [(images[:, index] * 255 - self.mean[index]) / self.std[index] for index in range(3)]
        return torch.stack(channels, 3).permute(0, 3, 1, 2)


def convert_to_float(images: Tensor, size: tuple[int, int]) -> Tensor:
    """uint8 (n, height, width, 3) -> RGB in [0, 1], (n, 3, *size)."""
    return functional.interpolate(images.permute(0, 3, 1, 2).float() / 255, size, mode="bilinear")


def load_crop_set(dataset: ReidDatasetConfig, device: str) -> CropSet:
    """Decode the training split of `dataset` onto `device`. Each image takes 55 kB there."""
    samples = read_split(dataset, "train")
    if not samples:
        raise UserError(f"{dataset.directory} contains no images to train on")
    height, width = STORED_SIZE
    with ThreadPoolExecutor() as pool:
        images = np.stack(list(pool.map(lambda sample: resize_image(read_image(sample.path), width, height), samples)))
    _, person_indices = np.unique([sample.person for sample in samples], return_inverse=True)
    _, camera_indices = np.unique([sample.camera for sample in samples], return_inverse=True)
    return CropSet(
        torch.from_numpy(images).to(device),
        torch.from_numpy(person_indices).to(device),
        torch.from_numpy(camera_indices).to(device),
        dataset.sampling_weight,
    )


def sample_calibration_batches(crop_sets: Sequence[CropSet], size: tuple[int, int]) -> list[Image]:
    """Return small batches of uint8 images at `size`, evenly from all sets, for int8 calibration."""
    images = torch.cat(
        [crop_set.images[:: max(1, len(crop_set.images) // CALIBRATION_IMAGES_PER_SET)] for crop_set in crop_sets]
    )
    shuffled = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
    resized = (convert_to_float(shuffled, size) * 255).round().byte().permute(0, 2, 3, 1).cpu()
    return [batch.contiguous().numpy() for batch in resized.split(CALIBRATION_BATCH_SIZE)]
