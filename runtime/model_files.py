"""A model's weights files, and their verification against its card."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtime.common.errors import UserError
from runtime.model_card import ModelCard, get_card_path, read_card, write_card
from runtime.model_registry import DEFAULT_MODELS, list_model_names
from runtime.model_spec import ModelSpec

NATIVE_SUFFIXES = (".onnx", ".safetensors")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".tar")
TORCHREID_SUFFIXES = (".pth", ".tar")


@dataclass(frozen=True)
class Weights:
    """A verified weights file. `fingerprint` identifies the model, and is the same for all of its file formats."""

    name: str
    path: Path
    fingerprint: str
    card: ModelCard = field(default_factory=ModelCard)


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_format_suffix(path: Path) -> str:
    """Return the suffix of `path` without the epoch number that torchreid appends, as in model.pth.tar-60."""
    return path.suffix.partition("-")[0]


def verify_weights(spec: ModelSpec, path: Path) -> Weights:
    """Check a .onnx or .safetensors file against its card. Only a third-party ONNX file may lack a card."""
    if path.suffix not in NATIVE_SUFFIXES:
        raise UserError(
            f"{path} must be one of these kinds of file: {', '.join(NATIVE_SUFFIXES + CHECKPOINT_SUFFIXES)}"
        )
    checksum = compute_checksum(path)
    card_path = get_card_path(path)
    if card_path.exists():
        card = read_card(path)
    elif path.suffix == ".onnx":
        card = ModelCard(task=spec.task, checksums={"onnx": checksum})
    else:
        raise UserError(f"{path} needs the {card_path.name} that `crosscam train` wrote beside it")
    if card.task != spec.task:
        raise UserError(f"{path} is a {card.task} model, not a {spec.task} model")
    if card.checksums.get(path.suffix.removeprefix(".")) != checksum:
        raise UserError(f"{path} is damaged or was replaced: its checksum differs from the one in its card")
    fingerprint = card.source_fingerprint or card.checksums.get("safetensors") or checksum
    return Weights(path.stem, path, fingerprint, spec.complete_card(card))


def update_card(weights: Weights, **fields: Any) -> None:
    """Write the card of `weights` with new values for `fields`. This creates a third-party ONNX file's card."""
    write_card(weights.path, weights.card.replace_fields(**fields))


def infer_task(model: str) -> str:
    """Return the task of a model name or path: from the registry, from the card, or else from the file name."""
    for task in DEFAULT_MODELS:
        if model in list_model_names(task):
            return task
    path = Path(model)
    if get_card_path(path).is_file():
        return read_card(path).task
    is_torchreid_checkpoint = get_format_suffix(path) in TORCHREID_SUFFIXES or "osnet" in model.lower()
    return "reid" if is_torchreid_checkpoint else "detector"
