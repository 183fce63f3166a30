"""The prior probability that two sightings show the same person, given only their cameras and their time gap.

It is learned without labels, from how often such pairs match. It therefore reflects the transit time between two
cameras, whether their fields of view overlap, and how many people a site sees.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from gallery.records import Sighting
from runtime.common.types import BoolArray, FloatArray, IntArray
from tracking.association.constraints import compute_time_gaps

GAP_BIN_EDGES = np.r_[0, 2.0 ** np.arange(1, 17)]  # upper edges, in seconds; the first bin holds overlapping pairs


class TransitionHistogram:
    """Counts of sighting pairs and of the matches among them.

    `counts` has shape (3, earlier camera, later camera, gap bin). Its planes hold the number of pairs, the number of
    certain matches, and the expected number of matches.
    """

    def __init__(self) -> None:
        self.camera_indices: dict[str, int] = {}  # index 0 stands for any camera that has not been counted
        self.counts = np.zeros((3, 1, 1, len(GAP_BIN_EDGES) + 1), np.float32)

    def add_pairs(
        self,
        first: Sequence[Sighting],
        second: Sequence[Sighting],
        pair_mask: BoolArray,
        certain_mask: BoolArray,
        match_probabilities: FloatArray | None = None,
    ) -> None:
        """Count the pairs in `pair_mask`, which must mark each pair only once.

        All arrays have shape (len(first), len(second)). `match_probabilities` applies outside `certain_mask`.
        """
        self._add_cameras({sighting.camera for sighting in (*first, *second)})
        bins = np.ravel_multi_index(_compute_bin_indices(self.camera_indices, first, second), self.counts.shape[1:])
        pair_counts, certain_counts, expected_counts = self.counts.reshape(3, -1)
        certain_bins = bins[pair_mask & certain_mask]
        np.add.at(pair_counts, bins[pair_mask], np.float32(1))
        np.add.at(certain_counts, certain_bins, np.float32(1))
        np.add.at(expected_counts, certain_bins, np.float32(1))
        if match_probabilities is not None:
            likely_mask = pair_mask & ~certain_mask & (match_probabilities > 0)
            np.add.at(expected_counts, bins[likely_mask], match_probabilities[likely_mask])

    def _add_cameras(self, cameras: set[str]) -> None:
        new_cameras = sorted(cameras - self.camera_indices.keys())
        for camera in new_cameras:
            self.camera_indices[camera] = len(self.camera_indices) + 1
        if new_cameras:
            camera_padding = (0, len(new_cameras))
            self.counts = np.pad(self.counts, ((0, 0), camera_padding, camera_padding, (0, 0)))


class TransitionModel:
    """Smoothed match rates. A gap bin's prior is the next shorter bin, and a camera pair's prior is the whole site."""

    def __init__(self, histogram: TransitionHistogram, prior_rate: float, certain_prior_rate: float) -> None:
        """The prior rates are the assumed fractions of all matches and of certain matches, before any is counted."""
        self._camera_indices = histogram.camera_indices
        pair_counts, _, match_counts = histogram.counts
        site_pair_counts, site_certain_counts, site_match_counts = histogram.counts.sum((1, 2), float)
        self._pair_counts_by_gap = site_pair_counts
        self._certain_rates_by_gap = _compute_rates_by_gap(site_certain_counts, site_pair_counts, certain_prior_rate)
        self._rates_by_gap = _compute_rates_by_gap(site_match_counts, site_pair_counts, prior_rate)
        camera_pair_factors = _smooth_rates(match_counts.sum(2), pair_counts @ self._rates_by_gap, 1)
        self._rates = _smooth_rates(match_counts, pair_counts, camera_pair_factors[..., None] * self._rates_by_gap)

    def compute_pair_rates(self, first: Sequence[Sighting], second: Sequence[Sighting]) -> FloatArray:
        """Return the prior match probability of each pair, with shape (len(first), len(second))."""
        return self._rates[_compute_bin_indices(self._camera_indices, first, second)]

    def compute_certain_match_rate(self, max_gap_seconds: float) -> float:
        """Return the rate of certain matches over all cameras, in the bins up to that of `max_gap_seconds`."""
        return self._average_rates(self._certain_rates_by_gap, max_gap_seconds)

    def compute_match_rate(self, max_gap_seconds: float) -> float:
        """Like `compute_certain_match_rate`, but including the likely matches."""
        return self._average_rates(self._rates_by_gap, max_gap_seconds)

    def _average_rates(self, rates_by_gap: FloatArray, max_gap_seconds: float) -> float:
        bin_count = int(np.searchsorted(GAP_BIN_EDGES, max_gap_seconds)) + 1
        return float(np.average(rates_by_gap[:bin_count], weights=self._pair_counts_by_gap[:bin_count] + 1))


def _smooth_rates(match_counts: FloatArray, pair_counts: FloatArray, prior_rates: FloatArray | float) -> FloatArray:
    """Return the match rates after adding a pseudo-count of 1 match in 1 / `prior_rates` pairs."""
    return (match_counts + 1) / (pair_counts + 1 / prior_rates)


def _compute_rates_by_gap(match_counts: FloatArray, pair_counts: FloatArray, prior_rate: float) -> FloatArray:
    rates = np.empty(len(pair_counts), np.float32)
    rate = np.array(prior_rate)
    for gap_index in range(len(rates)):
        rate = _smooth_rates(match_counts[gap_index], pair_counts[gap_index], rate)
        rates[gap_index] = rate
    return rates


def _compute_bin_indices(
    camera_indices: Mapping[str, int], first: Sequence[Sighting], second: Sequence[Sighting]
) -> tuple[IntArray, IntArray, IntArray]:
    """Return, for each pair, the indices of the earlier sighting's camera, the later one's camera, and the gap bin."""
    first_cameras = np.array([camera_indices.get(sighting.camera, 0) for sighting in first])[:, None]
    second_cameras = np.array([camera_indices.get(sighting.camera, 0) for sighting in second])
    first_starts = np.array([sighting.start for sighting in first])[:, None]
    is_first_earlier = first_starts <= [sighting.start for sighting in second]
    earlier_cameras = np.where(is_first_earlier, first_cameras, second_cameras)
    later_cameras = np.where(is_first_earlier, second_cameras, first_cameras)
    gap_bins = np.searchsorted(GAP_BIN_EDGES, compute_time_gaps(first, second))
    return earlier_cameras, later_cameras, gap_bins
