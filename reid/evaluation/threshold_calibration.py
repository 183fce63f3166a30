"""Calibrate an embedder's similarity thresholds to target false match rates."""

import math
from typing import Any

import numpy as np

from reid.datasets.loaders import ReidDatasetConfig, Sample, read_split
from reid.inference import Embedder
from runtime.common.errors import UserError
from runtime.common.types import FloatArray
from runtime.model_card import ThresholdsFit

FALSE_MATCH_RATES = {"link_score": 2e-3, "name_score": 1e-4}  # for each key of a card's `thresholds`
MIN_PERSON_COUNT = 50
MIN_NEGATIVE_PAIR_COUNT = 50_000
MAX_CALIBRATION_CROPS = 4000
MAX_TRANSFER_CROPS = 1000
MIN_STD = 1e-6


def select_calibration_samples(dataset: ReidDatasetConfig) -> list[Sample]:
    """Return at most MAX_CALIBRATION_CROPS evenly spaced samples of the queries and the gallery of `dataset`."""
    samples = list(dict.fromkeys(read_split(dataset, "query") + read_split(dataset, "gallery")))
    if dataset.layout == "market1501":
        # The distractors, labeled as person 0, include partial crops of the other people.
        samples = [sample for sample in samples if sample.person != "0"]
    stride = max(1, math.ceil(len(samples) / MAX_CALIBRATION_CROPS))
    samples = samples[::stride]
    _, crop_counts = np.unique([sample.person for sample in samples], return_counts=True)
    negative_pair_count = int(len(samples) ** 2 - (crop_counts**2).sum()) // 2
    if len(crop_counts) < MIN_PERSON_COUNT or negative_pair_count < MIN_NEGATIVE_PAIR_COUNT:
        raise UserError(
            f"thresholds need {MIN_PERSON_COUNT} people and {MIN_NEGATIVE_PAIR_COUNT:,} pairs of crops of different "
            f"people, or about 320 crops; {dataset.directory} has {len(crop_counts)} people and "
            f"{negative_pair_count:,} pairs"
        )
    return samples


def fit_thresholds(embedder: Embedder, samples: list[Sample]) -> dict[str, Any]:
    """Return the ModelCard fields `thresholds` and `thresholds_fit` that give FALSE_MATCH_RATES on `samples`.

    The true match rates are measured on pairs of crops of the same person from different cameras.
    """
    embeddings = embedder.embed_files([sample.path for sample in samples])
    people, person_indices = np.unique([sample.person for sample in samples], return_inverse=True)
    _, camera_indices = np.unique([sample.camera for sample in samples], return_inverse=True)
    rows, columns = np.triu_indices(len(samples), 1)
    similarities = (embeddings @ embeddings.T)[rows, columns]
    is_same_person = person_indices[rows] == person_indices[columns]
    is_cross_camera = camera_indices[rows] != camera_indices[columns]
    positives = similarities[is_same_person & is_cross_camera]
    negatives = similarities[~is_same_person]

    thresholds = {name: round(float(np.quantile(negatives, 1 - rate)), 3) for name, rate in FALSE_MATCH_RATES.items()}
    true_match_rates = {}
    if len(positives):
        true_match_rates = {name: round(float(np.mean(positives >= value)), 3) for name, value in thresholds.items()}
    thresholds_fit = ThresholdsFit(
        person_count=len(people), false_match_rates=FALSE_MATCH_RATES, true_match_rates=true_match_rates
    )
    return {"thresholds": thresholds, "thresholds_fit": thresholds_fit}


def transfer_thresholds(source: Embedder, target: Embedder, samples: list[Sample]) -> dict[str, Any]:
    """Return the ModelCard fields that transfer the thresholds of `source` to `target`, which was fine-tuned from it.

    Each threshold stays as many standard deviations above the mean similarity of different people in `samples`. It is
    never lowered, because `target` may have been trained on these people.
    """
    source_card = source.weights.card
    if not source_card.thresholds:
        return {}
    stride = math.ceil(len(samples) / MAX_TRANSFER_CROPS)
    samples = samples[::stride]
    people = np.array([sample.person for sample in samples])
    is_impostor_pair = people[:, None] != people

    def compute_impostor_similarities(embedder: Embedder) -> FloatArray:
        embeddings = embedder.embed_files([sample.path for sample in samples])
        return (embeddings @ embeddings.T)[is_impostor_pair]

    source_similarities = compute_impostor_similarities(source)
    target_similarities = compute_impostor_similarities(target)
    thresholds = {}
    for name, threshold in source_card.thresholds.items():
        standard_score = (threshold - source_similarities.mean()) / max(source_similarities.std(), MIN_STD)
        transferred = max(threshold, target_similarities.mean() + standard_score * target_similarities.std())
        upper_bound = (1 + threshold) / 2
        thresholds[name] = round(float(min(transferred, upper_bound)), 3)
    return {"thresholds": thresholds, "thresholds_fit": source_card.thresholds_fit}
