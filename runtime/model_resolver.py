"""Resolve a model name or path to a verified weights file, converting third-party checkpoints on first use."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from runtime.common.errors import UserError
from runtime.model_card import get_card_path, read_card
from runtime.model_files import CHECKPOINT_SUFFIXES, Weights, compute_checksum, get_format_suffix, verify_weights
from runtime.model_registry import (
    ADAPTED_EMBEDDERS,
    BUNDLED_MODELS,
    PUBLISHED_MODELS,
    WEIGHTS_DIRECTORY,
    get_adapter_path,
    get_cache_directory,
    get_download_path,
    list_model_names,
)
from runtime.model_spec import ModelSpec
from runtime.process_setup import configure_environment

log = logging.getLogger(__name__)


def find_weights(spec: ModelSpec, model: str, suffix: str) -> Weights:
    """Return the verified weights of `model`.

    Args:
        spec: The task that the model must be for.
        model: A name in the registry, or the path of a checkpoint, a .onnx file or a .safetensors file.
        suffix: The preferred format, ".onnx" or ".safetensors". It is ignored if `model` is a file in either format.
    """
    path = _locate_model(spec.task, model, suffix)
    if get_format_suffix(path) in CHECKPOINT_SUFFIXES:
        path = _ensure_converted(spec, path).with_suffix(suffix)
    return verify_weights(spec, path)


def find_torch_weights(spec: ModelSpec, model: str) -> Weights:
    """Return the .safetensors weights of `model`. Raise UserError if `model` is an ONNX file."""
    weights = find_weights(spec, model, ".safetensors")
    if weights.path.suffix != ".safetensors":
        raise UserError(f"{weights.path} holds no PyTorch weights; give a name, a checkpoint or a .safetensors file")
    return weights


def get_merged_path(name: str) -> Path:
    """Return the ONNX path of the adapted embedder `name` once it is pulled. New adapters give a new path."""
    adapter_checksum = read_card(get_adapter_path(name)).checksums["safetensors"]
    return get_cache_directory() / "merged" / adapter_checksum / f"{name}.onnx"


def _locate_model(task: str, model: str, suffix: str) -> Path:
    if BUNDLED_MODELS.get(model) == task:
        return WEIGHTS_DIRECTORY / (model + suffix)
    if model in list_model_names(task):
        if model in ADAPTED_EMBEDDERS:
            path = get_merged_path(model).with_suffix(suffix)
            is_pulled = get_card_path(path).exists()  # the card is written last
        else:
            path = get_download_path(model)
            is_pulled = path.exists()
        if not is_pulled:
            raise UserError(f"{model} is not on this machine yet; run `crosscam models pull {model}`")
        return path
    if not Path(model).is_file():
        model_names = ", ".join(list_model_names(task))
        raise UserError(f"the {task} model '{model}' is neither a file nor one of {model_names}")
    return Path(model)


def _ensure_converted(spec: ModelSpec, checkpoint_path: Path) -> Path:
    """Return the path of the checkpoint's cached ONNX conversion, creating it if necessary."""
    source_fingerprint = compute_checksum(checkpoint_path)
    output_path = get_cache_directory() / "converted" / source_fingerprint / f"{checkpoint_path.stem}.onnx"
    if not get_card_path(output_path).exists():
        log.info("Converting %s, once", checkpoint_path)
        # Use a subprocess, because importing Ultralytics permanently patches Pillow and changes thread counts.
        spawn_context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn_context, initializer=configure_environment) as executor:
            executor.submit(_convert_checkpoint, spec, checkpoint_path, output_path, source_fingerprint).result()
    return output_path


def _convert_checkpoint(spec: ModelSpec, checkpoint_path: Path, output_path: Path, source_fingerprint: str) -> None:
    from filelock import FileLock

    from runtime.export import save_model

    network, card = spec.convert_checkpoint(checkpoint_path)
    licenses_by_checksum = {model.sha256: model.license for model in PUBLISHED_MODELS.values()}
    card = card.replace_fields(
        source_fingerprint=source_fingerprint, license=card.license or licenses_by_checksum.get(source_fingerprint)
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(output_path.with_suffix(".lock")):
        if not get_card_path(output_path).exists():
            save_model(spec, network, output_path, card, compact=False)
