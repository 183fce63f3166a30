"""A similarity that discounts what the people of a site have in common, such as dark coats or a viewing angle."""

from collections.abc import Sequence

import numpy as np

from gallery.records import Sighting
from runtime.common.embeddings import l2_normalize
from runtime.common.types import FloatArray
from tracking.association.config import AssociationConfig


class WhitenedSimilarity:
    """The cosine under the metric (I + `whitening_strength` * C)^-1, where C is the sample's second moment matrix."""

    def __init__(self, sample: Sequence[Sighting], embeddings: FloatArray, config: AssociationConfig) -> None:
        """`embeddings` are the centered embeddings of `sample`, which must not be empty. Each person has one vote."""
        _, person_indices = np.unique([sighting.identity_id for sighting in sample], return_inverse=True)
        weights = compute_pooling_weights(sample, config)
        votes = weights / np.bincount(person_indices, weights).clip(1)[person_indices]
        scales = np.sqrt(config.whitening_strength * votes / (votes.sum() + config.whitening_prior_person_count))
        factor = (embeddings * scales[:, None]).astype(np.float32)
        if len(factor) > factor.shape[1]:
            factor = np.linalg.qr(factor, "r")  # the same second moments in fewer rows
        # By the Woodbury identity, the metric is I - basis.T @ basis.
        gram_matrix = np.eye(len(factor), dtype=np.float32) + factor @ factor.T
        self._basis = np.linalg.solve(np.linalg.cholesky(gram_matrix), factor)

        person_sums = np.zeros((person_indices.max() + 1, embeddings.shape[1]), np.float32)
        np.add.at(person_sums, person_indices, embeddings * weights[:, None])
        squared_norms = 1 - np.square(l2_normalize(person_sums) @ self._basis.T).sum(1)
        self._typical_squared_norm = float(np.average(squared_norms[person_indices], weights=weights))

    def compute_similarities(self, people: FloatArray, references: FloatArray) -> FloatArray:
        """Return the similarities of two arrays of unit embeddings, with shape (people, references).

        Whitening shrinks a person's embedding, but hardly the noise of a reference, so it lowers the cosine of a true
        match too. The result inverts that effect, so that the embedder's thresholds apply to it.
        """
        people_projections = people @ self._basis.T
        reference_projections = references @ self._basis.T
        people_squared_norms = 1 - np.square(people_projections).sum(1, keepdims=True)
        reference_squared_norms = 1 - np.square(reference_projections).sum(1)
        inner_products = people @ references.T - people_projections @ reference_projections.T
        cosines = inner_products / np.sqrt(people_squared_norms * reference_squared_norms)
        shrinkage = np.maximum(people_squared_norms, self._typical_squared_norm)
        return np.asarray(cosines / np.sqrt(shrinkage * (1 - cosines**2) + cosines**2))


def compute_pooling_weights(sightings: Sequence[Sighting], config: AssociationConfig) -> FloatArray:
    """Return weights from 0 to 1. They saturate, because a longer sighting adds few new viewing angles."""
    weights = np.array([sighting.weight for sighting in sightings], np.float32)
    return (weights / config.max_pooling_weight_seconds).clip(1e-6, 1)
