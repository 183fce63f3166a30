"""Clusters sightings into identities by appearance, under time and camera constraints."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from gallery.records import Sighting
from runtime.common.types import BoolArray, FloatArray
from tracking.association.agglomerative import Clusters
from tracking.association.cluster_repair import cluster_with_eviction
from tracking.association.constraints import compute_cooccurrence_mask, compute_same_camera_mask, compute_time_gaps
from tracking.association.site.site_model import SiteModel


@dataclass(frozen=True)
class SightingCluster:
    finalized_id: int | None  # of the finalized identity that it continues
    members: list[Sighting]
    scores: list[float | None]  # each member's mean similarity with the rest of the cluster


def cluster_sightings(
    sightings: Sequence[Sighting], finalized_identities: Mapping[int, Sequence[Sighting]], site_model: SiteModel
) -> list[SightingCluster]:
    """Cluster `sightings` with each other and with `finalized_identities`, no two of which are merged.

    `finalized_identities` maps identity ids to their sightings. The matrices that are clustered have a row for each of
    `sightings`, followed by a row for each finalized identity.
    """
    sighting_count = len(sightings)
    all_sightings = [*sightings, *chain.from_iterable(finalized_identities.values())]
    row_sizes = [1] * sighting_count + [len(members) for members in finalized_identities.values()]
    row_offsets = np.cumsum(row_sizes) - row_sizes  # in all_sightings

    weights = np.array([sighting.weight for sighting in all_sightings], np.float32)
    row_weights = np.add.reduceat(weights, row_offsets)
    weighted_embeddings = site_model.center_association_embeddings(all_sightings) * weights[:, None]
    row_embeddings = np.add.reduceat(weighted_embeddings, row_offsets) / row_weights[:, None]
    similarities = row_embeddings @ row_embeddings.T

    pair_thresholds = site_model.compute_association_thresholds(sightings, all_sightings)
    is_comparable, is_mode_switch = _compute_comparability_masks(sightings, all_sightings, site_model)

    def compute_margins(pair_mask: BoolArray) -> FloatArray:
        """A finalized identity has the lowest threshold of any of its sightings in `pair_mask`."""
        thresholds = np.minimum.reduceat(np.where(pair_mask, pair_thresholds, np.inf), row_offsets, 1)
        return np.asarray(similarities - _pad_symmetric(thresholds, np.inf))

    # A finalized identity is excluded by any of its sightings, and is never evicted.
    cooccurrence_mask = np.logical_or.reduceat(compute_cooccurrence_mask(sightings, all_sightings), row_offsets, 1)
    cannot_link = _pad_symmetric(cooccurrence_mask, True)
    eviction_costs = row_weights / site_model.config.max_evicted_fraction
    eviction_costs[sighting_count:] = np.inf

    strong_margin = site_model.thresholds.threshold_step_per_decade
    clusters = cluster_with_eviction(
        compute_margins(is_comparable), row_weights, cannot_link, eviction_costs, strong_margin
    )
    if is_mode_switch.any():
        monochrome_rows = [row for row, sighting in enumerate(sightings) if sighting.monochrome]
        clusters = _attach_monochrome_clusters(clusters, monochrome_rows, compute_margins(is_mode_switch), cannot_link)

    finalized_ids_by_row = dict(enumerate(finalized_identities, sighting_count))
    sighting_clusters = []
    for rows in sorted(clusters, key=min):
        if member_rows := [row for row in rows if row < sighting_count]:
            members = [sightings[row] for row in member_rows]
            scores = _score_members(member_rows, rows, similarities, row_weights)
            sighting_clusters.append(SightingCluster(finalized_ids_by_row.get(max(rows)), members, scores))
    return sighting_clusters


def inherit_identity_ids(clusters: Sequence[SightingCluster], finalized_ids: Collection[int]) -> list[int | None]:
    """Return each cluster's identity id, or None where it needs a new identity.

    Each unnamed id goes to the cluster with most of its weight. A cluster that receives several takes the oldest.
    """
    weights: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for cluster_index, cluster in enumerate(clusters):
        for sighting in cluster.members:
            if sighting.name is None and sighting.identity_id not in finalized_ids:
                weights[sighting.identity_id][cluster_index] += sighting.weight
    identity_ids = [cluster.finalized_id for cluster in clusters]
    for identity_id, cluster_weights in sorted(weights.items()):
        cluster_index = max(cluster_weights, key=cluster_weights.__getitem__)
        identity_ids[cluster_index] = identity_ids[cluster_index] or identity_id
    return identity_ids


def select_candidates(
    sightings: Sequence[Sighting], neighbors: Sequence[Sighting], site_model: SiteModel
) -> list[Sighting]:
    """Return the other, unnamed `neighbors` that are among the best of any of `sightings` and reach its threshold."""
    sighting_ids = {sighting.id for sighting in sightings}
    neighbors = [neighbor for neighbor in neighbors if neighbor.name is None and neighbor.id not in sighting_ids]
    if not neighbors:
        return []
    embeddings = site_model.center_association_embeddings(sightings)
    neighbor_embeddings = site_model.center_association_embeddings(neighbors)
    margins = embeddings @ neighbor_embeddings.T - site_model.compute_association_thresholds(sightings, neighbors)
    count = min(site_model.config.candidates_per_sighting, len(neighbors))
    best_columns = np.argpartition(-margins, count - 1, 1)[:, :count]
    is_linkable = np.take_along_axis(margins, best_columns, 1) >= 0
    return [neighbors[column] for column in np.unique(best_columns[is_linkable])]


def _score_members(
    member_rows: list[int], cluster_rows: list[int], similarities: FloatArray, row_weights: FloatArray
) -> list[float | None]:
    """Return each member's weighted mean similarity with the other rows of its cluster, or None if it is alone."""
    if len(cluster_rows) == 1:
        return [None]
    is_other_row = np.array(member_rows)[:, None] != cluster_rows
    other_weights = row_weights[cluster_rows] * is_other_row
    weighted_sums = (similarities[np.ix_(member_rows, cluster_rows)] * other_weights).sum(1)
    scores: list[float | None] = (weighted_sums / other_weights.sum(1).clip(1e-9)).tolist()
    return scores


