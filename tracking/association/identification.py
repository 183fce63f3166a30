"""Decides which sightings take a registered person's name. docs/algorithms.md states the test in full."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from gallery.records import Sighting, build_time_filter
from gallery.repositories.people.sightings import IdentityAssignment
from runtime.common.types import FloatArray
from tracking.association.anchors import select_anchor_ids
from tracking.association.constraints import compute_cooccurrence_mask, compute_time_gaps
from tracking.association.references import ReferenceSet
from tracking.association.site.site_model import SiteModel


@dataclass(frozen=True)
class IdentificationResult:
    assignments: list[IdentityAssignment]  # of the evaluated sightings that pass the test
    revoked_sightings: list[Sighting]  # unconfirmed sightings that lose their name, including context sightings


def find_name_candidates(sightings: Sequence[Sighting], references: ReferenceSet) -> dict[int, IdentityAssignment]:
    """Return, by sighting id, the assignments that appearance alone supports. A confirmed sighting scores infinity."""
    candidates = {
        sighting.id: IdentityAssignment(sighting, sighting.identity_id, np.inf)
        for sighting in sightings
        if sighting.is_confirmed
    }
    eligible_sightings = [sighting for sighting in sightings if not sighting.is_confirmed and not sighting.monochrome]
    min_score = references.site_model.candidate_threshold
    for sighting, match in zip(eligible_sightings, references.match_sightings(eligible_sightings), strict=True):
        if match and (match.score >= min_score or match.identity_id == sighting.identity_id):
            candidates[sighting.id] = IdentityAssignment(sighting, match.identity_id, match.score)
    return candidates


def identify_sightings(
    sightings: Sequence[Sighting],
    candidates: Mapping[int, IdentityAssignment],
    context_sightings: Sequence[Sighting],
    references: ReferenceSet,
    keep_names: bool = False,
) -> IdentificationResult:
    """Decide the names of `sightings`.

    Args:
        sightings: The sightings to evaluate.
        candidates: The result of `find_name_candidates` for them.
        context_sightings: Stored sightings that can support or contradict `candidates`. They can only lose a name.
        references: The references in the association window of `sightings`.
        keep_names: If True, only a competing match revokes a name; a threshold that has risen since does not.
    """
    sightings_by_id = {sighting.id: sighting for sighting in sightings}
    context_by_id = {sighting.id: sighting for sighting in context_sightings if sighting.id not in sightings_by_id}
    all_candidates = {**candidates, **find_name_candidates(list(context_by_id.values()), references)}
    all_sightings = [*sightings_by_id.values(), *context_by_id.values()]

    accepted_candidates, outscored_ids = _filter_candidates(all_candidates, all_sightings, references)
    assignments = [accepted_candidates[sighting.id] for sighting in sightings if sighting.id in accepted_candidates]

    supported_ids = set(accepted_candidates)
    if keep_names:
        supported_ids = {
            sighting_id
            for sighting_id, candidate in all_candidates.items()
            if candidate.identity_id == candidate.sighting.identity_id
        }
    revoked_ids = (sightings_by_id.keys() - supported_ids) | outscored_ids
    revoked_ids |= _find_displaced_ids(assignments, all_sightings)
    revoked_ids -= {assignment.sighting.id for assignment in assignments}
    revoked_sightings = [
        sighting
        for sighting in all_sightings
        if sighting.id in revoked_ids and sighting.name and not sighting.is_confirmed
    ]
    return IdentificationResult(assignments, revoked_sightings)


def select_similar_sightings(sightings: Sequence[Sighting], references: ReferenceSet) -> list[Sighting]:
    """Return the unconfirmed `sightings` that `references` could name, or whose name they could make ambiguous."""
    site_model = references.site_model
    unconfirmed_sightings = [sighting for sighting in sightings if not sighting.is_confirmed]
    if not unconfirmed_sightings:
        return []
    time_filter = build_time_filter(unconfirmed_sightings, site_model.thresholds.association_window_seconds)
    window_references = references.select_with_centroids(references.compute_time_mask(time_filter))
    if not window_references.references:
        return []
    scores = window_references.score_sightings(unconfirmed_sightings).max(1)
    min_score = site_model.candidate_threshold - site_model.thresholds.name_margin
    return list(compress(unconfirmed_sightings, scores >= min_score))


def resolve_concurrent_conflicts(
    candidates: Sequence[IdentityAssignment], site_model: SiteModel
) -> list[IdentityAssignment]:
    """Keep the `candidates` for a name that lead every concurrent candidate by at least half of name_margin."""
    sightings, scores = _unpack_candidates(candidates)
    is_competitive = scores > scores[:, None] - site_model.thresholds.name_margin / 2
    conflict_mask = compute_cooccurrence_mask(sightings, sightings) & is_competitive
    np.fill_diagonal(conflict_mask, False)
    return list(compress(candidates, ~np.any(conflict_mask, 1)))


def filter_by_presence(
    candidates: Sequence[IdentityAssignment], anchor_ids: Collection[int], site_model: SiteModel
) -> list[IdentityAssignment]:
    """Keep a candidate only if it is in `anchor_ids`, or reaches relaxed_threshold while an anchor is present.

    That anchor must be within presence_window_seconds, and have a cosine similarity >= relaxed_threshold with it.
    """
    sightings, scores = _unpack_candidates(candidates)
    anchors = [sighting for sighting in sightings if sighting.id in anchor_ids]
    if not anchors:
        return []
    is_in_window = compute_time_gaps(sightings, anchors) <= site_model.config.presence_window_seconds
    similarities = site_model.center_embeddings(sightings) @ site_model.center_embeddings(anchors).T
    has_anchor = np.any(is_in_window & (similarities >= site_model.relaxed_threshold), 1)
    is_anchor = np.array([sighting.id in anchor_ids for sighting in sightings])
    return list(compress(candidates, is_anchor | (has_anchor & (scores >= site_model.relaxed_threshold))))


def filter_by_impostor_similarity(
    candidates: Sequence[IdentityAssignment], all_sightings: Sequence[Sighting], site_model: SiteModel
) -> list[IdentityAssignment]:
    """Drop the `candidates`, given best first, that are more similar to an impostor than to the person.

    An impostor is any of `all_sightings` that is concurrent with a better candidate, and is not a candidate itself.
    """
    anchor_count = site_model.config.impostor_anchor_count
    sightings, scores = _unpack_candidates(candidates)
    cooccurrence_mask = compute_cooccurrence_mask(sightings[:anchor_count], all_sightings)
    is_neighbor = np.any(cooccurrence_mask, 0)
    neighbors = list(compress(all_sightings, is_neighbor))
    neighbor_mask = cooccurrence_mask[:, is_neighbor]  # shape (anchors, neighbors)
    is_impostor = ~np.isin([neighbor.id for neighbor in neighbors], [sighting.id for sighting in sightings])
    embeddings = site_model.center_embeddings(sightings)
    neighbor_similarities = embeddings @ site_model.center_embeddings(neighbors).T

    accepted_candidates = []
    for rank, candidate in enumerate(candidates):
        better_count = min(rank, anchor_count)
        anchor_similarity = (embeddings[:better_count] @ embeddings[rank]).max(initial=-1)
        impostor_mask = neighbor_mask[:better_count].any(0) & is_impostor
        impostor_similarity = neighbor_similarities[rank, impostor_mask].max(initial=-1)
        if impostor_similarity <= max(scores[rank], anchor_similarity):
            accepted_candidates.append(candidate)
    return accepted_candidates


def _filter_candidates(
    candidates: Mapping[int, IdentityAssignment], all_sightings: Sequence[Sighting], references: ReferenceSet
) -> tuple[dict[int, IdentityAssignment], set[int]]:
    """Return the candidates that pass all three filters, by sighting id, and the ids that lost a conflict."""
    site_model = references.site_model
    anchor_ids = select_anchor_ids(candidates.values(), all_sightings, references)
    candidates_by_identity = defaultdict(list)
    for candidate in sorted(candidates.values(), key=lambda candidate: -(candidate.score or 0)):
        candidates_by_identity[candidate.identity_id].append(candidate)

    accepted_candidates = {}
    outscored_ids = set(candidates)
    for identity_candidates in candidates_by_identity.values():
        uncontested_candidates = resolve_concurrent_conflicts(identity_candidates, site_model)
        outscored_ids -= {candidate.sighting.id for candidate in uncontested_candidates}
        if present_candidates := filter_by_presence(uncontested_candidates, anchor_ids, site_model):
            for candidate in filter_by_impostor_similarity(present_candidates, all_sightings, site_model):
                accepted_candidates[candidate.sighting.id] = candidate
    return accepted_candidates, outscored_ids


def _find_displaced_ids(assignments: Sequence[IdentityAssignment], all_sightings: Sequence[Sighting]) -> set[int]:
    """Return the ids of the sightings that have a name which `assignments` gives to a concurrent sighting."""
    if not assignments:
        return set()
    assigned_identity_ids = np.array([assignment.identity_id for assignment in assignments])
    is_same_identity = assigned_identity_ids[:, None] == [sighting.identity_id for sighting in all_sightings]
    cooccurrence_mask = compute_cooccurrence_mask([assignment.sighting for assignment in assignments], all_sightings)
    is_displaced = np.any(cooccurrence_mask & is_same_identity, 0)
    return {sighting.id for sighting in compress(all_sightings, is_displaced)}


def _unpack_candidates(candidates: Sequence[IdentityAssignment]) -> tuple[list[Sighting], FloatArray]:
    return [candidate.sighting for candidate in candidates], np.array([candidate.score for candidate in candidates])
