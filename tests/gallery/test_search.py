"""Ranking identities by similarity."""

from dataclasses import replace

import numpy as np

from gallery.records import NO_FILTER, SightingFilter
from gallery.repositories.people import sightings
from gallery.search import CANDIDATE_COUNT
from runtime.common.embeddings import l2_normalize
from runtime.common.records import Crop
from tests.gallery.helpers import rank_by_similarity_to_ann
from tests.support.factories import ANN, BOB, DIMENSIONS, make_sighting_update, store_updates


def test_ranking_equals_linear_scan(gallery):
    embeddings = l2_normalize(np.random.default_rng(0).normal(size=(CANDIDATE_COUNT + 200, DIMENSIONS)))
    updates = [
        make_sighting_update(str(index), embedding, "b" if index % 2 else "a", start=10.0 * index)
        for index, embedding in enumerate(embeddings)
    ]
    with gallery.write_transaction() as connection:
        all_sightings = sightings.upsert_sightings(connection, updates)
    filtered_sightings = [sighting for sighting in all_sightings[100:] if sighting.camera == "b"]
    for sighting_filter, matching in ((NO_FILTER, all_sightings), (SightingFilter("b", 1002), filtered_sightings)):
        with gallery.read_transaction() as connection:
            scores = rank_by_similarity_to_ann(connection, gallery, 10, sighting_filter)
        expected = sorted(matching, key=lambda sighting: -sighting.embedding @ ANN)[:10]
        assert list(scores) == [sighting.identity_id for sighting in expected]


def test_identity_with_many_crops_does_not_exclude_other_identities(gallery):
    many_crops = (Crop(0, b"", ANN),) * 2 * CANDIDATE_COUNT
    store_updates(gallery, replace(make_sighting_update("a", ANN), crops=many_crops), make_sighting_update("b", BOB))
    with gallery.read_transaction() as connection:
        assert list(rank_by_similarity_to_ann(connection, gallery, 5).values()) == [1, 0]
