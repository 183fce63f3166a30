"""Select the anchors: the candidates for a name that are certain enough to show that the person is present.

One sighting of a similar stranger can match a reference by chance. With calibrated thresholds, the test therefore
applies to the mean of the sightings that association groups with the candidate, which has less noise.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np

from gallery.records import Sighting, build_time_filter
from gallery.repositories.people.sightings import IdentityAssignment
from runtime.common.embeddings import l2_normalize
from runtime.common.types import FloatArray
from tracking.association.references import ReferenceSet
from tracking.association.sighting_clustering import cluster_sightings
from tracking.association.site.site_model import SiteModel
from tracking.association.site.whitening import compute_pooling_weights


def select_anchor_ids(
    candidates: Collection[IdentityAssignment], all_sightings: Sequence[Sighting], references: ReferenceSet
) -> set[int]:
    """Return the sighting ids of the anchors among `candidates`, whose sightings must be in `all_sightings`."""
    site_model = references.site_model
    if site_model.thresholds.is_name_threshold_fixed:
        threshold = site_model.name_threshold
        return {candidate.sighting.id for candidate in candidates if (candidate.score or 0) >= threshold}

    anchor_ids = {candidate.sighting.id for candidate in candidates if candidate.sighting.is_confirmed}
    sightings_by_identity = defaultdict(list)
    for candidate in candidates:
        if not candidate.sighting.is_confirmed and (candidate.score or 0) >= site_model.candidate_threshold:
            sightings_by_identity[candidate.identity_id].append(candidate.sighting)
    if not sightings_by_identity:
        return anchor_ids
    candidate_sightings = [sighting for sightings in sightings_by_identity.values() for sighting in sightings]
    cluster_means = _compute_cluster_means(candidate_sightings, all_sightings, site_model)
    for identity_id, sightings in sightings_by_identity.items():
        time_filter = build_time_filter(sightings, site_model.thresholds.association_window_seconds)
        reference_embeddings = references.compute_identity_embeddings(identity_id, time_filter)
        embeddings = np.stack([cluster_means[sighting.id] for sighting in sightings])
        is_anchor = _score_embeddings(embeddings, reference_embeddings, site_model) >= site_model.anchor_threshold
        anchor_ids.update(sighting.id for sighting in compress(sightings, is_anchor))
    return anchor_ids


def _compute_cluster_means(
    candidate_sightings: Sequence[Sighting], all_sightings: Sequence[Sighting], site_model: SiteModel
) -> dict[int, FloatArray]:
    """Return by sighting id the centered mean embedding of each candidate's cluster, whatever the members' names.

    Confirmed sightings are excluded, since a mean that contains a reference would match it by association alone.
    """
    candidate_ids = {sighting.id for sighting in candidate_sightings}
    other_sightings = [
        sighting
        for sighting in all_sightings
        if sighting.id not in candidate_ids and not sighting.is_confirmed and not sighting.monochrome
    ]
    sightings = list(candidate_sightings)
    if other_sightings:
        embeddings = site_model.center_association_embeddings(sightings)
        similarities = embeddings @ site_model.center_association_embeddings(other_sightings).T
        is_linkable = similarities >= site_model.compute_association_thresholds(sightings, other_sightings)
        sightings += compress(other_sightings, np.any(is_linkable, 0))

    cluster_means: dict[int, FloatArray] = {}
    for cluster in cluster_sightings(sightings, {}, site_model):
        weights = compute_pooling_weights(cluster.members, site_model.config)
        mean_embedding = l2_normalize(weights @ site_model.center_embeddings(cluster.members))
        cluster_means |= {member.id: mean_embedding for member in cluster.members}
    return cluster_means


def _score_embeddings(embeddings: FloatArray, reference_embeddings: FloatArray, site_model: SiteModel) -> FloatArray:
    """Return the similarity of each of `embeddings` with the references' mean, or with the best single reference.

    The best of n references has n times the false match rate of one, so its similarity is reduced accordingly.
    """
    centroid = l2_normalize(reference_embeddings.sum(0, keepdims=True))
    similarities = site_model.compute_whitened_similarities(embeddings, np.r_[centroid, reference_embeddings])
    similarities[:, 1:] -= site_model.thresholds.threshold_step_per_decade * np.log10(len(reference_embeddings))
    return np.asarray(similarities.max(1))
