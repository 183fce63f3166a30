"""Learn without labels the similarity of positive and of negative pairs, for each pair of cameras.

Positive pairs are mutual best matches between two cameras, each weighted by its posterior probability, which
expectation-maximization estimates. A mutual best match exists even between cameras that share nobody, so the fraction
of people that two cameras share is estimated with it.

Negative pairs on the same camera are concurrent sightings. They do not represent two cameras, because centering lowers
the cosines among a camera's few people. Between two cameras, the negative pairs are all that are not positive.

A *view* is all sightings of an identity on a camera. Counting views gives each person the same weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from gallery.records import Sighting
from runtime.common.types import BoolArray, FloatArray, IntArray
from tracking.association.config import AssociationConfig
from tracking.association.thresholds import MatchThresholds


@dataclass(frozen=True)
class Views:
    """The views of a sample of sightings, sorted by camera."""

    view_indices: IntArray  # for each sighting
    camera_indices: IntArray  # for each view
    averaging_matrix: csr_array  # views x sightings; each row holds weights that sum to 1

    def average_embeddings(self, embeddings: FloatArray) -> FloatArray:
        """The inner product of two results is the mean cosine between the two views' sightings."""
        return np.asarray(self.averaging_matrix @ embeddings)


@dataclass(frozen=True)
class Calibration:
    """Arrays are indexed by two camera indices. Index 0 stands for any camera that was not in the sample."""

    negative_means: FloatArray  # the mean cosine of negative pairs
    separations: FloatArray  # how much higher the mean cosine of positive pairs is
    decade_steps: FloatArray  # the rise in cosine that multiplies the likelihood ratio by 10
    match_count: float  # the expected number of positive pairs behind `separations`

    def compute_thresholds(
        self, pairs: tuple[IntArray, IntArray], odds: FloatArray, reliabilities: FloatArray
    ) -> FloatArray:
        """Return the cosine at which "same person" has a probability of 0.5.

        `pairs` are camera indices and `odds` are the prior odds of "same person". `reliabilities`, from 0 to 1, are the
        fraction of the separation that the noise in each pair's embeddings leaves.
        """
        midpoints = self.negative_means[pairs] + self.separations[pairs] * reliabilities / 2
        return np.asarray(midpoints - self.decade_steps[pairs] / reliabilities * np.log10(odds))

    def compute_site_midpoint(self, reliability: float) -> float:
        """Return the cosine at which the likelihood ratio is 1, for an unknown camera, as of an enrollment image."""
        return float(self.negative_means[0, 0] + self.separations[0, 0] * reliability / 2)


def build_views(sightings: Sequence[Sighting], camera_indices: IntArray) -> Views:
    identity_ids = np.array([sighting.identity_id for sighting in sightings], int)
    keys, view_indices = np.unique(np.c_[camera_indices, identity_ids], axis=0, return_inverse=True)
    view_indices = view_indices.ravel()
    weights = np.array([sighting.weight for sighting in sightings])
    fractions = (weights / np.bincount(view_indices, weights)[view_indices]).astype(np.float32)
    shape = (len(keys), len(sightings))
    return Views(view_indices, keys[:, 0], csr_array((fractions, (view_indices, np.arange(len(sightings)))), shape))


