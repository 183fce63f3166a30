"""Write a network as .safetensors for PyTorch and as .onnx for the CPU, with the card that describes both."""

import copy
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import safetensors.torch
import torch
from torch import nn

from runtime.common.atomic_write import write_atomically
from runtime.common.types import Image
from runtime.model_card import ModelCard, Shape, write_card
from runtime.model_files import compute_checksum
from runtime.model_spec import ModelSpec
from runtime.quantization import convert_weights_to_fp16, quantize_to_int8
from runtime.training.layers import fuse_layers

AXIS_NAMES = ("batch", "channels", "height", "width")
TRACING_SHAPE = (2, 3, 256, 320)  # the sizes of dynamic axes during tracing


def save_model(
    spec: ModelSpec,
    network: nn.Module,
    path: Path,
    card: ModelCard,
    compact: bool = True,
    calibration_batches: Sequence[Image] = (),
) -> None:
    """Write a model's .onnx file at `path`, and its .safetensors file and card beside it.

    Args:
        spec: The model's task.
        network: The network, which is not modified.
        path: The path of the .onnx file.
        card: The card, to which the task, the input normalization and the checksums are added.
        compact: Whether to store kernels in float16.
        calibration_batches: Typical inputs of shape (n, height, width, 3). If given, the ONNX model computes in int8.
    """
    network = copy.deepcopy(network).cpu().eval()
    state = {}
    for key, tensor in network.state_dict().items():
        is_kernel = tensor.ndim > 1
        state[key] = (tensor.half() if compact and is_kernel else tensor).contiguous()
    tensor_bytes = safetensors.torch.save(state)

    onnx_model = convert_to_onnx(spec, network, card.input_shape)
    if calibration_batches:
        normalize_images = spec.apply_card(card).normalize_images
        onnx_model = quantize_to_int8(onnx_model, map(normalize_images, calibration_batches))
    if compact:
        onnx_model = convert_weights_to_fp16(onnx_model)

    checksums = {}
    for file_format, content in (("safetensors", tensor_bytes), ("onnx", onnx_model.SerializeToString())):
        file_path = path.with_suffix(f".{file_format}")
        with write_atomically(file_path) as file:
            file.write(content)
        checksums[file_format] = compute_checksum(file_path)
    write_card(path, spec.complete_card(card).replace_fields(checksums=checksums))


def convert_to_onnx(spec: ModelSpec, network: nn.Module, input_shape: Shape) -> onnx.ModelProto:
    """Fuse the layers of `network` in place, and trace it to a float32 ONNX model."""
    example_shape = [size or default_size for size, default_size in zip(input_shape, TRACING_SHAPE, strict=True)]
    dynamic_axes = {axis: name for axis, name in enumerate(AXIS_NAMES) if input_shape[axis] is None}
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            fuse_layers(network),
            (torch.zeros(example_shape),),
            buffer,
            input_names=["images"],
            output_names=[spec.output_name],
            dynamic_axes={"images": dynamic_axes, spec.output_name: {0: "batch"}},
            opset_version=17,
            dynamo=False,  # The dynamo exporter cannot solve the detector's constraints on its dynamic axes.
        )
    return onnx.load_from_string(buffer.getvalue())
