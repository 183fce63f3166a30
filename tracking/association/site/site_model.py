"""Embedding centering and thresholds that are fitted to a site's sightings, without labels. They are never stored."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from gallery.records import Sighting
from runtime.common.embeddings import l2_normalize
from runtime.common.types import BoolArray, FloatArray, IntArray
from tracking.association.config import DEFAULT_CONFIG, AssociationConfig
from tracking.association.constraints import compute_cooccurrence_mask, compute_time_gaps
from tracking.association.site.similarity_calibration import Calibration, build_views, fit_calibration
from tracking.association.site.transition_model import TransitionHistogram, TransitionModel
from tracking.association.site.whitening import WhitenedSimilarity
from tracking.association.thresholds import MatchThresholds

Centers = Mapping[str | None, FloatArray | float]
"""The embedding to subtract, by camera name. The key None stands for the whole site."""


class Embedded(Protocol):
    """A sighting, a reference or a query. `camera` is None for an uploaded image."""

    @property
    def camera(self) -> str | None: ...
    @property
    def embedding(self) -> FloatArray: ...


class CameraMean(NamedTuple):
    embedding: FloatArray
    person_count: float


class SiteModel:
    """Immutable, so threads can share it.

    Identification and search compare the results of `center_embeddings` with `name_threshold` and `relaxed_threshold`.
    Clustering compares those of `center_association_embeddings` with `compute_association_thresholds`.
    """

    def __init__(
        self,
        sightings: Sequence[Sighting],
        thresholds: MatchThresholds,
        histogram: TransitionHistogram | None = None,
        config: AssociationConfig = DEFAULT_CONFIG,
        name_count: int = 0,
    ) -> None:
        """Fit the model to `sightings`.

        `histogram` holds transitions that were counted beyond `sightings`, and is modified. `name_count` is the number
        of registered identities that a sighting could currently be assigned to.
        """
        self.thresholds = thresholds
        self.config = config
        sample = filter_reliable_sightings(sightings, config)
        histogram = histogram or TransitionHistogram()
        is_fixed = thresholds.is_association_threshold_fixed
        cameras = sorted({sighting.camera for sighting in sample})
        self._camera_indices = {camera: index for index, camera in enumerate(cameras, 1)}

        camera_means = compute_camera_means(sample, thresholds.name_threshold)
        centering_prior_count = config.half_centering_person_count - config.min_centering_person_count
        self._name_centers = _shrink_means(camera_means, config.min_centering_person_count, centering_prior_count)
        self._association_centers = (
            self._name_centers if is_fixed else _shrink_means(camera_means, 0, config.prior_person_count)
        )

        cooccurrence_mask = compute_cooccurrence_mask(sample, sample) if sample else np.zeros((0, 0), bool)
        views = build_views(sample, self._get_camera_indices(sample))
        name_embeddings = self.center_embeddings(sample)
        self._calibration, view_probabilities = fit_calibration(
            views, self.center_association_embeddings(sample), cooccurrence_mask, thresholds, config
        )
        name_calibration, _ = fit_calibration(views, name_embeddings, cooccurrence_mask, thresholds, config)

        self._threshold_offset = 0.0
        if sample:
            cosines = name_embeddings @ name_embeddings.T
            self._threshold_offset = compute_threshold_offset(
                sample, cosines, np.triu(cooccurrence_mask, 1), thresholds.association_threshold, config
            )
            match_probabilities = view_probabilities[np.ix_(views.view_indices, views.view_indices)]
            self.count_pairs(histogram, sample, sample, cosines, None if is_fixed else match_probabilities)

        person_count = len({sighting.identity_id for sighting in sample})
        self._new_person_probability = max(config.min_new_person_probability, (person_count + 1) / (len(sample) + 2))
        prior_rate = config.prior_match_rate if is_fixed else max(config.prior_match_rate, 1 / (person_count + 2))
        self._transition_model = TransitionModel(histogram, prior_rate, config.prior_match_rate)
        self.name_threshold, self.relaxed_threshold = self._compute_name_thresholds(name_calibration, name_count)
        # A small site does not lower this threshold, since a visitor may resemble a registered person who is absent.
        self.anchor_threshold = max(self.name_threshold, thresholds.name_threshold)
        # The lowest similarity of a named sighting with a reference. It applies where the cluster is an anchor.
        self.candidate_threshold = self.relaxed_threshold
        if not thresholds.is_name_threshold_fixed:
            self.candidate_threshold -= thresholds.threshold_step_per_decade
        self._sample = sample

    def center_embeddings(self, items: Sequence[Embedded]) -> FloatArray:
        """Return unit embeddings of shape (items, dimensions), less the mean of their camera, or else of the site."""
        return _subtract_centers(items, self._name_centers)

    def center_association_embeddings(self, sightings: Sequence[Sighting]) -> FloatArray:
        """Like `center_embeddings`, but from the first person on; the association thresholds allow for the shift."""
        return _subtract_centers(sightings, self._association_centers)

    def compute_whitened_similarities(self, people: FloatArray, references: FloatArray) -> FloatArray:
        """Compare results of `center_embeddings` for `anchor_threshold`. The shape is (people, references)."""
        if not self._sample:
            return np.asarray(people @ references.T)
        return self._whitened_similarity.compute_similarities(people, references)

    def compute_association_thresholds(self, first: Sequence[Sighting], second: Sequence[Sighting]) -> FloatArray:
        """Return the cosine at which each pair has a match probability of 0.5, with shape (len(first), len(second))."""
        match_rates = self._transition_model.compute_pair_rates(first, second)
        if self.thresholds.is_association_threshold_fixed:
            rarities = self.config.nominal_match_rate / match_rates
            return self._increase_threshold(self.thresholds.association_threshold, rarities)
        # The alternative to a link is a new person. The odds are capped, so that no prior suffices without appearance.
        odds = np.minimum(match_rates / self._new_person_probability, 1)
        camera_pairs = (self._get_camera_indices(first)[:, None], self._get_camera_indices(second))
        reliabilities = self._compute_reliabilities(first)[:, None] * self._compute_reliabilities(second)
        calibrated_thresholds = self._calibration.compute_thresholds(camera_pairs, odds, reliabilities)
        return np.asarray(np.minimum(calibrated_thresholds, (1 + self.thresholds.association_threshold) / 2))

    def count_pairs(
        self,
        histogram: TransitionHistogram,
        new_sightings: Sequence[Sighting],
        all_sightings: Sequence[Sighting],
        cosines: FloatArray,
        match_probabilities: FloatArray | None = None,
    ) -> None:
        """Add to `histogram` the pairs that could show the same person.

        `all_sightings` begins with `new_sightings`. Both arrays have shape (new sightings, all sightings), and
        `cosines` are those of `center_embeddings`.
        """
        is_in_window = compute_time_gaps(new_sightings, all_sightings) <= self.thresholds.association_window_seconds
        is_possible = is_in_window & ~compute_cooccurrence_mask(new_sightings, all_sightings)
        certain_mask = cosines >= self._increase_threshold(self.thresholds.name_threshold, 1)
        histogram.add_pairs(new_sightings, all_sightings, np.triu(is_possible, 1), certain_mask, match_probabilities)

    @cached_property
    def _whitened_similarity(self) -> WhitenedSimilarity:
        """Fitted on first use, so that a site without names does not pay for it."""
        return WhitenedSimilarity(self._sample, self.center_embeddings(self._sample), self.config)

    def _compute_name_thresholds(self, calibration: Calibration, name_count: int) -> tuple[float, float]:
        """Return the site's name threshold and relaxed threshold.

        The embedder's thresholds rise on a busy site. On a site with few people, they fall toward the calibrated
        threshold as matches between its cameras accumulate.
        """
        thresholds = self.thresholds
        config = self.config
        window_seconds = thresholds.association_window_seconds
        name_threshold = self._increase_for_window(thresholds.name_threshold, window_seconds)
        relaxed_threshold = self._increase_for_window(thresholds.relaxed_threshold, config.presence_window_seconds)
        if thresholds.is_name_threshold_fixed:
            return name_threshold, min(name_threshold, relaxed_threshold)

        # Any of the site's people could resemble any name, so the likelihood ratio must outweigh every such pair.
        person_count = 1 / self._transition_model.compute_match_rate(window_seconds)
        decade_count = np.log10(person_count * max(person_count, name_count))
        step = thresholds.threshold_step_per_decade
        calibrated_threshold = calibration.compute_site_midpoint(config.enrollment_reliability) + step * decade_count
        calibrated_threshold += self._threshold_offset * (1 - calibrated_threshold)
        calibration_weight = calibration.match_count / (calibration.match_count + config.prior_person_count)
        name_threshold -= calibration_weight * max(0.0, name_threshold - float(calibrated_threshold))
        calibrated_relaxed_threshold = name_threshold - step * float(np.log10(config.presence_odds_ratio))
        relaxed_threshold += calibration_weight * (calibrated_relaxed_threshold - relaxed_threshold)
        return name_threshold, min(name_threshold, relaxed_threshold)

    def _get_camera_indices(self, sightings: Sequence[Sighting]) -> IntArray:
        return np.array([self._camera_indices.get(sighting.camera, 0) for sighting in sightings], int)

    def _compute_reliabilities(self, sightings: Sequence[Sighting]) -> FloatArray:
        """Return the expected cosine between each embedding and the embedding of a long, clear view."""
        weights = np.array([sighting.weight for sighting in sightings], np.float32).clip(1e-6)
        return np.asarray(np.sqrt(weights / (weights + self.config.half_reliability_seconds)))

    def _increase_for_window(self, threshold: float, window_seconds: float) -> float:
        """Increase `threshold` according to the rate of certain matches among pairs up to `window_seconds` apart."""
        match_rate = self._transition_model.compute_certain_match_rate(window_seconds)
        return float(self._increase_threshold(threshold, self.config.nominal_match_rate / match_rate))

    def _increase_threshold(self, threshold: float, rarity: FloatArray | float) -> FloatArray:
        """Apply the site's offset, and divide the false match rate by `rarity`, moving at most halfway to 1."""
        threshold += self._threshold_offset * (1 - threshold)
        increase = self.thresholds.threshold_step_per_decade * np.log10(np.maximum(rarity, 1))
        return np.asarray(np.minimum(threshold + increase, (1 + threshold) / 2))


