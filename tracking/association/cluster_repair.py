"""Constrained clustering that recovers from a few misassigned members.

A single sighting that is misassigned, or whose track has an ID switch, would split its person permanently, because it
is concurrent with their other sightings. Two similar clusters therefore merge if their cannot-link pairs can be
resolved by evicting little weight. Two different people of similar appearance have more cannot-link pairs than that.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from runtime.common.types import BoolArray, FloatArray
from tracking.association.agglomerative import Clusters, cluster_average_linkage


def cluster_with_eviction(
    margins: FloatArray, weights: FloatArray, cannot_link: BoolArray, eviction_costs: FloatArray, strong_margin: float
) -> Clusters:
    """Return the rows of each cluster, by average linkage down to a mean margin of 0.

    `margins` and `cannot_link` are symmetric, and a margin of -inf is never overridden. A merge may evict rows whose
    `eviction_costs` add up to at most the lighter cluster's weight. Merges above `strong_margin` are repaired first, so
    that the parts of a split person are merged before a weak link can absorb either part.
    """
    constrained_margins = np.where(cannot_link, -np.inf, margins)
    np.fill_diagonal(constrained_margins, -np.inf)
    is_linkable = (constrained_margins >= 0).any(1)
    isolated_clusters = [[row] for row in np.flatnonzero(~is_linkable).tolist()]
    clusters = [[row] for row in np.flatnonzero(is_linkable).tolist()]
    if not clusters:
        return isolated_clusters
    for threshold in (strong_margin, 0):
        clusters = _merge_clusters(clusters, constrained_margins, weights, threshold)
        mean_margins, cluster_weights = _compute_cluster_means(margins, weights, clusters)
        blocked_pairs = np.argwhere(np.triu(mean_margins >= threshold, 1)).tolist()
        blocked_pairs.sort(key=lambda pair: -mean_margins[pair[0], pair[1]])
        clusters = _repair_clusters(clusters, blocked_pairs, cluster_weights, cannot_link, eviction_costs)
    return _merge_clusters(clusters, constrained_margins, weights, 0) + isolated_clusters


def _merge_clusters(
    clusters: Clusters, constrained_margins: FloatArray, weights: FloatArray, threshold: float
) -> Clusters:
    mean_margins, cluster_weights = _compute_cluster_means(constrained_margins, weights, clusters)
    merges = cluster_average_linkage(mean_margins, cluster_weights, mean_margins == -np.inf, threshold)
    return [[row for index in indices for row in clusters[index]] for indices in merges]


def _repair_clusters(
    clusters: Clusters,
    blocked_pairs: Sequence[list[int]],
    cluster_weights: FloatArray,
    cannot_link: BoolArray,
    eviction_costs: FloatArray,
) -> Clusters:
    """Merge the `blocked_pairs` of cluster indices whose eviction cost is low enough. Evicted rows become clusters."""
    repaired_clusters: Clusters = []
    merged_indices: set[int] = set()
    for first, second in blocked_pairs:
        if first in merged_indices or second in merged_indices:
            continue
        evicted_rows = _select_evictions(clusters[first], clusters[second], cannot_link, eviction_costs)
        if eviction_costs[evicted_rows].sum() <= min(cluster_weights[first], cluster_weights[second]):
            merged_indices |= {first, second}
            repaired_clusters.append([row for row in clusters[first] + clusters[second] if row not in evicted_rows])
            repaired_clusters += [[row] for row in evicted_rows]
    return repaired_clusters + [rows for index, rows in enumerate(clusters) if index not in merged_indices]


def _select_evictions(
    first_rows: list[int], second_rows: list[int], cannot_link: BoolArray, costs: FloatArray
) -> list[int]:
    """Return the cheaper row of each cannot-link pair between two clusters."""
    first_indices, second_indices = np.nonzero(cannot_link[np.ix_(first_rows, second_rows)])
    first_conflicts = np.array(first_rows)[first_indices]
    second_conflicts = np.array(second_rows)[second_indices]
    cheaper_rows = np.where(costs[first_conflicts] < costs[second_conflicts], first_conflicts, second_conflicts)
    return sorted(set(cheaper_rows.tolist()))


def _compute_cluster_means(
    values: FloatArray, weights: FloatArray, clusters: Clusters
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean of the symmetric `values` for each pair of clusters, and each cluster's weight."""
    rows = np.concatenate(clusters)
    labels = np.repeat(np.arange(len(clusters)), [len(members) for members in clusters])
    cluster_weights = np.bincount(labels, weights[rows])
    fractions = (weights[rows] / cluster_weights[labels]).astype(values.dtype)
    averaging_matrix = csr_array((fractions, (labels, rows)), (len(clusters), len(weights)))
    means = averaging_matrix @ (averaging_matrix @ values).T
    return np.minimum(means, means.T), cluster_weights  # rounding must not break the symmetry
