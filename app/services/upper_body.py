"""Compares a waist-up query with the same part of stored crops, because it matches whole-body embeddings poorly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from gallery.repositories.people import crops, sightings
from gallery.search import Candidate
from reid.inference import Embedder
from runtime.common.embeddings import l2_normalize
from runtime.common.images import decode_image
from runtime.common.types import FloatArray, Image
from tracking.association.site.site_model import SiteModel

MAX_ASPECT_RATIO = 1.8  # height over width, below which a query may lack the legs
MIN_ASPECT_RATIO = 0.8  # below which it shows too little of the clothes
CANDIDATE_COUNT = 16  # identities that are rescored
CROP_COUNT = 3  # of each candidate's nearest sighting, and of its enrollment images
MIN_CALIBRATION_COUNT = 3  # candidates, below which the threshold cannot be estimated
IMPOSTOR_DEVIATIONS = 2  # standard deviations above the mean, at which impostor similarities are compared


@dataclass(frozen=True)
class UpperBodyScores:
    scores: dict[int, float]  # by identity id, on the scale of whole-body scores
    reference_scores: dict[int, float]  # the same, from enrollment images and confirmed sightings alone


def score_upper_bodies(
    connection: sa.Connection,
    embedder: Embedder,
    site_model: SiteModel,
    query_embedding: FloatArray,
    aspect_ratio: float,
    candidates: Mapping[int, Candidate],
) -> UpperBodyScores:
    """Score the first CANDIDATE_COUNT `candidates` by the top part of their crops that has `aspect_ratio`."""
    identity_ids = list(candidates)[:CANDIDATE_COUNT]
    sighting_ids = [sighting_id for identity_id in identity_ids if (sighting_id := candidates[identity_id].sighting_id)]
    nearest_sightings = sightings.get_sightings_by_ids(connection, sighting_ids)
    color_sightings = [sighting for sighting in nearest_sightings if not sighting.monochrome]
    if len(color_sightings) < MIN_CALIBRATION_COUNT:
        return UpperBodyScores({}, {})

    def embed_upper_bodies(jpegs: Sequence[bytes]) -> FloatArray:
        """Return shape (1 + crops, dimensions): the mean, then each crop, since an upper body varies much with pose."""
        images = [_crop_upper_body(decode_image(jpeg, "a stored crop"), aspect_ratio) for jpeg in jpegs]
        crop_embeddings = embedder.embed(images, use_flip_tta=False)
        return np.vstack([l2_normalize(crop_embeddings.sum(0)), crop_embeddings])

    embeddings = [
        embed_upper_bodies(crops.sample_jpegs(connection, "sighting_id", sighting.id, CROP_COUNT))
        for sighting in color_sightings
    ]
    mean_embeddings = np.stack([rows[0] for rows in embeddings])
    offset = estimate_impostor_offset(site_model.center_embeddings(color_sightings), mean_embeddings)

    def compute_score(rows: FloatArray) -> float:
        similarity = float((rows @ query_embedding).max())
        return max(-1, (similarity - offset) / (1 - offset))

    scores = {
        sighting.identity_id: compute_score(rows) for sighting, rows in zip(color_sightings, embeddings, strict=True)
    }
    reference_scores = {
        sighting.identity_id: scores[sighting.identity_id] for sighting in color_sightings if sighting.is_confirmed
    }
    for identity_id in identity_ids:
        if jpegs := crops.sample_jpegs(connection, "identity_id", identity_id, CROP_COUNT):
            score = compute_score(embed_upper_bodies(jpegs))
            reference_scores[identity_id] = max(score, reference_scores.get(identity_id, -1))
    return UpperBodyScores(scores, reference_scores)


def estimate_impostor_offset(whole_embeddings: FloatArray, upper_embeddings: FloatArray) -> float:
    """Return the fraction of the distance to 1 by which impostors' upper bodies are more similar than whole bodies.

    Both arrays have shape (identities, dimensions). Removing this offset lets the whole-body thresholds apply.
    """
    pair_indices = np.triu_indices(len(whole_embeddings), 1)

    def estimate_upper_tail(embeddings: FloatArray) -> float:
        similarities = (embeddings @ embeddings.T)[pair_indices]
        return min(float(similarities.mean() + IMPOSTOR_DEVIATIONS * similarities.std()), 0.99)

    whole_tail = estimate_upper_tail(whole_embeddings)
    return max(0, (estimate_upper_tail(upper_embeddings) - whole_tail) / (1 - whole_tail))


def _crop_upper_body(image: Image, aspect_ratio: float) -> Image:
    height = max(1, round(image.shape[1] * aspect_ratio))
    return image[:height]
