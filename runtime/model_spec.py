"""What the shared runtime code needs to know about the networks of a task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from runtime.common.types import FloatArray, Image
from runtime.model_card import ModelCard

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class ModelSpec:
    """The input normalization and the constructors of a task's networks.

    Attributes:
        task: "detector" or "reid".
        output_name: The name of the output in ONNX files.
        mean: The RGB levels, from 0 to 255, that are subtracted from the input, unless the card gives others.
        std: The RGB levels by which the input is then divided, unless the card gives others.
        build_network: Builds an untrained network from `ModelCard.network`.
        convert_checkpoint: Converts a third-party checkpoint into a network and its card.
    """

    task: str
    output_name: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    build_network: Callable[[dict[str, Any]], "nn.Module"]
    convert_checkpoint: Callable[[Path], tuple["nn.Module", ModelCard]]

    def apply_card(self, card: ModelCard) -> Self:
        """Return this spec with the mean and std of `card`, where the card gives them."""
        return replace(self, mean=card.mean or self.mean, std=card.std or self.std)

    def complete_card(self, card: ModelCard) -> ModelCard:
        """Return `card` with this spec's task, and with this spec's mean and std where the card gives none."""
        return card.replace_fields(task=self.task, mean=card.mean or self.mean, std=card.std or self.std)

    def normalize_images(self, images: Image) -> FloatArray:
        """Convert images of shape (n, height, width, 3) to the network's float32 input, (n, 3, height, width)."""
        mean, std = np.array([self.mean, self.std], np.float32)
        return ((images - mean) / std).transpose(0, 3, 1, 2)
