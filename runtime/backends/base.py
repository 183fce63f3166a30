"""The interface of an inference back end, and the operations that work on any back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from runtime.common.errors import UserError
from runtime.common.types import FloatArray, Image
from runtime.device import Device
from runtime.model_card import Shape
from runtime.model_files import Weights

if TYPE_CHECKING:
    from torch import Tensor

TensorRunner: TypeAlias = Callable[["Tensor"], "Tensor"]
"""Maps RGB levels (0 to 255) of shape (n, 3, height, width) to the network's output, on the same device."""


@dataclass(frozen=True)
class ThreadConfig:
    """The CPU threads of a network. Concurrent streams use cores more efficiently than parallelizing a single call."""

    num_threads: int = 0  # 0 selects all cores
    num_streams: int = 1


DEFAULT_THREAD_CONFIG = ThreadConfig()


class Backend(Protocol):
    """A loaded network."""

    @property
    def label(self) -> str:
        """The device, library and precision, such as "cpu (OpenVINO, f32)"."""

    @property
    def device(self) -> Device:
        """The device on which the network computes."""

    @property
    def input_shape(self) -> Shape:
        """Batch size, channels, height and width. None marks a dynamic axis."""

    @property
    def num_streams(self) -> int:
        """The number of calls to `run` that execute concurrently."""

    @property
    def tensor_runner(self) -> TensorRunner | None:
        """Runs PyTorch tensors that are already on `device`. None if the back end accepts only arrays."""

    def run(self, images: Image) -> FloatArray:
        """Return the network's first output for `images` of shape (n, height, width, 3). This is thread-safe."""


def warm_up_backend(backend: Backend, weights: Weights, height: int, width: int) -> FloatArray:
    """Return the output for a batch of black images. Raise UserError if the network does not accept that size."""
    batch_size = backend.input_shape[0] or 1
    try:
        return backend.run(np.zeros((batch_size, height, width, 3), np.uint8))
    except RuntimeError as error:
        raise UserError(f"{weights.path} fails on a {width}x{height} image: {str(error).strip()}") from None


def run_in_batches(backend: Backend, images: list[Image], batch_size: int) -> FloatArray:
    """Return the concatenated outputs for `images`, which must have equal sizes.

    If the model has a static batch size, that overrides `batch_size`, and the last batch is padded.
    """
    static_batch_size = backend.input_shape[0]
    batch_size = static_batch_size or batch_size
    outputs = []
    for start in range(0, len(images), batch_size):
        batch = images[start : start + batch_size]
        padding_count = static_batch_size - len(batch) if static_batch_size else 0
        padded_batch = np.stack(batch + [batch[0]] * padding_count)
        outputs.append(backend.run(padded_batch)[: len(batch)])
    return np.concatenate(outputs)