def _compute_comparability_masks(
    sightings: Sequence[Sighting], all_sightings: Sequence[Sighting], site_model: SiteModel
) -> tuple[BoolArray, BoolArray]:
    """Return the pairs whose appearance is evidence: those in the same color mode, and those across a mode switch.

    A monochrome sighting is comparable only across a brief gap on the same camera. `all_sightings` begins with
    `sightings`.
    """
    gaps = compute_time_gaps(sightings, all_sightings)
    is_in_window = gaps <= site_model.thresholds.association_window_seconds
    is_monochrome = np.array([sighting.monochrome for sighting in all_sightings])
    if not is_monochrome.any():
        return is_in_window, np.zeros_like(is_in_window)
    is_same_camera = compute_same_camera_mask(sightings, all_sightings)
    is_brief_gap = is_same_camera & (gaps <= site_model.config.max_monochrome_gap_seconds)
    is_same_mode = is_monochrome[: len(sightings), None] == is_monochrome
    is_comparable = is_same_mode & np.where(is_monochrome, is_brief_gap, is_in_window)
    return is_comparable, ~is_same_mode & is_brief_gap


def _attach_monochrome_clusters(
    clusters: Clusters, monochrome_rows: list[int], switch_margins: FloatArray, cannot_link: BoolArray
) -> Clusters:
    """Add each monochrome cluster to the color cluster that it best continues, or precedes, across a mode switch.

    Each is attached at most once, so it never joins two color clusters with each other.
    """
    cluster_indices = {row: index for index, rows in enumerate(clusters) for row in rows}
    unattached_indices = {index for index, rows in enumerate(clusters) if set(rows).issubset(monochrome_rows)}
    attached_clusters = [list(rows) for rows in clusters]
    pairs = [(monochrome_rows[index], column) for index, column in np.argwhere(switch_margins[monochrome_rows] >= 0)]
    for row, column in sorted(pairs, key=lambda pair: -switch_margins[pair]):
        source_rows = attached_clusters[cluster_indices[row]]
        target_rows = attached_clusters[cluster_indices[column]]
        if cluster_indices[row] in unattached_indices and not cannot_link[np.ix_(source_rows, target_rows)].any():
            unattached_indices.remove(cluster_indices[row])
            target_rows += source_rows
            source_rows.clear()
    return [rows for rows in attached_clusters if rows]


def _pad_symmetric(top_rows: FloatArray | BoolArray, fill_value: float) -> FloatArray | BoolArray:
    """Return the square matrix that has `top_rows` as its first rows and columns, and `fill_value` elsewhere."""
    row_count, column_count = top_rows.shape
    matrix = np.full((column_count, column_count), fill_value, top_rows.dtype)
    matrix[:row_count] = top_rows
    matrix[:, :row_count] = top_rows.T
    return matrix
