"""Model cards, the registry, and the verification of weights files."""

import json
import shutil
from pathlib import Path

import pytest

from detector.spec import DETECTOR_SPEC
from reid.spec import REID_SPEC
from runtime.common.errors import UserError
from runtime.model_card import ModelCard, get_card_path, read_card, write_card
from runtime.model_files import compute_checksum, infer_task, update_card
from runtime.model_registry import BUNDLED_MODELS, DEFAULT_MODELS, WEIGHTS_DIRECTORY, list_model_names
from runtime.model_resolver import find_weights

SPECS_BY_TASK = {"detector": DETECTOR_SPEC, "reid": REID_SPEC}
MODEL_PATH = Path("model.onnx")


def write_model(**card_entries):
    """Write a placeholder embedder file, and a card with the stored keys `card_entries`."""
    MODEL_PATH.write_bytes(b"weights")
    card = {"task": "reid", "sha256": {"onnx": compute_checksum(MODEL_PATH)}} | card_entries
    get_card_path(MODEL_PATH).write_text(json.dumps(card))
    return card


def find_embedder_weights(model=str(MODEL_PATH)):
    return find_weights(REID_SPEC, model, ".onnx")


@pytest.mark.parametrize(("name", "task"), BUNDLED_MODELS.items())
def test_bundled_card_is_complete_and_matches_both_files(name, task):
    spec = SPECS_BY_TASK[task]
    card = read_card(WEIGHTS_DIRECTORY / f"{name}.onnx")
    assert (card.mean, card.std) == (spec.mean, spec.std)
    assert card.license
    assert not card.model_extra
    fingerprints = {find_weights(spec, name, suffix).fingerprint for suffix in (".onnx", ".safetensors")}
    assert fingerprints == {card.checksums["safetensors"]}


def test_default_models_are_bundled():
    assert all(BUNDLED_MODELS[name] == task for task, name in DEFAULT_MODELS.items())


def test_task_can_have_several_bundled_models(monkeypatch):
    write_model()
    monkeypatch.setattr("runtime.model_resolver.WEIGHTS_DIRECTORY", Path.cwd())
    monkeypatch.setitem(BUNDLED_MODELS, "model", "reid")
    assert {"model", DEFAULT_MODELS["reid"]} <= set(list_model_names("reid"))
    assert find_embedder_weights("model").path == MODEL_PATH.resolve()
    with pytest.raises(UserError, match="neither a file nor"):
        find_weights(DETECTOR_SPEC, "model", ".onnx")


@pytest.mark.parametrize(
    ("model", "expected_task"),
    [
        ("yolov7-nano", "detector"),
        ("resnet18-stripes", "reid"),
        ("model.onnx", "reid"),
        ("checkpoint.pth.tar-60", "reid"),
        ("checkpoint.pt", "detector"),
    ],
)
def test_task_is_inferred_from_name_card_or_suffix(model, expected_task):
    write_model()
    assert infer_task(model) == expected_task


def test_card_without_normalization_gets_the_spec_defaults():
    write_model()
    card = find_embedder_weights().card
    assert (card.mean, card.std, card.license) == (REID_SPEC.mean, REID_SPEC.std, None)


@pytest.mark.parametrize(
    ("card_entries", "expected"), [({}, False), ({"steps": 10}, True), ({"steps": 10, "supports_fp16": False}, False)]
)
def test_fp16_support_is_inferred_only_if_the_card_omits_it(card_entries, expected):
    write_model(**card_entries)
    assert find_embedder_weights().card.supports_fp16 is expected


def test_written_card_states_fp16_support():
    write_card(MODEL_PATH, ModelCard(task="reid", training_steps=10, checksums={}))
    assert not read_card(MODEL_PATH).supports_fp16


def test_update_preserves_stored_and_unknown_keys():
    thresholds_fit = {"people": 5, "false_match_rates": {"link_score": 0.1}, "site": "lobby"}
    original = write_model(
        steps=3, mirror=True, input=[None, 3, 128, 64], source="abc", thresholds_fit=thresholds_fit, notes={"a": None}
    )
    update_card(find_embedder_weights(), thresholds={"link_score": 0.5})
    added = {"supports_fp16": True, "mean": [*REID_SPEC.mean], "std": [*REID_SPEC.std]}
    assert json.loads(get_card_path(MODEL_PATH).read_text()) == original | added | {"thresholds": {"link_score": 0.5}}


def test_update_creates_a_card_for_a_third_party_onnx_file():
    MODEL_PATH.write_bytes(b"weights")
    weights = find_embedder_weights()
    update_card(weights, thresholds={"link_score": 0.5})
    updated_weights = find_embedder_weights()
    assert updated_weights.fingerprint == weights.fingerprint
    assert updated_weights.card.thresholds == {"link_score": 0.5}


def test_replacing_an_unknown_field_raises():
    with pytest.raises(TypeError, match="treshold"):
        ModelCard().replace_fields(treshold=1)


@pytest.mark.parametrize(
    ("card_entries", "cause"),
    [({"task": "pose"}, "task must be"), ({"sha256": "abc"}, "sha256"), ({"std": [1, 0, 1]}, "std")],
)
def test_invalid_card_error_names_the_key(card_entries, cause):
    write_model(**card_entries)
    with pytest.raises(UserError, match=f"is not a model card: {cause}"):
        find_embedder_weights()


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff", b'{"task": "reid"}'])
def test_malformed_card_raises_user_error(content):
    write_model()
    get_card_path(MODEL_PATH).write_bytes(content)
    with pytest.raises(UserError, match="is not a model card"):
        find_embedder_weights()


def test_weights_with_a_wrong_checksum_are_rejected():
    shutil.copy(WEIGHTS_DIRECTORY / "yolov7-nano.card.json", get_card_path(MODEL_PATH))
    MODEL_PATH.write_bytes((WEIGHTS_DIRECTORY / "yolov7-nano.onnx").read_bytes()[:-1])
    with pytest.raises(UserError, match="checksum"):
        find_weights(DETECTOR_SPEC, str(MODEL_PATH), ".onnx")
