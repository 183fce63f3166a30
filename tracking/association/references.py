"""References as matrices, and the matching of sightings against them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np

from gallery.records import Reference, Sighting, SightingFilter
from runtime.common.embeddings import l2_normalize
from runtime.common.types import BoolArray, FloatArray
from tracking.association.site.site_model import SiteModel

MAX_CACHED_MATCHES = 20_000
BATCH_SIZE = 256  # sightings scored at once, which bounds the score matrix


class NameMatch(NamedTuple):
    identity_id: int
    score: float


class ReferenceSet:
    """References ordered by identity id, with their embeddings centered by a site model.

    Threads can share it, except that calls of `match_sightings` must not overlap.
    """

    def __init__(
        self, references: Sequence[Reference], site_model: SiteModel, embeddings: FloatArray | None = None
    ) -> None:
        """`embeddings`, of shape (references, dimensions), are the centered embeddings, if already computed."""
        self.references = references
        self.site_model = site_model
        if embeddings is None:
            embeddings = site_model.center_embeddings(references) if references else np.empty((0, 0), np.float32)
        self.embeddings = embeddings
        self.identity_ids = np.array([reference.identity_id for reference in references], np.int64)
        self.is_positive = np.array([reference.is_positive for reference in references], bool)
        self._starts = np.array([reference.start for reference in references])
        self._ends = np.array([reference.end for reference in references])
        self._unique_ids, self._offsets = np.unique(self.identity_ids, return_index=True)
        self._matches: dict[tuple[int, float, bool], NameMatch | None] = {}

    def compute_time_mask(self, time_filter: SightingFilter) -> BoolArray:
        """Return, for each reference, whether it overlaps the time span of `time_filter`."""
        since = -np.inf if time_filter.since is None else time_filter.since
        until = np.inf if time_filter.until is None else time_filter.until
        return np.asarray((self._ends >= since) & (self._starts <= until))

    def select_identity(self, identity_id: int, time_filter: SightingFilter) -> "ReferenceSet":
        """Return the references of `identity_id` in `time_filter`, without a centroid."""
        mask = self.compute_time_mask(time_filter) & (self.identity_ids == identity_id)
        return ReferenceSet(list(compress(self.references, mask)), self.site_model, self.embeddings[mask])

    def select_with_centroids(self, mask: BoolArray) -> "ReferenceSet":
        """Return the references in `mask`, and a centroid for each identity that has several positive references."""
        references = list(compress(self.references, mask))
        embeddings = self.embeddings[mask]
        if centroids := compute_centroids(references):
            references += centroids
            embeddings = np.concatenate([embeddings, self.site_model.center_embeddings(centroids)])
        order = np.argsort([reference.identity_id for reference in references], kind="stable")
        return ReferenceSet([references[index] for index in order], self.site_model, embeddings[order])

    def compute_identity_embeddings(self, identity_id: int, time_filter: SightingFilter) -> FloatArray:
        """Return the unit embeddings of the positive references of `identity_id` in `time_filter`.

        Enrollment images often come from one camera, which the site model does not know. Its mean is estimated from
        the other identities' images, and subtracted.
        """
        mask = self.compute_time_mask(time_filter) & self.is_positive & (self.identity_ids == identity_id)
        is_own_image = self._is_image & (self.identity_ids == identity_id)
        image_sum, person_count = self._image_totals
        if is_own_image.any():
            image_sum = image_sum - self.embeddings[is_own_image].mean(0)
            person_count -= 1
        image_center = image_sum / (person_count + self.site_model.config.prior_person_count)
        return l2_normalize(self.embeddings[mask] - self._is_image[mask, None] * image_center)

    def match_embedding(self, embedding: FloatArray) -> NameMatch | None:
        """Return the unambiguous best identity for a centered `embedding`, whatever the references' times."""
        if not self.references:
            return None
        return self._select_unambiguous_matches((self.embeddings @ embedding)[None])[0]

    def match_sightings(self, sightings: Sequence[Sighting]) -> list[NameMatch | None]:
        """Return each sighting's unambiguous best identity among the references in its association window.

        A sighting's embedding changes only with its `end` or `open`, so results are cached by those.
        """
        if not self.references:
            return [None] * len(sightings)
        if len(self._matches) > MAX_CACHED_MATCHES:
            self._matches.clear()
        keys = [(sighting.id, sighting.end, sighting.open) for sighting in sightings]
        missing = [index for index, key in enumerate(keys) if key not in self._matches]
        for offset in range(0, len(missing), BATCH_SIZE):
            indices = missing[offset : offset + BATCH_SIZE]
            scores = self.score_sightings([sightings[index] for index in indices])
            for index, match in zip(indices, self._select_unambiguous_matches(scores), strict=True):
                self._matches[keys[index]] = match
        return [self._matches[key] for key in keys]

    def score_sightings(self, sightings: Sequence[Sighting]) -> FloatArray:
        """Return cosine similarities of shape (sightings, references), with -1 outside the association window."""
        scores = (self.embeddings @ self.site_model.center_embeddings(sightings).T).T
        window_seconds = self.site_model.thresholds.association_window_seconds
        window_starts = np.array([[sighting.start - window_seconds] for sighting in sightings])
        window_ends = np.array([[sighting.end + window_seconds] for sighting in sightings])
        return np.where((self._ends >= window_starts) & (self._starts <= window_ends), scores, -1)

    @cached_property
    def _is_image(self) -> BoolArray:
        return self.is_positive & np.array([reference.camera is None for reference in self.references], bool)

    @cached_property
    def _image_totals(self) -> tuple[FloatArray, int]:
        """The sum over identities of their enrollment images' mean embedding, and the number of those identities."""
        _, indices, counts = np.unique(self.identity_ids[self._is_image], return_inverse=True, return_counts=True)
        return (1 / counts[indices]).astype(np.float32) @ self.embeddings[self._is_image], len(counts)

    def _select_unambiguous_matches(self, scores: FloatArray) -> list[NameMatch | None]:
        """The best identity must lead its negative references, and every other identity, by `name_margin`."""
        margin = self.site_model.thresholds.name_margin
        positive_scores = np.maximum.reduceat(np.where(self.is_positive, scores, -1), self._offsets, 1)
        if not self.is_positive.all():
            negative_scores = np.maximum.reduceat(np.where(self.is_positive, -1, scores), self._offsets, 1)
            positive_scores[positive_scores < negative_scores + margin] = -1
        rows = np.arange(len(scores))
        best_columns = positive_scores.argmax(1)
        best_scores = positive_scores[rows, best_columns]
        positive_scores[rows, best_columns] = -1
        is_unambiguous = best_scores - positive_scores.max(1) >= margin
        return [
            NameMatch(int(self._unique_ids[column]), float(score)) if is_match else None
            for column, score, is_match in zip(best_columns, best_scores, is_unambiguous, strict=True)
        ]


def compute_centroids(references: Sequence[Reference]) -> list[Reference]:
    """Return the mean of each identity's positive references, given in order of identity id, if it has several.

    A centroid is less noisy than any single reference. It applies only where all of its references do.
    """
    centroids = []
    positives = (reference for reference in references if reference.is_positive)
    for _, group in groupby(positives, lambda reference: reference.identity_id):
        members = list(group)
        if len(members) > 1:
            start = max(member.start for member in members)
            end = min(member.end for member in members)
            embedding = l2_normalize(np.sum([member.embedding for member in members], 0))
            centroids.append(replace(members[0], camera=None, start=start, end=end, embedding=embedding))
    return centroids
