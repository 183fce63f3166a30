"""Export a model to float32 ONNX, after verifying that the file reproduces PyTorch's output."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from runtime.backends.openvino_backend import OpenVinoBackend
from runtime.backends.torch_backend import TorchBackend, load_torch_network
from runtime.common.atomic_write import commit_file
from runtime.common.errors import UserError
from runtime.common.images import resize_image
from runtime.export import convert_to_onnx
from runtime.model_card import get_card_path, write_card
from runtime.model_files import Weights, compute_checksum
from runtime.model_resolver import find_torch_weights
from runtime.model_spec import ModelSpec

MAX_RELATIVE_ERROR = 1e-3


def export_onnx(spec: ModelSpec, model: str, path: Path) -> float:
    """Write `model` and its card at `path`, and return the largest relative error. On failure, nothing is written."""
    weights = find_torch_weights(spec, model)
    if path.suffix != ".onnx":
        raise UserError(f"{path} must end in .onnx")
    for output_path in (path, get_card_path(path)):
        if output_path.exists():
            raise UserError(f"{output_path} exists already")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".part.onnx")
    try:
        network = load_torch_network(spec, weights)
        onnx.save(convert_to_onnx(spec, network, weights.card.input_shape), temporary_path)
        relative_error = _measure_export_error(spec, weights, temporary_path)
        if not relative_error < MAX_RELATIVE_ERROR:  # This also rejects NaN.
            raise UserError(f"the ONNX output differs from PyTorch's by {relative_error:.2g}, so nothing was written")
        commit_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    checksums = {"onnx": compute_checksum(path)}
    write_card(path, weights.card.replace_fields(source_fingerprint=weights.fingerprint, checksums=checksums))
    return relative_error


def _measure_export_error(spec: ModelSpec, weights: Weights, onnx_path: Path) -> float:
    """Return the largest difference between OpenVINO and PyTorch, relative to the scale of its output column."""
    # Use other sizes than the tracing did, to detect a size that became a constant in the graph.
    batch_size, _, height, width = weights.card.input_shape
    patches = np.random.default_rng(0).integers(0, 256, (batch_size or 3, 24, 16, 3), np.uint8)
    images = np.stack([resize_image(patch, width or 224, height or 352) for patch in patches])

    expected = TorchBackend(spec, weights, "cpu", use_fp16=False).run(images)
    onnx_weights = replace(weights, path=onnx_path, card=weights.card.replace_fields(supports_fp16=False))
    actual = OpenVinoBackend(spec, onnx_weights).run(images)
    column_scales = np.abs(expected).reshape(-1, expected.shape[-1]).max(0) + 1
    return float((np.abs(actual - expected) / column_scales).max())