def filter_reliable_sightings(sightings: Sequence[Sighting], config: AssociationConfig) -> list[Sighting]:
    """Return the color sightings with a weight >= `config.min_sample_weight`."""
    return [
        sighting for sighting in sightings if sighting.weight >= config.min_sample_weight and not sighting.monochrome
    ]


def compute_camera_means(sightings: Sequence[Sighting], same_person_threshold: float) -> dict[str | None, CameraMean]:
    """Return the mean of each camera, and under the key None that of the site.

    Each person has the same weight, so that a frequent visitor does not dominate a mean. Identities with a cosine
    >= `same_person_threshold` divide that weight between them, because they may be the same person on several days.
    """
    embeddings_by_camera: dict[str | None, dict[int, list[FloatArray]]] = defaultdict(lambda: defaultdict(list))
    for sighting in sightings:
        for camera in (sighting.camera, None):
            embeddings_by_camera[camera][sighting.identity_id].append(sighting.embedding)
    camera_means = {}
    for camera, embeddings_by_identity in embeddings_by_camera.items():
        identity_means = np.stack([np.mean(embeddings, 0) for embeddings in embeddings_by_identity.values()])
        unit_means = l2_normalize(identity_means)
        duplicate_counts = (unit_means @ unit_means.T >= same_person_threshold).sum(1).clip(1)
        weights = 1 / duplicate_counts
        mean_embedding = np.average(identity_means, 0, weights).astype(np.float32)
        camera_means[camera] = CameraMean(mean_embedding, float(weights.sum()))
    return camera_means


