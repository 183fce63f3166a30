"""Train the embedder: `crosscam train reid RECIPE`, or `python -m reid.train RECIPE`."""

from runtime.process_setup import configure_environment

if __name__ == "__main__":
    configure_environment()  # before the imports below, because huggingface_hub reads its variables at import

import argparse
import copy
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from reid.datasets.loaders import ReidDatasetConfig, Sample, list_matchable_people, read_split, read_test_splits
from reid.datasets.provenance import sample_training_digests
from reid.evaluation.evaluate import evaluate_embedder
from reid.evaluation.threshold_calibration import fit_thresholds, select_calibration_samples, transfer_thresholds
from reid.inference import Embedder
from reid.models.config import EmbedderConfig
from reid.models.factory import build_embedder
from reid.models.layers import BaseEmbedder, FineStripes, MultiAttention, PartHead, ResidualAttention
from reid.models.siglip import SiglipNet, read_published_state
from reid.spec import REID_SPEC
from reid.training.adaptation import train_adapters
from reid.training.device_crops import InputFormat, load_crop_set, sample_calibration_batches
from reid.training.distillation import train_student
from reid.training.losses import ReidLoss
from reid.training.recipe import ReidRecipe, read_initial_card, read_reid_recipe
from reid.training.sampler import ReidBatchSampler
from runtime.backends.torch_backend import load_torch_network
from runtime.common.errors import UserError
from runtime.common.types import Image, IntArray
from runtime.device import Device, choose_device
from runtime.export import save_model
from runtime.hub_models import find_checkpoint
from runtime.model_card import ModelCard
from runtime.model_files import update_card
from runtime.model_registry import SIGLIP2_BASE
from runtime.model_resolver import find_torch_weights
from runtime.training.initialization import load_initial_weights
from runtime.training.layers import MultiscaleAttention, fuse_layers
from runtime.training.trainer import create_autocast, freeze_modules, sample_int8_batches, train_model

TestSet = tuple[list[Sample], list[Sample]]
"""Queries and gallery."""

Validator = Callable[[BaseEmbedder, int, Sequence[Image]], dict[str, float]]
"""Saves a network at a step, quantized if calibration batches are given, and returns its validation metrics."""

VALIDATION_PERSON_COUNT = 60
# These layers keep their random initialization if the initial model lacks them.
OPTIONAL_LAYER_TYPES = (MultiAttention, MultiscaleAttention, ResidualAttention, FineStripes, PartHead)


def train_embedder(recipe: ReidRecipe, device: Device) -> Path:
    """Train or resume the run of `recipe`, write its results.json, and return the path of the ONNX model."""
    training_sets = [read_split(dataset, "train") for dataset in recipe.training_datasets]
    test_sets = {
        _get_dataset_label(dataset, recipe.test_datasets): read_test_splits(dataset) for dataset in recipe.test_datasets
    }
    calibration_samples = select_calibration_samples(recipe.calibration_dataset) if recipe.calibration_dataset else []
    queries = [query for set_queries, _ in test_sets.values() for query in set_queries]
    training_samples = [sample for samples in training_sets for sample in samples]
    _check_disjoint([*calibration_samples, *queries], training_samples)
    initial_card = read_initial_card(recipe)
    card = _create_card(recipe, training_sets, initial_card)
    input_format = InputFormat.from_card(card)

    def save_and_validate(network: BaseEmbedder, step: int, int8_batches: Sequence[Image]) -> dict[str, float]:
        step_card = card.replace_fields(training_steps=step)
        save_model(REID_SPEC, network, recipe.model_path, step_card, calibration_batches=int8_batches)
        embedder = Embedder(recipe.get_model_file(device), device)
        return {
            f"{label} mAP": evaluate_embedder(embedder, *_subsample_people(*test_set))["mAP"]
            for label, test_set in test_sets.items()
        }

    torch.manual_seed(recipe.seed)
    if recipe.teacher:
        _run_distillation(recipe, input_format, device, save_and_validate)
    elif recipe.backbone == "siglip2-base":
        _run_adaptation(recipe, input_format, device, save_and_validate)
    else:
        _run_classification(recipe, input_format, device, save_and_validate)

    embedder = Embedder(recipe.get_model_file(device), device)
    initial_embedder = None if initial_card.training_steps is None else Embedder(recipe.initial_model, device)
    if calibration_samples:
        update_card(embedder.weights, **fit_thresholds(embedder, calibration_samples))
    elif initial_embedder:
        update_card(embedder.weights, **transfer_thresholds(initial_embedder, embedder, queries or training_samples))
    _write_results(recipe, test_sets, embedder, initial_embedder)
    return recipe.model_path


def _create_card(recipe: ReidRecipe, training_sets: list[list[Sample]], initial_card: ModelCard) -> ModelCard:
    """Return the card of the trained model. A fine-tuned model keeps the input normalization of its initial model."""
    training_paths = [[sample.path for sample in samples] for samples in training_sets]
    return ModelCard(
        network=recipe.network_options,
        flip_tta=recipe.flip_tta,
        input_shape=(None, 3, recipe.height, recipe.width),
        mean=initial_card.mean or REID_SPEC.mean,
        std=initial_card.std or REID_SPEC.std,
        training_digests=sample_training_digests(training_paths, initial_card),
        supports_fp16=True,
    )


