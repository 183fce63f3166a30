"""Platt scaling: an affine map of logits that converts a network's raw scores to probabilities."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, log_expit, logit

from runtime.common.types import BoolArray, FloatArray

MIN_EXAMPLES_PER_CLASS = 100
# A calibrated score is at least this fraction of the raw score. Platt scaling alone would suppress low-confidence
# boxes, which in surveillance video are often occluded people.
MIN_RAW_SCORE_FRACTION = 0.2
EPSILON = 1e-6


def calibrate_scores(scores: FloatArray, calibration: Sequence[float] | None) -> FloatArray:
    """Convert raw `scores` to probabilities. `calibration` is (slope, offset), or None for the identity."""
    if calibration is None:
        return scores
    slope, offset = calibration
    probabilities = expit(slope * _compute_logits(scores) + offset)
    return np.maximum(probabilities, MIN_RAW_SCORE_FRACTION * scores)


def compute_raw_score(probability: float, calibration: Sequence[float] | None) -> float:
    """Return the raw score that `calibrate_scores` maps to `probability`."""
    if calibration is None:
        return probability
    slope, offset = calibration
    raw_score = float(expit((logit(probability) - offset) / slope))
    return min(raw_score, probability / MIN_RAW_SCORE_FRACTION)


def fit_platt_scaling(scores: FloatArray, is_true_positive: BoolArray) -> list[float] | None:
    """Return the maximum-likelihood [slope, offset] for raw `scores`.

    The result is None if there are fewer than MIN_EXAMPLES_PER_CLASS true positives or false positives.
    """
    from scipy.optimize import minimize

    if min(is_true_positive.sum(), (~is_true_positive).sum()) < MIN_EXAMPLES_PER_CLASS:
        return None
    logits = _compute_logits(scores)
    signs = np.where(is_true_positive, 1, -1)

    def compute_negative_log_likelihood(parameters: FloatArray) -> float:
        slope, offset = parameters
        return float(-log_expit(signs * (slope * logits + offset)).sum())

    solution = minimize(compute_negative_log_likelihood, np.array([1.0, 0.0]), bounds=[(0.1, 10), (-10, 10)])
    return [round(float(parameter), 3) for parameter in solution.x]


def _compute_logits(scores: FloatArray) -> FloatArray:
    return logit(scores.clip(EPSILON, 1 - EPSILON))
