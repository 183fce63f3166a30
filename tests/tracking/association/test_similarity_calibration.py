"""Association thresholds that are calibrated on the site, with synthetic embeddings."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gallery.repositories.people import crops, identities
from runtime.common.embeddings import l2_normalize
from runtime.common.records import Crop
from runtime.model_card import ModelCard, ThresholdsFit
from tests.support.factories import (
    get_names_by_key,
    get_sightings_by_key,
    make_identity_service,
    make_sighting_update,
    open_gallery,
)
from tracking.association.associator import IdentityAssociator
from tracking.association.thresholds import resolve_thresholds

DIMENSIONS = 256
PERSON_COUNT = 12


def make_thresholds(shared_fraction=0.0, **settings):
    """Return the thresholds of an embedder whose cosines all rise by `shared_fraction` of their distance from 1."""
    scores = {"link_score": 0.5, "name_score": 0.63}
    false_match_rates = {"link_score": 2e-3, "name_score": 1e-4}
    card = ModelCard(
        thresholds={key: score + shared_fraction * (1 - score) for key, score in scores.items()},
        thresholds_fit=ThresholdsFit(person_count=100, false_match_rates=false_match_rates, true_match_rates={}),
    )
    return resolve_thresholds(SimpleNamespace(weights=SimpleNamespace(card=card)), 3600, **settings)


def make_random_embeddings(count, seed):
    return l2_normalize(np.random.default_rng(seed).normal(size=(count, DIMENSIONS)))


def mix_embeddings(embeddings, other_embeddings, cosine):
    return l2_normalize(cosine * embeddings + np.sqrt(1 - cosine**2) * other_embeddings)


def make_updates(camera, embeddings, delay_seconds):
    """People pass in threes, so that the camera has concurrent sightings."""
    return [
        make_sighting_update(f"{camera} {index}", embedding, camera, index // 3 * 20 + delay_seconds)
        for index, embedding in enumerate(embeddings)
    ]


def open_test_gallery(directory):
    return closing(open_gallery(directory, dimensions=DIMENSIONS))


def count_links(directory, thresholds, door_embeddings, hall_embeddings):
    """Store both cameras' sightings in order of time, and count the people who have the same identity on both."""
    updates = make_updates("door", door_embeddings, 0) + make_updates("hall", hall_embeddings, 10)
    updates.sort(key=lambda update: update.start)
    with open_test_gallery(directory) as gallery:
        associator = IdentityAssociator(gallery, thresholds)
        for offset in range(0, len(updates), 3):
            associator.store_updates(updates[offset : offset + 3])
        identity_ids = {key: sighting.identity_id for key, sighting in get_sightings_by_key(gallery).items()}
    link_count = sum(identity_ids[f"door {index}"] == identity_ids[f"hall {index}"] for index in range(PERSON_COUNT))
    assert len(set(identity_ids.values())) == len(updates) - link_count  # there is no other link
    return link_count


DOOR_EMBEDDINGS = make_random_embeddings(PERSON_COUNT, 0)
POOR_MATCH_EMBEDDINGS = mix_embeddings(DOOR_EMBEDDINGS, make_random_embeddings(PERSON_COUNT, 1), 0.37)


def make_impostor_embeddings():
    """Return impostors for DOOR_EMBEDDINGS, where index 5 is as similar as a poor match."""
    embeddings = make_random_embeddings(PERSON_COUNT, 3)
    embeddings[5] = POOR_MATCH_EMBEDDINGS[5]
    return embeddings


@pytest.mark.parametrize("shared_fraction", [0, 0.6])
def test_poorly_matching_camera_is_linked_on_any_cosine_scale(tmp_path, shared_fraction):
    shared_embedding = make_random_embeddings(1, 2)
    door_embeddings, hall_embeddings = (
        mix_embeddings(shared_embedding, embeddings, np.sqrt(shared_fraction))
        for embeddings in (DOOR_EMBEDDINGS, POOR_MATCH_EMBEDDINGS)
    )
    thresholds = make_thresholds(shared_fraction)
    assert np.median((door_embeddings * hall_embeddings).sum(1)) < thresholds.association_threshold - 0.02
    assert count_links(tmp_path, thresholds, door_embeddings, hall_embeddings) == PERSON_COUNT


def test_same_cosine_does_not_link_cameras_without_shared_people(tmp_path):
    assert count_links(tmp_path, make_thresholds(), DOOR_EMBEDDINGS, make_impostor_embeddings()) == 0


def test_configured_association_threshold_replaces_calibration(tmp_path):
    assert (
        count_links(
            tmp_path / "high", make_thresholds(association_threshold=0.6), DOOR_EMBEDDINGS, POOR_MATCH_EMBEDDINGS
        )
        == 0
    )
    assert (
        count_links(
            tmp_path / "low", make_thresholds(association_threshold=0.22), DOOR_EMBEDDINGS, make_impostor_embeddings()
        )
        == 1
    )


def test_impostors_stay_separate_on_many_cameras_with_small_samples(tmp_path):
    # Few dimensions give impostors the spread of cosines that the card describes.
    embeddings = make_random_embeddings(100, 6) * (np.arange(DIMENSIONS) < 64)
    updates = [
        make_sighting_update(str(index), l2_normalize(embedding), f"camera {index // 5}")
        for index, embedding in enumerate(embeddings)
    ]
    with open_test_gallery(tmp_path) as gallery:
        new_sightings = IdentityAssociator(gallery, make_thresholds()).store_updates(updates)
    assert len({sighting.identity_id for sighting in new_sightings}) >= 98


def test_configured_name_threshold_leaves_association_calibrated():
    expected = replace(make_thresholds(), name_threshold=0.9, relaxed_threshold=0.9, is_name_threshold_fixed=True)
    assert make_thresholds(name_threshold=0.9) == expected


@pytest.mark.parametrize(
    ("settings", "absent_count", "is_lowered"),
    [({}, 0, True), ({"name_threshold": 0.63}, 0, False), ({}, 300, False)],
)
def test_small_site_lowers_name_threshold_unless_configured_or_many_names(tmp_path, settings, absent_count, is_lowered):
    thresholds = make_thresholds(**settings)
    hall_embeddings = mix_embeddings(DOOR_EMBEDDINGS, make_random_embeddings(PERSON_COUNT, 1), 0.7)
    enrollment_embedding = mix_embeddings(DOOR_EMBEDDINGS[0], make_random_embeddings(1, 4)[0], 0.58)
    with open_test_gallery(tmp_path) as gallery:
        with gallery.write_transaction() as connection:
            for index, embedding in enumerate(make_random_embeddings(absent_count, 5)):
                identity_id = identities.create_identity(connection, name=f"Absent {index}")
                crops.add_crops(connection, [(identity_id, Crop(0, b"photo", embedding))], "identity_id")
        associator = IdentityAssociator(gallery, thresholds)
        associator.store_updates(make_updates("door", DOOR_EMBEDDINGS, 0) + make_updates("hall", hall_embeddings, 10))
        make_identity_service(gallery, thresholds).register_identity(
            [Crop(0, b"photo", enrollment_embedding)], name="Ann"
        )
        with gallery.read_transaction() as connection:
            site_model = associator.get_site_model(connection)
        assert (site_model.name_threshold < 0.58) == is_lowered
        assert site_model.anchor_threshold >= thresholds.name_threshold
        assert get_names_by_key(gallery)["door 0"] is None  # the cluster's mean is below anchor_threshold
