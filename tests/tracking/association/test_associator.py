"""Clustering of sightings into identities."""

from contextlib import closing
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage

from gallery.repositories import change_log
from gallery.repositories.people import identities
from runtime.common.embeddings import l2_normalize
from tests.support.factories import (
    ANN,
    BOB,
    CY,
    HOUR,
    get_identity_groups,
    get_sightings_by_key,
    make_sighting_update,
    make_similar_embedding,
    open_gallery,
    store_updates,
)
from tracking.association.agglomerative import cluster_average_linkage
from tracking.association.cluster_repair import cluster_with_eviction


@given(st.integers(0, 1000), st.integers(2, 30), st.floats(-0.2, 0.8))
def test_unconstrained_clustering_equals_scipy_average_linkage(seed, count, threshold):
    embeddings = l2_normalize(np.random.default_rng(seed).normal(size=(count, 4))).astype(float)
    clusters = cluster_average_linkage(
        embeddings @ embeddings.T, np.ones(count), np.zeros((count, count), bool), threshold
    )
    labels = fcluster(linkage(embeddings, "average", "cosine"), 1 - threshold, "distance")
    expected_clusters = sorted(np.flatnonzero(labels == label).tolist() for label in set(labels))
    assert sorted(map(sorted, clusters)) == expected_clusters


@given(st.integers(0, 1000), st.integers(2, 30))
def test_eviction_preserves_all_rows_and_cannot_link_constraints(seed, count):
    generator = np.random.default_rng(seed)
    embeddings = l2_normalize(generator.normal(size=(count, 3)))
    cannot_link = np.triu(generator.random((count, count)) < 0.1, 1)
    cannot_link |= cannot_link.T
    weights = generator.exponential(1, count)
    clusters = cluster_with_eviction(embeddings @ embeddings.T - 0.2, weights, cannot_link, weights, 0.1)
    assert sorted(row for rows in clusters for row in rows) == list(range(count))
    assert not any(cannot_link[np.ix_(rows, rows)].any() for rows in clusters)


@pytest.mark.parametrize(("conflict_count", "expected_sizes"), [(1, [1, 9]), (3, [5, 5])])
def test_single_conflict_is_evicted_but_several_conflicts_separate_clusters(gallery, conflict_count, expected_sizes):
    first_updates = [make_sighting_update(key, ANN, start=20 * index) for index, key in enumerate("abcde")]
    second_updates = [
        make_sighting_update(
            key, make_similar_embedding(ANN, 0.8), start=20 * index + (0 if index < conflict_count else 10)
        )
        for index, key in enumerate("fghij")
    ]
    store_updates(gallery, *first_updates, *second_updates)
    assert sorted(map(len, get_identity_groups(gallery))) == expected_sizes


def test_identity_persists_across_cameras_and_hours(gallery):
    store_updates(gallery, make_sighting_update("a", ANN), make_sighting_update("b", BOB))
    first_id = get_sightings_by_key(gallery)["a"].identity_id
    store_updates(gallery, make_sighting_update("c", make_similar_embedding(ANN, 0.9), "hall", 2))
    store_updates(gallery, make_sighting_update("d", ANN, "yard", 11 * HOUR))
    assert get_identity_groups(gallery) == ["acd", "b"]
    assert get_sightings_by_key(gallery)["d"].identity_id == first_id


def test_sightings_outside_association_window_are_not_linked(gallery):
    store_updates(gallery, make_sighting_update("a", ANN))
    store_updates(
        gallery, make_sighting_update("b", ANN, start=13 * HOUR), make_sighting_update("c", CY, start=0, end=13 * HOUR)
    )
    assert get_identity_groups(gallery) == ["a", "b", "c"]


def test_expired_neighbors_do_not_displace_candidates_in_window(gallery):
    store_updates(gallery, *(make_sighting_update(f"x{index}", ANN, start=10 * index) for index in range(40)))
    store_updates(gallery, make_sighting_update("a", make_similar_embedding(ANN, 0.9), start=24 * HOUR))
    store_updates(gallery, make_sighting_update("b", ANN, start=26 * HOUR))
    assert "ab" in get_identity_groups(gallery)