def fit_calibration(
    views: Views,
    embeddings: FloatArray,
    cooccurrence_mask: BoolArray,
    thresholds: MatchThresholds,
    config: AssociationConfig,
) -> tuple[Calibration, FloatArray]:
    """Return the calibration, and for each pair of views the probability that they show the same person.

    `embeddings` and `cooccurrence_mask` are by sighting. Each estimate is shrunk toward the site's, and the site's
    toward the embedder's card, with the weight of `config.prior_person_count` people.
    """
    prior_count = config.prior_person_count
    view_embeddings = views.average_embeddings(embeddings)
    cosines = view_embeddings @ view_embeddings.T
    camera_count = views.camera_indices.max(initial=0) + 1
    same_camera_means, negative_variance = _fit_same_camera_negatives(
        views, cosines, cooccurrence_mask, thresholds.negative_mean, prior_count
    )

    # Arrays by camera pair are flat, and only the pairs with a lower first index are filled.
    shape = (camera_count, camera_count)
    view_counts = np.bincount(views.camera_indices, minlength=camera_count)
    camera_sums = np.zeros((camera_count, embeddings.shape[1]))
    np.add.at(camera_sums, views.camera_indices, view_embeddings)
    cosine_sums = np.triu(camera_sums @ camera_sums.T, 1).ravel()
    pair_counts = np.triu(np.outer(view_counts, view_counts), 1).ravel()
    max_match_counts = np.triu(np.minimum.outer(view_counts, view_counts), 1).ravel()

    first_views, second_views = _find_mutual_best_matches(cosines, views.camera_indices)
    pair_indices = np.ravel_multi_index((views.camera_indices[first_views], views.camera_indices[second_views]), shape)
    match_cosines = cosines[first_views, second_views]
    candidate_counts = np.maximum.outer(view_counts, view_counts).ravel()[pair_indices]

    # Centering stretches the range from the negative mean to 1, so cosines are scored as fractions of that range.
    card_separation = (thresholds.association_threshold - thresholds.negative_mean) / (1 - thresholds.negative_mean)
    card_step = thresholds.threshold_step_per_decade / (1 - thresholds.negative_mean)
    separations = np.full(len(pair_counts), card_separation)
    negative_means = _shrink_means(cosine_sums, pair_counts, thresholds.negative_mean, prior_count)
    shared_fractions = np.full(len(match_cosines), 0.5)
    for _ in range(config.em_iteration_count):
        scores = (match_cosines - negative_means[pair_indices]) / (1 - negative_means[pair_indices])
        log_ratios = np.log(10) * (scores - separations[pair_indices] / 2) / card_step
        probabilities = expit(log_ratios + np.log(shared_fractions / (1 - shared_fractions) / candidate_counts))
        match_counts = np.bincount(pair_indices, probabilities, len(pair_counts))
        match_sums = np.bincount(pair_indices, probabilities * match_cosines, len(pair_counts))
        score_sums = np.bincount(pair_indices, probabilities * scores, len(pair_counts))
        # A match is no evidence for itself, or a single similar negative pair would connect two cameras.
        site_fraction = (probabilities.sum() + 0.5) / (max_match_counts.sum() + 1)
        shared_fractions = (match_counts[pair_indices] - probabilities + site_fraction) / max_match_counts[pair_indices]
        negative_means = _shrink_means(
            cosine_sums - match_sums, pair_counts - match_counts, thresholds.negative_mean, prior_count
        )
        # Without the lower bound, the best of many negative pairs could pass for a poorly matching camera's positives.
        separations = _shrink_means(score_sums, match_counts, card_separation, prior_count).clip(card_separation)

    negative_means = _mirror_upper_triangle(negative_means.reshape(shape))
    np.fill_diagonal(negative_means[1:, 1:], same_camera_means[1:])
    ranges = 1 - negative_means
    separations = ranges * _mirror_upper_triangle(separations.reshape(shape))
    # Where negative pairs vary more than the card expects, as with uniforms, a cosine is weaker evidence.
    decade_steps = np.maximum(ranges * card_step, np.log(10) * negative_variance / separations)
    match_probabilities = np.eye(len(cosines), dtype=np.float32)
    match_probabilities[first_views, second_views] = probabilities
    match_probabilities[second_views, first_views] = probabilities
    calibration = Calibration(
        negative_means.astype(np.float32),
        separations.astype(np.float32),
        decade_steps.astype(np.float32),
        float(probabilities.sum()),
    )
    return calibration, match_probabilities


def _fit_same_camera_negatives(
    views: Views, cosines: FloatArray, cooccurrence_mask: BoolArray, prior_mean: float, prior_count: float
) -> tuple[FloatArray, float]:
    """Return each camera's mean cosine between concurrent views, and the variance about those means."""
    negative_mask = np.zeros(cosines.shape, bool)
    first_sightings, second_sightings = np.nonzero(cooccurrence_mask)
    negative_mask[views.view_indices[first_sightings], views.view_indices[second_sightings]] = True
    negative_mask = np.triu(negative_mask, 1)
    camera_indices = views.camera_indices[np.nonzero(negative_mask)[0]]
    camera_count = views.camera_indices.max(initial=0) + 1
    sums = np.bincount(camera_indices, cosines[negative_mask], camera_count)
    means = _shrink_means(sums, np.bincount(camera_indices, minlength=camera_count), prior_mean, prior_count)
    squared_deviations = (cosines[negative_mask] - means[camera_indices]) ** 2
    return means, float(squared_deviations.sum() / (len(squared_deviations) + prior_count**2))


def _shrink_means(sums: FloatArray, counts: FloatArray, prior: float, prior_count: float) -> FloatArray:
    """Return each group's mean, shrunk toward the overall mean, which is shrunk toward `prior`."""
    overall_mean = (sums.sum() + prior_count * prior) / (counts.sum() + prior_count)
    return np.asarray((sums + prior_count * overall_mean) / (counts + prior_count))


def _mirror_upper_triangle(matrix: FloatArray) -> FloatArray:
    return np.triu(matrix) + np.triu(matrix, 1).T


def _find_mutual_best_matches(cosines: FloatArray, camera_indices: IntArray) -> tuple[IntArray, IntArray]:
    """Return the pairs of views on different cameras of which each is the other's best match on its camera."""
    _, offsets, counts = np.unique(camera_indices, return_index=True, return_counts=True)
    is_best = np.zeros(cosines.shape, bool)
    for offset, count in zip(offsets, counts, strict=True):
        is_best[np.arange(len(cosines)), offset + cosines[:, offset : offset + count].argmax(1)] = True
    first_views, second_views = np.nonzero(is_best & is_best.T & (camera_indices[:, None] < camera_indices))
    return first_views, second_views
