"""Ranks identities for a query, and decides which matches are confident."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import sqlalchemy as sa

from app.services import upper_body
from app.services.query_images import QueryMode, detect_and_embed
from gallery.gallery import Gallery
from gallery.records import NO_FILTER, Identity, Sighting, SightingFilter
from gallery.repositories.people import crops, identities, rejections, sightings
from gallery.repositories.people.overlaps import Interval, find_concurrent_pair, list_intervals
from gallery.search import Candidate, rank_identities
from runtime.common.images import crop_image, is_monochrome
from runtime.common.types import FloatArray, Image
from tracking.association.associator import IdentityAssociator
from tracking.association.site.site_model import Embedded, SiteModel
from tracking.pipeline.model_bundle import ModelBundle

SIGHTINGS_PER_CAMERA = 10
MAX_CANDIDATE_QUERIES = 8  # of an identity's enrollment images, and of its sightings
MAX_SAMPLED_SIGHTINGS = 1000


@dataclass(frozen=True)
class Match:
    identity: Identity
    score: float
    confident: bool
    sightings: list[Sighting]


@dataclass(frozen=True)
class ImageQuery:
    """A person in an uploaded image, which comes from no camera of the site."""

    embedding: FloatArray
    camera: None = None
    monochrome: bool = False
    aspect_ratio: float | None = None  # height over width of the person's box


Query = ImageQuery | Sighting


class SearchService:
    """The methods with a `connection` parameter need a read transaction of `gallery`."""

    def __init__(self, gallery: Gallery, associator: IdentityAssociator, models: ModelBundle) -> None:
        self._gallery = gallery
        self._associator = associator
        self._models = models

    def extract_queries(
        self, image: Image, mode: QueryMode, box: FloatArray | None
    ) -> list[tuple[FloatArray, ImageQuery]]:
        """Return the box, as x1, y1, x2, y2 in pixels, and the query of each person in `image`."""
        is_monochrome_image = is_monochrome(image)
        boxes, embeddings = detect_and_embed(image, self._models, mode, box)
        queries = []
        for person_box, embedding in zip(boxes, embeddings, strict=True):
            crop = crop_image(image, person_box)
            height, width = crop.shape[:2]
            is_monochrome_query = is_monochrome_image and is_monochrome(crop)
            queries.append((person_box, ImageQuery(embedding, None, is_monochrome_query, height / width)))
        return queries

    def search_identities(
        self, connection: sa.Connection, query: Query, count: int, min_score: float, sighting_filter: SightingFilter
    ) -> list[Match]:
        """Return the best `count` identities with a score of at least `min_score`, best first."""
        site_model = self._associator.get_site_model(connection)
        reference_scores: dict[int, float] = {}
        aspect_ratio = query.aspect_ratio if isinstance(query, ImageQuery) else None
        if aspect_ratio and upper_body.MIN_ASPECT_RATIO <= aspect_ratio < upper_body.MAX_ASPECT_RATIO:
            candidate_count = max(count, upper_body.CANDIDATE_COUNT)
            candidates = self._rank_identities(connection, site_model, query, candidate_count, sighting_filter)
            upper_body_scores = upper_body.score_upper_bodies(
                connection, self._models.embedder, site_model, query.embedding, aspect_ratio, candidates
            )
            reference_scores = upper_body_scores.reference_scores
            candidates = _rerank_candidates(candidates, upper_body_scores, count)
        else:
            candidates = self._rank_identities(connection, site_model, query, count, sighting_filter)
        candidates = {
            identity_id: candidate for identity_id, candidate in candidates.items() if candidate.score >= min_score
        }
        passing_ids = self._filter_by_name_threshold(connection, site_model, query, candidates, reference_scores)
        confident_ids = _apply_cannot_link(connection, query, passing_ids)
        return _build_matches(connection, candidates, confident_ids, sighting_filter)

    def find_candidates(self, connection: sa.Connection, identity: Identity, count: int) -> list[Match]:
        """Return the `count` other identities most similar to any image or sighting of `identity`, best first.

        A candidate is confident if its score reaches `relaxed_threshold` and it is never concurrent with `identity`.
        """
        site_model = self._associator.get_site_model(connection)
        results: list[tuple[int, Candidate]] = []
        for query in _sample_identity_queries(connection, identity.id):
            # The additional result makes up for `identity` itself.
            results += self._rank_identities(connection, site_model, query, count + 1, NO_FILTER).items()
        candidates: dict[int, Candidate] = {}
        for identity_id, candidate in sorted(results, key=lambda item: -item[1].score):
            if identity_id != identity.id and len(candidates) < count:
                candidates.setdefault(identity_id, candidate)
        intervals = list_intervals(connection, identity.id)
        confident_ids = {
            identity_id
            for identity_id, candidate in candidates.items()
            if candidate.score >= site_model.relaxed_threshold
            and not candidate.monochrome
            and not find_concurrent_pair(intervals, list_intervals(connection, identity_id))
        }
        return _build_matches(connection, candidates, confident_ids, NO_FILTER)

    def _rank_identities(
        self,
        connection: sa.Connection,
        site_model: SiteModel,
        query: Query,
        count: int,
        sighting_filter: SightingFilter,
    ) -> dict[int, Candidate]:
        centered_embedding = site_model.center_embeddings([query])[0]

        def compute_scores(items: Sequence[Embedded]) -> FloatArray:
            return site_model.center_embeddings(items) @ centered_embedding

        index = self._gallery.index
        return rank_identities(connection, index, query.embedding, count, sighting_filter, compute_scores)

    def _filter_by_name_threshold(
        self,
        connection: sa.Connection,
        site_model: SiteModel,
        query: Query,
        candidates: Mapping[int, Candidate],
        reference_scores: Mapping[int, float],
    ) -> list[int]:
        """Return the ids of the `candidates` that reach `name_threshold`, in order.

        A named identity is scored by its references alone, and must lead every other name, including those that the
        filter or the count excludes. `reference_scores` are upper-body scores, which may replace its score.
        """
        if query.monochrome:
            return []
        names = identities.get_names_by_ids(connection, candidates)
        name_match = None
        if any(names.values()):
            references = self._associator.get_references(connection, site_model)
            name_match = references.match_embedding(site_model.center_embeddings([query])[0])

        def passes_threshold(identity_id: int) -> bool:
            if not names[identity_id]:
                candidate = candidates[identity_id]
                return not candidate.monochrome and candidate.score >= site_model.name_threshold
            if name_match is None or name_match.identity_id != identity_id:
                return False
            return max(name_match.score, reference_scores.get(identity_id, -1)) >= site_model.name_threshold

        return list(filter(passes_threshold, candidates))


def _rerank_candidates(
    candidates: Mapping[int, Candidate], upper_body_scores: upper_body.UpperBodyScores, count: int
) -> dict[int, Candidate]:
    """Return the best `count`. A wide box can also be a whole body, so the higher of the two scores counts."""
    rescored_candidates = dict(candidates)
    for identity_id, score in [*upper_body_scores.scores.items(), *upper_body_scores.reference_scores.items()]:
        candidate = rescored_candidates[identity_id]
        rescored_candidates[identity_id] = replace(candidate, score=max(score, candidate.score))
    ranked_items = sorted(rescored_candidates.items(), key=lambda item: -item[1].score)
    return dict(ranked_items[:count])


def _sample_identity_queries(connection: sa.Connection, identity_id: int) -> list[Query]:
    """Return the identity's enrollment images, and evenly spaced samples of its recent sightings."""
    embeddings = crops.list_enrollment_embeddings(connection, identity_id, MAX_CANDIDATE_QUERIES)
    recent_sightings = sightings.list_recent_sightings(connection, NO_FILTER, MAX_SAMPLED_SIGHTINGS, [identity_id])
    sample_size = min(len(recent_sightings), MAX_CANDIDATE_QUERIES)
    indices = np.linspace(0, len(recent_sightings) - 1, sample_size).astype(int)
    return [*map(ImageQuery, embeddings), *(recent_sightings[index] for index in indices)]