def test_reassociation_revises_link_and_alias_follows_sighting(gallery):
    store_updates(gallery, make_sighting_update("a", ANN), make_sighting_update("b", BOB))
    store_updates(gallery, make_sighting_update("c", CY, "hall", end=1, is_open=True))
    announced_id = get_sightings_by_key(gallery)["c"].identity_id
    for end, embedding, expected_groups in ((2, ANN, ["ac", "b"]), (3, BOB, ["a", "bc"])):
        store_updates(gallery, make_sighting_update("c", embedding, "hall", end=end, is_open=True))
        assert get_identity_groups(gallery) == expected_groups
        current_id = get_sightings_by_key(gallery)["c"].identity_id
        with gallery.read_transaction() as connection:
            assert identities.get_identity(connection, announced_id).id == current_id


def test_cannot_link_holds_for_out_of_order_updates(gallery):
    for index, key in enumerate("abcdef"):
        store_updates(gallery, make_sighting_update(key, ANN, start=HOUR + 10 * index))
    store_updates(gallery, make_sighting_update("g", ANN))
    store_updates(gallery, make_sighting_update("h", ANN, end=600))
    assert get_identity_groups(gallery) == ["abcdefg", "h"]


# The camera, the start, the duration and the index of the person.
SIGHTING_SPECS = st.tuples(st.sampled_from("xy"), st.integers(0, 1500), st.integers(1, 700), st.sampled_from([0, 1]))


@given(st.lists(SIGHTING_SPECS, min_size=2, max_size=12))
def test_concurrent_sightings_on_a_camera_never_share_an_identity(sighting_specs):
    embeddings = (ANN, make_similar_embedding(ANN, 0.7))
    with TemporaryDirectory() as directory, closing(open_gallery(Path(directory))) as gallery:
        for key, (camera, start, duration_seconds, person_index) in enumerate(sighting_specs):
            store_updates(
                gallery,
                make_sighting_update(str(key), embeddings[person_index], camera, start, start + duration_seconds),
            )
        for first, second in combinations(get_sightings_by_key(gallery).values(), 2):
            if first.camera == second.camera and first.start <= second.end and second.start <= first.end:
                assert first.identity_id != second.identity_id


def test_monochrome_sightings_link_only_across_brief_gap_on_same_camera(gallery):
    spans = {"a": ("door", 0), "b": ("door", 7), "c": ("hall", 0), "d": ("door", 100)}
    store_updates(gallery, *(make_sighting_update(key, ANN, *span, monochrome=True) for key, span in spans.items()))
    store_updates(gallery, make_sighting_update("e", ANN, "door", 126), make_sighting_update("f", ANN, "yard", 106))
    assert get_identity_groups(gallery) == ["ab", "c", "d", "ef"]


def test_identity_persists_across_switch_to_monochrome(gallery):
    store_updates(
        gallery,
        make_sighting_update("a", ANN, "yard", 0),
        make_sighting_update("b", ANN, "door", 50),
        make_sighting_update("c", BOB, "door", 50),
    )
    night_embeddings = {"d": make_similar_embedding(ANN, 0.9), "e": make_similar_embedding(ANN, 0.85), "f": CY}
    store_updates(
        gallery,
        *(
            make_sighting_update(key, embedding, "door", 56, monochrome=True)
            for key, embedding in night_embeddings.items()
        ),
    )
    assert get_identity_groups(gallery) == ["abd", "c", "e", "f"]


@settings(max_examples=20)
@given(st.lists(SIGHTING_SPECS, min_size=2, max_size=12))
def test_events_reconstruct_all_identity_assignments(sighting_specs):
    embeddings = (ANN, BOB)
    with TemporaryDirectory() as directory, closing(open_gallery(Path(directory))) as gallery:
        for key, (camera, start, duration_seconds, person_index) in enumerate(sighting_specs):
            store_updates(
                gallery, make_sighting_update(str(key), embeddings[key % 2], camera, start, start + 1, is_open=True)
            )
            store_updates(
                gallery,
                make_sighting_update(str(key), embeddings[person_index], camera, start, start + duration_seconds),
            )
        published_ids = {}
        merged_ids = set()
        with gallery.read_transaction() as connection:
            for event in change_log.list_events(connection, 0, 10_000):
                if event.kind == "identity_merged":
                    merged_ids.add(event.details["identity_id"])
                elif event.kind == "camera_changed":
                    assert published_ids[event.details["sighting_id"]] == event.details["identity_id"]
                else:
                    assert published_ids.get(event.details["sighting_id"]) == event.details.get("from_identity_id")
                    published_ids[event.details["sighting_id"]] = event.details["identity_id"]
        assert published_ids == {
            sighting.id: sighting.identity_id for sighting in get_sightings_by_key(gallery).values()
        }
        assert not merged_ids & set(published_ids.values())
