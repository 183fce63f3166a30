"""Rank identities by their similarity to a query embedding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from gallery.db.query_filters import build_conditions, fetch_id_array
from gallery.db.schema import crops, sightings
from gallery.index.crop_index import CropIndex
from gallery.records import SightingFilter
from runtime.common.types import FloatArray, IntArray

CANDIDATE_COUNT = 256  # crops per index search

RescoreFunction = Callable[[Sequence[Any]], FloatArray]
"""Maps n rows with the attributes `embedding` and `camera` to their scores, shape (n,)."""

_CANDIDATE_QUERY = (
    sa.select(
        sa.func.coalesce(sightings.c.identity_id, crops.c.identity_id).label("identity_id"),
        sa.func.coalesce(sightings.c.embedding, crops.c.embedding).label("embedding"),
        crops.c.sighting_id,
        sightings.c.camera,
        sightings.c.monochrome,
    )
    .outerjoin_from(crops, sightings)
    .where(crops.c.id.in_(sa.bindparam("crop_ids", expanding=True)))
)


@dataclass(frozen=True)
class Candidate:
    """The sighting or enrollment image of an identity that scores highest."""

    score: float
    monochrome: bool
    sighting_id: int | None  # None for an enrollment image


def rank_identities(
    connection: sa.Connection,
    index: CropIndex,
    embedding: FloatArray,
    count: int,
    sighting_filter: SightingFilter,
    rescore: RescoreFunction,
) -> dict[int, Candidate]:
    """Return the best candidate of the top `count` identities by identity id, in descending order of score.

    The index retrieves crops near `embedding`, shape (dimensions,). Their sightings are then scored by their mean
    embeddings, which have less variance than those of single crops. Any filter excludes enrollment images, which
    have neither a camera nor a sighting time.
    """
    include_ids = None
    if conditions := build_conditions(sighting_filter):
        include_ids = fetch_id_array(connection, sa.select(crops.c.id).join(sightings).where(*conditions))
    exclude_ids = np.empty(0, np.int64)
    candidates: dict[int, Candidate] = {}
    while crop_ids := index.search(embedding, CANDIDATE_COUNT, include_ids, exclude_ids):
        if rows := connection.execute(_CANDIDATE_QUERY, {"crop_ids": crop_ids}).all():
            scored_rows = zip(rescore(rows).tolist(), rows, strict=True)
            # In ascending order, so that each identity ends with its highest score.
            for score, row in sorted(scored_rows, key=lambda pair: pair[0]):
                candidates[row.identity_id] = Candidate(score, bool(row.monochrome), row.sighting_id)
        if len(candidates) >= count or len(crop_ids) < CANDIDATE_COUNT:
            break
        # All the nearest crops can belong to a single person, so the next search excludes the ranked identities.
        ranked_crop_ids = _fetch_crop_ids(connection, list(candidates))
        exclude_ids = np.unique(np.r_[exclude_ids, crop_ids, ranked_crop_ids])
    ranking = sorted(candidates.items(), key=lambda item: -item[1].score)
    return dict(ranking[:count])


def _fetch_crop_ids(connection: sa.Connection, identity_ids: list[int]) -> IntArray:
    sighting_crops = sa.select(crops.c.id).join(sightings).where(sightings.c.identity_id.in_(identity_ids))
    enrollment_crops = sa.select(crops.c.id).where(crops.c.identity_id.in_(identity_ids))
    return fetch_id_array(connection, sa.union_all(sighting_crops, enrollment_crops))
