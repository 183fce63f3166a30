"""The model card: the JSON file beside a model's weights that describes them."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from runtime.common.atomic_write import write_atomically
from runtime.common.errors import UserError
from runtime.model_registry import DEFAULT_MODELS

Shape = tuple[int | None, ...]
"""Batch size, channels, height and width. None marks a dynamic axis."""

# Python code uses the field names, and files use the aliases. Unknown keys are preserved when a card is rewritten.
_CARD_CONFIG = ConfigDict(frozen=True, extra="allow", validate_by_name=True, validate_by_alias=True)


class ThresholdsFit(BaseModel):
    """The measurement from which a card's thresholds were chosen. The rates have the same keys as the thresholds."""

    model_config = _CARD_CONFIG

    person_count: Annotated[int, Field(alias="people")] = 0
    false_match_rates: dict[str, float]
    true_match_rates: dict[str, float] = {}


class ModelCard(BaseModel):
    """Describes a model. `ModelCard()` describes a third-party ONNX file that has no card.

    Attributes:
        task: "detector" or "reid".
        network: The options from which `ModelSpec.build_network` builds the network.
        training_steps: The length of the last training run. None for a model that was imported, not trained here.
        supports_fp16: Whether OpenVINO may compute in 16-bit floats. Imported networks may overflow in them.
        flip_tta: Whether an embedder averages the embeddings of a crop and its horizontal flip.
        input_shape: The shape of the network's input.
        mean: The RGB levels, from 0 to 255, that are subtracted from the input. None selects the spec's default.
        std: The RGB levels by which the input is then divided. None selects the spec's default.
        license: The terms of use of the weights, if known.
        checksums: The SHA-256 of each weights file, by suffix without the dot.
        source_fingerprint: The fingerprint of the model that this model was converted or exported from.
        calibration: The slope and intercept of a detector's Platt scaling.
        thresholds: An embedder's similarity thresholds, by setting name: "link_score" and "name_score".
        thresholds_fit: How `thresholds` were chosen.
        training_digests: Digests of a sample of the training images.
        replaces: The fingerprints of earlier embedders whose galleries this model accepts.
    """

    model_config = _CARD_CONFIG

    task: str = ""
    network: dict[str, Any] = {}
    training_steps: Annotated[int | None, Field(alias="steps")] = None
    supports_fp16: bool = False
    flip_tta: Annotated[bool, Field(alias="mirror")] = False
    input_shape: Annotated[Shape, Field(alias="input")] = (None, 3, None, None)
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    license: str | None = None
    checksums: Annotated[dict[str, str], Field(alias="sha256")] = {}
    source_fingerprint: Annotated[str | None, Field(alias="source")] = None
    calibration: list[float] | None = None
    thresholds: dict[str, float] = {}
    thresholds_fit: ThresholdsFit | None = None
    training_digests: list[str] = []
    replaces: list[str] = []

    def replace_fields(self, **fields: Any) -> Self:
        """Return a validated copy with new values for `fields`, which are given by field name."""
        if unknown_names := fields.keys() - type(self).model_fields.keys():
            raise TypeError(f"ModelCard has no field {min(unknown_names)}")
        return self.model_validate(self.model_dump(exclude_unset=True) | fields)


def get_card_path(weights_path: Path) -> Path:
    return weights_path.with_suffix(".card.json")


def read_card(weights_path: Path) -> ModelCard:
    """Read the card beside `weights_path`. Raise UserError if it is invalid."""
    card_path = get_card_path(weights_path)
    try:
        card = ModelCard.model_validate_json(card_path.read_bytes())
    except ValidationError as error:
        details = error.errors()[0]
        cause = ": ".join([*map(str, details["loc"]), details["msg"]])
        raise UserError(f"{card_path} is not a model card: {cause}") from None
    if card.task not in DEFAULT_MODELS:
        raise UserError(
            f"{card_path} is not a model card: task must be {' or '.join(DEFAULT_MODELS)}, got {card.task!r}"
        )
    if "checksums" not in card.model_fields_set:
        raise UserError(f"{card_path} is not a model card: sha256 must be set")
    if "supports_fp16" not in card.model_fields_set:
        # In cards that predate this field, every model that was trained here supports it.
        card = card.replace_fields(supports_fp16=card.training_steps is not None)
    return card


def write_card(weights_path: Path, card: ModelCard) -> None:
    """Atomically write the card beside `weights_path`. Fields that were never set, or are None, are omitted."""
    content = card.model_dump(mode="json", by_alias=True, exclude_unset=True)
    unknown_entries = card.model_extra or {}
    content = {key: value for key, value in content.items() if value is not None or key in unknown_entries}
    content["supports_fp16"] = card.supports_fp16  # If it were omitted, read_card would infer it.
    with write_atomically(get_card_path(weights_path)) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
