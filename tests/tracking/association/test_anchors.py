"""Naming with calibrated thresholds, where the mean of a cluster must match the references."""

from dataclasses import replace

import numpy as np
import pytest

from gallery.records import NO_FILTER, Reference
from runtime.common.embeddings import l2_normalize
from tests.support.factories import (
    ANN,
    BOB,
    CY,
    DIMENSIONS,
    THRESHOLDS,
    get_names_by_key,
    get_sightings_by_key,
    make_sighting_update,
    make_similar_embedding,
    register_identity,
    store_updates,
)
from tracking.association.config import DEFAULT_CONFIG
from tracking.association.references import ReferenceSet
from tracking.association.site.site_model import SiteModel
from tracking.association.site.whitening import WhitenedSimilarity

CALIBRATED_THRESHOLDS = replace(
    THRESHOLDS, relaxed_threshold=0.6, is_association_threshold_fixed=False, is_name_threshold_fixed=False
)
AXES = np.eye(DIMENSIONS, dtype=np.float32)


def store_walk(gallery, embeddings):
    """Store consecutive sightings on one camera, and return their names in order."""
    updates = [
        make_sighting_update(str(index), embedding, start=6 * index) for index, embedding in enumerate(embeddings)
    ]
    store_updates(gallery, *updates, thresholds=CALIBRATED_THRESHOLDS)
    names_by_key = get_names_by_key(gallery)
    return [names_by_key[update.key] for update in updates]


def test_cluster_mean_names_only_members_that_match_the_reference(gallery):
    register_identity(gallery, "Ann", ANN)
    embeddings = [make_similar_embedding(ANN, cosine) for cosine in (0.9, 0.9, 0.9, 0.9, 0.9, 0.9, 0.57, 0.45)]
    assert store_walk(gallery, embeddings) == ["Ann"] * 7 + [None]


def test_chance_match_of_a_stranger_is_not_named(gallery):
    register_identity(gallery, "Ann", ANN)
    embeddings = [make_similar_embedding(ANN, cosine) for cosine in (0.82, 0.55, 0.55, 0.55, 0.55)]
    assert store_walk(gallery, embeddings) == [None] * 5


def test_first_sighting_of_a_site_is_named(gallery):
    register_identity(gallery, "Ann", ANN)
    assert store_walk(gallery, [make_similar_embedding(ANN, 0.85)]) == ["Ann"]


@pytest.mark.parametrize("sighting_count", [8, 3 * DIMENSIONS])
def test_whitening_discounts_a_direction_that_all_people_share(gallery, sighting_count):
    store_updates(gallery, make_sighting_update("template", ANN))
    template = get_sightings_by_key(gallery)["template"]
    sample = [replace(template, identity_id=index % 8) for index in range(sighting_count)]
    embeddings = l2_normalize(np.stack([AXES[0] + AXES[1 + sighting.identity_id] for sighting in sample]))
    shared_reference = l2_normalize(AXES[0] + AXES[12])
    individual_reference = l2_normalize(AXES[1] + AXES[12])
    references = np.stack([shared_reference, individual_reference])
    assert references @ embeddings[0] == pytest.approx([0.5, 0.5])

    similarity = WhitenedSimilarity(sample, embeddings, DEFAULT_CONFIG)
    shared_score, individual_score = similarity.compute_similarities(embeddings[:1], references)[0]
    assert shared_score < 0.3 < 0.5 < individual_score


def test_color_cast_shared_by_enrollment_images_is_reduced():
    references = [
        Reference(identity_id, True, None, 0, 0, l2_normalize(embedding + AXES[9]))
        for identity_id, embedding in enumerate([ANN, BOB, CY])
    ]
    site_model = SiteModel([], CALIBRATED_THRESHOLDS)
    (alone,) = ReferenceSet(references[:1], site_model).compute_identity_embeddings(0, NO_FILTER)
    (with_others,) = ReferenceSet(references, site_model).compute_identity_embeddings(0, NO_FILTER)
    assert alone == pytest.approx(references[0].embedding, abs=1e-6)
    assert with_others @ ANN > alone @ ANN + 0.05
