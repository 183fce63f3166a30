"""The embedder's recipes, training runs, fine-tuning and distillation."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from app.demo_data import load_person_crop
from reid.datasets.loaders import ReidDatasetConfig, read_test_splits
from reid.evaluation.evaluate import evaluate_embedder
from reid.inference import Embedder
from reid.models.config import EmbedderConfig
from reid.models.factory import build_embedder
from reid.training.adaptation import IMAGES_PER_PERSON, PEOPLE_PER_BLOCK, BlockSampler
from reid.training.device_augmentation import apply_camera_augmentation, synthesize_identities
from reid.training.device_crops import CropSet, InputFormat
from reid.training.recipe import ReidRecipe, read_reid_recipe
from runtime.common.errors import UserError
from runtime.common.images import encode_jpeg
from runtime.model_card import ModelCard, read_card
from runtime.model_registry import WEIGHTS_DIRECTORY
from runtime.training.augmentation import apply_color_jitter
from runtime.training.config import read_recipe
from tests.support.in_process import invoke_cli, run_module, write_recipe
from tests.support.processes import REPOSITORY_ROOT

RECIPE_DIRECTORY = REPOSITORY_ROOT / "configs/reid"
PEOPLE = ("light-coat", "dark-coat")


def write_crop(path, person, generator):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encode_jpeg(apply_color_jitter(load_person_crop(person), generator, 0.5)))


def write_person_directories(directory, seed):
    generator = np.random.default_rng(seed)
    for person in PEOPLE:
        for camera in range(1, 4):
            write_crop(f"{directory}/{person}/c{camera}.jpg", person, generator)
    return [{"layout": "folders", "folder": directory}]


@pytest.fixture
def market_datasets():
    generator = np.random.default_rng(0)
    for directory, cameras in (("bounding_box_train", "1234"), ("query", "1"), ("bounding_box_test", "2")):
        for person_id, person in enumerate(PEOPLE, 1):
            for camera in cameras:
                write_crop(f"market/{directory}/{person_id:04}_c{camera}s1_000001_00.jpg", person, generator)
    return [{"layout": "market1501", "folder": "market"}]


def run_training(**keys):
    return invoke_cli("train", "reid", write_recipe(**keys), "--device", "cpu")


def read_losses():
    return np.loadtxt("run/loss.csv", delimiter=",")[:, 1]


def test_final_recipe_matches_card_of_bundled_model():
    recipe = read_recipe(ReidRecipe, RECIPE_DIRECTORY / "resnet18-stripes/stage2.yaml")
    card = read_card(WEIGHTS_DIRECTORY / "resnet18-stripes.onnx")
    assert card.training_steps == recipe.steps
    assert card.network == recipe.network_options


def test_network_of_every_shipped_recipe_accepts_its_input_size():
    recipes = [read_recipe(ReidRecipe, path) for path in RECIPE_DIRECTORY.rglob("*.yaml")]
    distinct_recipes = {(str(recipe.network_options), recipe.height, recipe.width): recipe for recipe in recipes}
    assert distinct_recipes
    with torch.no_grad():
        for recipe in distinct_recipes.values():
            network = build_embedder(EmbedderConfig(**recipe.network_options)).eval()
            assert network(torch.zeros(2, 3, recipe.height, recipe.width)).shape == (2, sum(network.sizes))


def test_ablation_recipe_overrides_part_of_inherited_section():
    recipe = read_recipe(ReidRecipe, RECIPE_DIRECTORY / "multi-attention/loss-identity-triple.yaml")
    assert (recipe.loss_config.center_weight, recipe.loss_config.centers_per_person, recipe.height) == (0, 10, 384)


def test_explicit_recipe_keys_override_card_of_initial_model():
    datasets = [{"layout": "folders", "folder": "train"}]
    recipe = read_reid_recipe(write_recipe(start_from="resnet18-stripes", mirror=False, sets=datasets))
    assert (recipe.flip_tta, recipe.fine_stripes) == (False, True)


def test_unlabeled_dataset_requires_teacher():
    with pytest.raises(UserError, match="needs a teacher"):
        read_reid_recipe(write_recipe(sets=[{"layout": "unlabeled", "folder": "crops"}]))


def test_resumed_run_without_attention_converges(market_datasets, caplog):
    keys = {"batch": 8, "attention": False, "imagenet": False, "warmup_steps": 1, "sets": market_datasets}
    run_training(steps=4, **keys)
    with caplog.at_level("INFO"):
        run_training(steps=20, **keys)
    assert "Resuming at step 4" in caplog.text
    losses = read_losses()
    assert losses[-1] < losses[0]
    assert not any(key.startswith("attention") for key in load_file("run/run.safetensors"))
    assert json.loads(invoke_cli("eval", "reid", "market", "--reid", "run/run.onnx"))["rank-1"] == 100


def test_module_entry_point_writes_scores_seed_and_public_config_keys(market_datasets):
    base_path = RECIPE_DIRECTORY / "multi-attention/market1501.yaml"
    network_keys = {"backbone": "osnet_x0_25", "start_from": "", "height": 128, "width": 64}
    schedule_keys = {"batch": 8, "steps": 12, "warmup_steps": 12, "rate": 0.004, "seed": 5}
    dataset_keys = {"sets": market_datasets, "test": market_datasets}
    run_module("reid.train", write_recipe(extends=str(base_path), **network_keys, **schedule_keys, **dataset_keys))
    results = json.loads(Path("run/results.json").read_text())
    assert {"rank-1", "rank-5", "rank-10", "rank-20", "mAP", "re-ranked mAP"} <= results["scores"]["market1501"].keys()
    config = results["config"]
    assert (results["seed"], config["optimiser"], config["losses"]["centres"]) == (5, "sgd", 10)
    assert list(config) == ReidRecipe.list_keys()
    assert config["sets"] == [{"layout": "market1501", "folder": "market", "half": "both", "odds": 1}]
    losses = read_losses()
    assert losses[-3:].mean() < losses[:3].mean()


def test_module_entry_point_configures_environment_before_reading_recipe(monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    with pytest.raises(UserError, match="sets must be set"):
        run_module("reid.train", write_recipe())
    assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"


def test_single_camera_test_set_is_rejected_before_training(market_datasets):
    for name in ("ann/c1_a", "ann/c1_b", "bo/c1_a", "bo/c1_b"):
        write_crop(f"crops/{name}.jpg", "dark-coat", np.random.default_rng(0))
    with pytest.raises(UserError, match="two cameras"):
        run_training(sets=market_datasets, test=[{"layout": "folders", "folder": "crops"}])
    assert not Path("run").exists()


def test_overlapping_training_and_test_sets_are_rejected_before_training():
    datasets = write_person_directories("crops", seed=0)
    with pytest.raises(UserError, match="both trained and measured"):
        run_training(sets=datasets, test=datasets)
    assert not Path("run").exists()


def test_fine_tuning_preserves_architecture_embeddings_and_thresholds(caplog):
    dataset_keys = {"sets": write_person_directories("train", seed=0), "test": write_person_directories("test", seed=1)}
    no_update_keys = {"muon_rate": 1e-9, "adamw_rate": 1e-9, "fixed_norms": 1, "frozen": ["parts", "fine"]}
    run_training(start_from="resnet18-stripes", batch=6, **dataset_keys, **no_update_keys)
    tuned = Embedder("run/run.onnx", "cpu")
    original = Embedder("resnet18-stripes", "cpu")

    crops = [load_person_crop("light-coat")]
    assert tuned.embed(crops)[0] @ original.embed(crops)[0] > 0.97
    assert tuned.weights.card.flip_tta
    assert tuned.weights.card.supports_fp16
    assert tuned.weights.card.network == original.weights.card.network
    assert tuned.weights.card.thresholds == pytest.approx(original.weights.card.thresholds, abs=0.05)
    results = json.loads(Path("run/results.json").read_text())
    assert results["scores_before"]["folders"].keys() == results["scores"]["folders"].keys()

    assert "was trained on images of this test set" not in caplog.text
    evaluate_embedder(tuned, *read_test_splits(ReidDatasetConfig(layout="folders", directory=Path("train"))))
    assert "was trained on images of this test set" in caplog.text


def test_distillation_on_unlabeled_crops_reduces_loss():
    write_person_directories("crops", seed=0)
    datasets = [{"layout": "unlabeled", "folder": "crops"}]
    student_keys = {"backbone": "resnet15", "imagenet": False, "height": 64, "optimiser": "adam", "rate": 0.001}
    run_training(teacher="resnet18-stripes", sets=datasets, steps=16, batch=6, warmup_steps=1, **student_keys)
    losses = read_losses()
    assert losses[-3:].mean() < losses[:3].mean()


def test_training_input_is_normalized_with_mean_and_std_of_card():
    input_format = InputFormat.from_card(ModelCard(mean=(55, 155, 255), std=(100, 50, 10)))
    assert input_format.normalize_images(torch.ones(1, 3, 1, 1)).flatten().tolist() == [2, 2, 0]


def test_each_block_contains_distinct_people_of_single_dataset():
    person_indices = torch.arange(30).repeat(5)
    crop_set = CropSet(torch.empty(150), person_indices, torch.arange(150) // 75, sampling_weight=1)
    block_size = PEOPLE_PER_BLOCK * IMAGES_PER_PERSON
    indices = BlockSampler([crop_set, crop_set]).sample_batch(8 * block_size, np.random.default_rng(0))
    blocks = indices.reshape(8, PEOPLE_PER_BLOCK, IMAGES_PER_PERSON)
    assert {len(np.unique(block // 150)) for block in blocks} == {1}
    assert set(np.unique(blocks // 150)) == {0, 1}
    assert (blocks % 30 == blocks[..., :1] % 30).all()
    assert {len(np.unique(block % 30)) for block in blocks} == {PEOPLE_PER_BLOCK}


def test_device_augmentation_changes_every_image_within_range():
    torch.manual_seed(0)
    images = torch.rand(32, 3, 128, 64)
    augmented = apply_camera_augmentation(synthesize_identities(images), strength=1)
    assert augmented.shape == images.shape
    assert 0 <= augmented.min() <= augmented.max() <= 1
    assert ((augmented - images).abs().mean((1, 2, 3)) > 0.01).all()
