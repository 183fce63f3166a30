"""Weighted average-linkage clustering with cannot-link constraints, which SciPy's linkage does not support."""

import numpy as np

from runtime.common.types import BoolArray, FloatArray

Clusters = list[list[int]]
"""The row indices of each cluster."""


def cluster_average_linkage(
    similarities: FloatArray, weights: FloatArray, cannot_link: BoolArray, threshold: float
) -> Clusters:
    """Merge the most similar pair of clusters until no pair has a mean similarity >= `threshold`.

    `similarities` and `cannot_link` are symmetric, with shape (N, N). `weights` has shape (N,).
    """
    scores = np.where(cannot_link, -np.inf, similarities)
    np.fill_diagonal(scores, -np.inf)
    weights = weights.copy()
    clusters = {row: [row] for row in range(len(weights))}
    nearest_columns = scores.argmax(1)
    rows = np.arange(len(weights))
    while True:
        target = int(scores[rows, nearest_columns].argmax())
        source = int(nearest_columns[target])
        if not scores[target, source] >= threshold:  # a NaN also ends the loop
            return list(clusters.values())
        merged_weight = weights[target] + weights[source]
        merged_scores = (weights[target] * scores[target] + weights[source] * scores[source]) / merged_weight
        scores[target] = merged_scores
        scores[:, target] = merged_scores
        scores[source] = -np.inf
        scores[:, source] = -np.inf
        weights[target] = merged_weight
        clusters[target] += clusters.pop(source)
        # A mean never exceeds its largest term, so only rows whose nearest cluster was merged need a new search.
        is_stale = (nearest_columns == target) | (nearest_columns == source)
        nearest_columns[is_stale] = scores[is_stale].argmax(1)