def _apply_cannot_link(connection: sa.Connection, query: Query, identity_ids: Sequence[int]) -> set[int]:
    """Return those of `identity_ids`, given best first, that can all be the person in `query`.

    An identity is excluded if it is concurrent with the query's identity or with a better match, or if a user split
    the query from it.
    """
    query_identity_id = query.identity_id if isinstance(query, Sighting) else None
    accepted_ids = {identity_id for identity_id in identity_ids if identity_id == query_identity_id}
    other_ids = [identity_id for identity_id in identity_ids if identity_id != query_identity_id]
    intervals: list[Interval] = []
    if isinstance(query, Sighting) and other_ids:
        intervals = list_intervals(connection, query.identity_id)
        rejected_ids = rejections.list_rejected_identity_ids(connection, [query.id])
        rejected_ids |= rejections.list_rejecting_identity_ids(connection, query.identity_id)
        other_ids = [identity_id for identity_id in other_ids if identity_id not in rejected_ids]
    for identity_id in other_ids:
        other_intervals = list_intervals(connection, identity_id)
        if not find_concurrent_pair(intervals, other_intervals):
            accepted_ids.add(identity_id)
            intervals += other_intervals
    return accepted_ids


def _build_matches(
    connection: sa.Connection,
    candidates: Mapping[int, Candidate],
    confident_ids: set[int],
    sighting_filter: SightingFilter,
) -> list[Match]:
    identities_by_id = identities.get_identities_by_ids(connection, candidates)
    recent_sightings = sightings.list_recent_sightings_per_camera(
        connection, candidates, sighting_filter, SIGHTINGS_PER_CAMERA
    )
    return [
        Match(
            identities_by_id[identity_id],
            candidate.score,
            identity_id in confident_ids,
            [sighting for sighting in recent_sightings if sighting.identity_id == identity_id],
        )
        for identity_id, candidate in candidates.items()
    ]