def _write_results(
    recipe: ReidRecipe, test_sets: dict[str, TestSet], embedder: Embedder, initial_embedder: Embedder | None
) -> None:
    def score_test_sets(model: Embedder) -> dict[str, dict[str, float]]:
        return {
            label: evaluate_embedder(model, *test_set, rerank=recipe.rerank) for label, test_set in test_sets.items()
        }

    config = recipe.model_dump(mode="json", by_alias=True)
    results = {"scores": score_test_sets(embedder), "seed": recipe.seed, "config": config}
    if initial_embedder:
        results["scores_before"] = score_test_sets(initial_embedder)
    (recipe.output_directory / "results.json").write_text(json.dumps(results, indent=2) + "\n")


def _build_initial_network(recipe: ReidRecipe) -> BaseEmbedder:
    network = build_embedder(EmbedderConfig(**recipe.network_options), recipe.pretrained and not recipe.initial_model)
    if recipe.initial_model:
        load_initial_weights(network, REID_SPEC, recipe.initial_model, OPTIONAL_LAYER_TYPES)
    freeze_modules(network, recipe.frozen_modules)
    return network


def _run_classification(recipe: ReidRecipe, input_format: InputFormat, device: Device, validate: Validator) -> None:
    sampler = ReidBatchSampler(recipe.training_datasets, recipe.width, recipe.height)
    model = ReidLoss(_build_initial_network(recipe), torch.from_numpy(sampler.dataset_indices), recipe.loss_config)
    mean, std = torch.tensor([input_format.mean, input_format.std], device=device)

    def sample_batch(generator: np.random.Generator) -> tuple[Image, IntArray]:
        return sampler.sample_batch(recipe.batch_size, recipe.augmentation, recipe.augmentation_strength, generator)

    def compute_batch_loss(batch: tuple[Image, IntArray]) -> Tensor:
        crops, labels = (torch.from_numpy(array).to(device) for array in batch)
        with create_autocast(device):
            return model(((crops - mean) / std).permute(0, 3, 1, 2), labels)

    def validate_ema_model(ema_model: ReidLoss, step: int) -> dict[str, float]:
        return validate(ema_model.network, step, sample_int8_batches(sample_batch, step, recipe))

    train_model(model, sample_batch, compute_batch_loss, validate_ema_model, recipe, device)


def _run_adaptation(recipe: ReidRecipe, input_format: InputFormat, device: Device, validate: Validator) -> None:
    crop_sets = [load_crop_set(dataset, device) for dataset in recipe.training_datasets]
    if recipe.initial_model:
        network = SiglipNet()
        load_initial_weights(network, REID_SPEC, recipe.initial_model, ())
    else:
        network = SiglipNet(read_published_state(find_checkpoint(SIGLIP2_BASE, recipe.base_directory)))
    network.add_adapters()

    def validate_merged_model(ema_model: SiglipNet, step: int) -> dict[str, float]:
        adapter_state = ema_model.get_adapter_state()
        compact_state = {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in adapter_state.items()}
        save_file(compact_state, recipe.output_directory / "adapters.safetensors")
        merged_model = copy.deepcopy(ema_model)
        fuse_layers(merged_model)
        return validate(merged_model, step, [])

    train_adapters(network, input_format, crop_sets, recipe, validate_merged_model)


def _run_distillation(recipe: ReidRecipe, input_format: InputFormat, device: Device, validate: Validator) -> None:
    crop_sets = [load_crop_set(dataset, device) for dataset in recipe.training_datasets]
    teacher_weights = find_torch_weights(REID_SPEC, recipe.teacher)
    teacher = load_torch_network(REID_SPEC, teacher_weights)
    assert isinstance(teacher, BaseEmbedder)
    student = _build_initial_network(recipe)
    if sum(student.sizes) != sum(teacher.sizes):
        raise UserError(
            f"the teacher {recipe.teacher} must have the student's embedding size, {sum(student.sizes)}, "
            f"got {sum(teacher.sizes)}"
        )

    def validate_student(ema_model: BaseEmbedder, step: int) -> dict[str, float]:
        is_quantized = recipe.int8 and step >= recipe.steps
        int8_batches = sample_calibration_batches(crop_sets, input_format.size) if is_quantized else []
        return validate(ema_model, step, int8_batches)

    teacher_format = InputFormat.from_card(teacher_weights.card)
    train_student(student, input_format, teacher, teacher_format, crop_sets, recipe, validate_student)


def _get_dataset_label(dataset: ReidDatasetConfig, all_datasets: list[ReidDatasetConfig]) -> str:
    has_unique_layout = [other.layout for other in all_datasets].count(dataset.layout) == 1
    return dataset.layout if has_unique_layout else str(dataset.directory)


def _check_disjoint(held_out_samples: list[Sample], training_samples: list[Sample]) -> None:
    held_out_paths = {sample.path.resolve() for sample in held_out_samples}
    shared_paths = held_out_paths & {sample.path.resolve() for sample in training_samples}
    if shared_paths:
        raise UserError(
            f"{min(shared_paths)} would be both trained and measured on; set a different `half` for each use of the set"
        )


def _subsample_people(queries: list[Sample], gallery: list[Sample]) -> TestSet:
    """Return the samples of at most VALIDATION_PERSON_COUNT evenly spaced people, so that validation is fast."""
    people = list_matchable_people(queries, gallery)
    stride = math.ceil(len(people) / VALIDATION_PERSON_COUNT)
    selected_people = set(people[::stride])
    return (
        [sample for sample in queries if sample.person in selected_people],
        [sample for sample in gallery if sample.person in selected_people],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    recipe = read_reid_recipe(parser.parse_args().recipe)
    print(train_embedder(recipe, choose_device("auto")))


if __name__ == "__main__":
    main()
