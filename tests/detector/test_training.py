"""The detector's recipes and training runs."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from app.demo_data import load_sample_image
from detector.inference import Detector
from detector.models.yolov7 import Yolo
from detector.training.crop_sampler import DetectionBatchSampler
from detector.training.losses import pad_boxes
from detector.training.recipe import DetectorRecipe
from detector.training.timed_training import train_with_time_limit
from runtime.common.errors import UserError
from runtime.common.images import encode_jpeg, read_image
from runtime.model_card import read_card
from runtime.model_registry import WEIGHTS_DIRECTORY
from runtime.training.config import read_recipe
from tests.support.in_process import invoke_cli, run_module, write_recipe
from tests.support.processes import REPOSITORY_ROOT
from tests.support.reference_models import save_yolov7_checkpoint


@pytest.fixture
def dataset_keys():
    """The recipe keys for a data set of the sample image with two labeled people."""
    Path("images").mkdir()
    Path("images/a.jpg").write_bytes(encode_jpeg(load_sample_image()))
    Path("labels").mkdir()
    Path("labels/a.txt").write_text("0 0.184 0.602 0.237 0.467\n0 0.351 0.586 0.146 0.418\n")
    crops = [{"odds": 1, "count": 4, "side": 128, "shortest": 60, "tallest": 120}]
    return {"crops": crops, "sets": [{"images": "images"}]}


def run_training(**keys):
    return invoke_cli("train", "detector", write_recipe(**keys), "--device", "cpu")


def test_final_recipe_matches_card_of_bundled_model():
    recipe = read_recipe(DetectorRecipe, REPOSITORY_ROOT / "configs/detector/yolov7-nano/stage6.yaml")
    card = read_card(WEIGHTS_DIRECTORY / "yolov7-nano.onnx")
    assert card.training_steps == recipe.steps
    assert card.network == {"size": recipe.variant, "attention": recipe.attention}


def test_fine_tuning_writes_int8_model_and_preserves_frozen_module(dataset_keys):
    output = run_training(steps=3, start_from="yolov7-nano", frozen=["stem"], hide=0.5, int8=True, **dataset_keys)
    assert output == "run/run.onnx\n"
    assert len(Detector("run/run.onnx").detect([load_sample_image()], 0.5)[0]) >= 2
    assert b"QuantizeLinear" in Path("run/run.onnx").read_bytes()
    initial_state = load_file(WEIGHTS_DIRECTORY / "yolov7-nano.safetensors")
    trained_state = load_file("run/run.safetensors")
    changed_keys = [key for key in initial_state if not torch.equal(initial_state[key], trained_state[key])]
    assert {key.partition(".")[0] for key in changed_keys} == {"stages", "neck", "heads"}
    assert json.loads(Path("run/checks.jsonl").read_text())["AP50"] > 50
    assert all(read_image(Path("run", name)).std() > 10 for name in ("curves.png", "samples.jpg"))
    assert read_card(Path("run/run.onnx")).supports_fp16


@pytest.mark.usefixtures("in_process_conversion")
def test_attention_is_added_to_published_checkpoint_of_same_variant(dataset_keys):
    save_yolov7_checkpoint("yolov7-tiny", "Detect", ["person", "car"], "tiny.pt")
    run_training(steps=16, warmup_steps=1, size="yolov7-tiny", start_from="tiny.pt", **dataset_keys)
    losses = np.loadtxt("run/loss.csv", delimiter=",")[:, 1]
    assert losses[-4:].mean() < losses[:4].mean()
    assert load_file("run/run.safetensors")["stages.0.2.expand.weight"].any()
    with pytest.raises(UserError, match="another network"):
        run_training(size="yolov7-nano", start_from="tiny.pt", **dataset_keys)


@pytest.mark.parametrize(("steps", "max_seconds", "expected_step_count"), [(3, 1e6, 3), (1000, 1e-6, 1)])
def test_timed_training_stops_at_first_limit(dataset_keys, steps, max_seconds, expected_step_count):
    recipe = read_recipe(DetectorRecipe, write_recipe(steps=steps, **dataset_keys))
    crop_config = recipe.crop_configs[0].replace_fields(batch_size=2, side=64)
    images, targets = DetectionBatchSampler(recipe.training_datasets).sample_batch(
        crop_config, np.random.default_rng(0)
    )
    network = Yolo()
    initial_weight = network.stem[0][0].weight.clone()

    def validate(ema_model, position):
        return {"position": position, "change": (ema_model.stem[0][0].weight - initial_weight).norm().item()}

    batches = itertools.repeat((images, pad_boxes(targets, 2, 4)))
    train_with_time_limit(network, batches, validate, recipe, "cpu", max_seconds)
    result = json.loads(Path("run/checks.jsonl").read_text())
    assert (result["step"], result["position"]) == (expected_step_count, steps)
    assert result["change"] > 0


def test_timed_training_rejects_anchor_based_variant(dataset_keys):
    with pytest.raises(UserError, match="max_seconds needs the size yolov7-nano"):
        read_recipe(DetectorRecipe, write_recipe(size="yolov7", max_seconds=60, **dataset_keys))


def test_module_entry_point_stops_at_max_seconds_and_writes_model(dataset_keys, capsys):
    recipe_path = write_recipe(steps=1000, max_seconds=1e-6, workers=1, start_from="yolov7-nano", **dataset_keys)
    run_module("detector.train", recipe_path)
    assert capsys.readouterr().out == "run/run.onnx\n"
    assert Path("run/run.onnx").is_file()
    assert json.loads(Path("run/checks.jsonl").read_text())["step"] == 1


def test_module_entry_point_configures_environment_before_reading_recipe(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    with pytest.raises(UserError, match="sets must be set"):
        run_module("detector.train", write_recipe())
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