def compute_threshold_offset(
    sightings: Sequence[Sighting],
    cosines: FloatArray,
    negative_mask: BoolArray,
    association_threshold: float,
    config: AssociationConfig,
) -> float:
    """Return the fraction of the distance to 1 by which thresholds rise where negative pairs are similar.

    Uniforms are the typical cause. Both arrays have shape (sightings, sightings); `negative_mask` marks each pair once.
    """
    identity_ids = np.array([sighting.identity_id for sighting in sightings])
    identity_pairs = np.sort(identity_ids[np.argwhere(negative_mask)], 1)
    pair_count = len(np.unique(identity_pairs, axis=0))
    if not pair_count:
        return 0.0
    excess = np.quantile(cosines[negative_mask], config.impostor_quantile) - association_threshold
    excess_fraction = max(0, float(excess)) / (1 - association_threshold)
    return excess_fraction * pair_count / (pair_count + config.prior_impostor_pair_count)


def _subtract_centers(items: Sequence[Embedded], centers: Centers) -> FloatArray:
    """Return unit embeddings, less the center of their camera or, if that has none, of the site."""
    embeddings = np.array([item.embedding for item in items]) if items else np.zeros((0, 1))
    rows_by_camera = defaultdict(list)
    for row, item in enumerate(items):
        rows_by_camera[item.camera].append(row)
    for camera, rows in rows_by_camera.items():
        embeddings[rows] -= centers.get(camera, centers[None])
    return l2_normalize(embeddings)


def _shrink_means(camera_means: Mapping[str | None, CameraMean], ignored_count: float, prior_count: float) -> Centers:
    """Scale each mean by n / (n + `prior_count`), where n is its number of people beyond `ignored_count`."""
    centers: dict[str | None, FloatArray | float] = {None: 0.0}
    for camera, (mean_embedding, person_count) in camera_means.items():
        effective_count = max(0.0, person_count - ignored_count)
        centers[camera] = mean_embedding * (effective_count / (effective_count + prior_count))
    return centers
