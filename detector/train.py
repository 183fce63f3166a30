"""Train the detector: `crosscam train detector RECIPE`, or `python -m detector.train RECIPE`."""

import argparse
import copy
import math
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from detector.calibration import fit_platt_scaling
from detector.constants import DYNAMIC_INPUT_SHAPE
from detector.evaluation import evaluate_detector
from detector.inference import Detector
from detector.models.yolov7 import Yolo
from detector.spec import DETECTOR_SPEC
from detector.training.annotations import AnnotatedImage, load_annotated_images
from detector.training.crop_sampler import DEFAULT_CROP_CONFIGS, DetectionBatchSampler, sample_crop_config
from detector.training.loading import load_batches
from detector.training.losses import AnchorFreeLoss, AnchorLoss
from detector.training.recipe import DetectorRecipe
from detector.training.timed_training import train_with_time_limit
from detector.training.visualization import draw_samples
from runtime.common.errors import UserError
from runtime.common.types import FloatArray, Image
from runtime.device import Device, choose_device
from runtime.export import save_model
from runtime.model_card import ModelCard
from runtime.model_files import update_card
from runtime.process_setup import configure_environment
from runtime.training.config import read_recipe
from runtime.training.initialization import load_initial_weights
from runtime.training.layers import MultiscaleAttention
from runtime.training.trainer import create_autocast, freeze_modules, sample_int8_batches, train_model

MAX_FALLBACK_VALIDATION_IMAGES = 200


def train_detector(recipe: DetectorRecipe, device: Device) -> Path:
    """Train or resume the run of `recipe`, and return the path of the ONNX model."""
    sampler = DetectionBatchSampler(
        recipe.training_datasets,
        recipe.occlusion_probability,
        recipe.rotation_probability,
        recipe.low_light_probability,
    )
    crop_configs = recipe.crop_configs or DEFAULT_CROP_CONFIGS
    validation_images = _load_validation_images(recipe, sampler)

    torch.manual_seed(recipe.seed)
    network = Yolo(recipe.variant, recipe.attention).to(device)
    if recipe.initial_model:
        load_initial_weights(network, DETECTOR_SPEC, recipe.initial_model, (MultiscaleAttention,))
    freeze_modules(network, recipe.frozen_modules)
    criterion = AnchorFreeLoss() if network.anchors is None else AnchorLoss(network.anchors)

    def sample_batch(generator: np.random.Generator) -> tuple[Image, FloatArray]:
        return sampler.sample_batch(sample_crop_config(crop_configs, generator), generator)

    def compute_batch_loss(batch: tuple[Image, FloatArray]) -> Tensor:
        images, targets = (torch.from_numpy(array).to(device) for array in batch)
        with create_autocast(device):
            maps = network.forward_maps(images.permute(0, 3, 1, 2) / 255)
        return criterion(maps, targets.float())

    def save_and_validate(ema_model: Yolo, step: int) -> dict[str, float]:
        if recipe.average_with and step >= recipe.steps:
            _average_weights(ema_model, recipe.average_with)
        int8_batches = sample_int8_batches(sample_batch, step, recipe)
        card = _create_card(recipe, step)
        save_model(DETECTOR_SPEC, ema_model, recipe.model_path, card, calibration_batches=int8_batches)
        return _validate_saved_model(recipe, device, validation_images)

    if recipe.max_seconds is None:
        train_model(network, sample_batch, compute_batch_loss, save_and_validate, recipe, device)
    else:
        with closing(load_batches(sampler, crop_configs, recipe.seed, recipe.worker_count)) as batches:
            train_with_time_limit(
                network, batches, save_and_validate, recipe, device, recipe.max_seconds, recipe.cuda_graphs
            )
    return recipe.model_path


def _load_validation_images(recipe: DetectorRecipe, sampler: DetectionBatchSampler) -> list[AnnotatedImage]:
    """Return the images of the validation sets or, without any, evenly spaced training images that contain people."""
    images = [annotated for dataset in recipe.validation_datasets for annotated in load_annotated_images(dataset)]
    if not images:
        positive_images = [annotated for annotated, _ in sampler.samples if len(annotated.boxes)]
        stride = math.ceil(len(positive_images) / MAX_FALLBACK_VALIDATION_IMAGES)
        images = positive_images[::stride]
    if not any(len(annotated.boxes) for annotated in images):
        raise UserError("the labels of the validation sets contain no people")
    return images


def _average_weights(network: Yolo, model: str) -> None:
    """Replace each tensor of `network` by its mean with the same tensor of `model`, which is a name or a path."""
    other_network = copy.deepcopy(network)
    load_initial_weights(other_network, DETECTOR_SPEC, model, ())
    other_state = other_network.state_dict()
    for name, tensor in network.state_dict().items():
        tensor.copy_((tensor + other_state[name]) / 2)


def _create_card(recipe: DetectorRecipe, step: int) -> ModelCard:
    return ModelCard(
        network={"size": recipe.variant, "attention": recipe.attention},
        training_steps=step,
        input_shape=DYNAMIC_INPUT_SHAPE,
        mean=DETECTOR_SPEC.mean,
        std=DETECTOR_SPEC.std,
        supports_fp16=True,
    )


def _validate_saved_model(recipe: DetectorRecipe, device: Device, images: list[AnnotatedImage]) -> dict[str, float]:
    """Score the saved model on `images` and draw samples. If the images are held out, calibrate its scores too."""
    detector = Detector(recipe.get_model_file(device), device)
    result = evaluate_detector(detector, images)
    if recipe.validation_datasets:
        detector.calibration = fit_platt_scaling(result.scores, result.is_true_positive)
        update_card(detector.weights, calibration=detector.calibration)
    draw_samples(detector, images, recipe.output_directory / "samples.jpg")
    return {name: result.metrics[name] for name in ("AP50", "AP50-95")}


def main() -> None:
    configure_environment()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    recipe = read_recipe(DetectorRecipe, parser.parse_args().recipe)
    print(train_detector(recipe, choose_device("auto")))


if __name__ == "__main__":
    main()
