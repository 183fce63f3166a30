"""Run .safetensors weights with PyTorch, which is imported on first use."""

from typing import TYPE_CHECKING

import numpy as np

from runtime.common.types import FloatArray, Image
from runtime.device import Device
from runtime.model_files import Weights
from runtime.model_spec import ModelSpec
from runtime.process_setup import configure_environment

if TYPE_CHECKING:
    from torch import nn


class TorchBackend:
    """Implements `Backend` on the CPU or a GPU."""

    num_streams = 1

    def __init__(self, spec: ModelSpec, weights: Weights, device: Device, use_fp16: bool) -> None:
        from runtime.backends.cuda_graphs import CudaGraphRunner

        network = load_torch_network(spec, weights)
        self.tensor_runner = CudaGraphRunner(spec.apply_card(weights.card), network, device, use_fp16)
        self.device = device
        self.input_shape = weights.card.input_shape
        self.label = f"{device} (PyTorch, {'f16' if use_fp16 else 'f32'})"

    def run(self, images: Image) -> FloatArray:
        import torch

        inputs = torch.from_numpy(images).to(self.device).permute(0, 3, 1, 2)
        return np.asarray(self.tensor_runner(inputs).cpu())


def load_torch_network(spec: ModelSpec, weights: Weights) -> "nn.Module":
    """Build the network that the card of `weights` describes, on the CPU, and load the .safetensors file into it."""
    configure_environment()  # Building a network may import Ultralytics or huggingface_hub.
    from safetensors.torch import load_file

    network = spec.build_network(weights.card.network)
    network.load_state_dict(load_file(weights.path))
    return network
