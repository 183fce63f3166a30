"""The test by which sightings take and lose a registered name."""

from dataclasses import replace

import pytest

from app.services.search_service import ImageQuery
from gallery.records import NO_FILTER, SightingFilter
from gallery.repositories.people import identities
from runtime.common.errors import ConflictError, UserError
from runtime.common.records import Crop
from tests.support.factories import (
    ANN,
    BOB,
    HOUR,
    THRESHOLDS,
    get_names_by_key,
    get_sightings_by_key,
    make_identity_service,
    make_search_service,
    make_sighting_update,
    make_similar_embedding,
    register_identity,
    store_updates,
)

RELAXED_THRESHOLDS = replace(THRESHOLDS, relaxed_threshold=0.6)
RAISED_THRESHOLDS = replace(THRESHOLDS, name_threshold=0.9, relaxed_threshold=0.9)


def get_confidence_by_name(gallery, embedding, sighting_filter=NO_FILTER):
    with gallery.read_transaction() as connection:
        matches = make_search_service(gallery).search_identities(
            connection, ImageQuery(embedding), 5, -1, sighting_filter
        )
    return {match.identity.name: match.confident for match in matches}


def test_enrollment_names_sightings_only_within_association_window(gallery):
    for key, hours in (("long before", -13), ("before", -11)):
        store_updates(gallery, make_sighting_update(key, ANN, start=hours * HOUR))
    register_identity(gallery, "Ann", ANN)
    for key, hours in (("after", 11), ("long after", 13)):
        store_updates(gallery, make_sighting_update(key, ANN, start=hours * HOUR))
    assert get_names_by_key(gallery) == {"long before": None, "before": "Ann", "after": "Ann", "long after": None}


def test_name_does_not_propagate_through_automatic_links(gallery):
    store_updates(
        gallery,
        make_sighting_update("close", make_similar_embedding(ANN, 0.85)),
        make_sighting_update("further", make_similar_embedding(ANN, 0.7), "hall"),
    )
    assert len({sighting.identity_id for sighting in get_sightings_by_key(gallery).values()}) == 1
    register_identity(gallery, "Ann", ANN)
    assert get_names_by_key(gallery) == {"close": "Ann", "further": None}
    assert not get_confidence_by_name(gallery, make_similar_embedding(ANN, 0.7))["Ann"]


def test_ambiguous_second_name_revokes_the_first(gallery):
    store_updates(gallery, make_sighting_update("a", make_similar_embedding(ANN, 0.95)))
    first_id = get_sightings_by_key(gallery)["a"].identity_id
    register_identity(gallery, "Ann", ANN)
    assert get_confidence_by_name(gallery, ANN, SightingFilter("door")) == {"Ann": True}
    register_identity(gallery, "Twin", make_similar_embedding(ANN, 0.99, axis=5))
    assert get_names_by_key(gallery) == {"a": None}
    assert get_confidence_by_name(gallery, ANN) == {"Ann": False, "Twin": False, None: True}
    with gallery.read_transaction() as connection:
        assert identities.get_identity(connection, first_id).name is None


def test_only_a_clear_best_of_concurrent_candidates_is_named(gallery):
    register_identity(gallery, "Ann", ANN)
    store_updates(gallery, make_sighting_update("a", make_similar_embedding(ANN, 0.85)))
    assert get_names_by_key(gallery) == {"a": "Ann"}
    store_updates(gallery, make_sighting_update("b", make_similar_embedding(ANN, 0.86), start=1))
    assert get_names_by_key(gallery) == {"a": None, "b": None}
    store_updates(gallery, make_sighting_update("c", ANN, start=2))
    assert get_names_by_key(gallery) == {"a": None, "b": None, "c": "Ann"}


def test_sighting_that_stops_matching_loses_its_name(gallery):
    register_identity(gallery, "Ann", ANN)
    store_updates(gallery, make_sighting_update("a", ANN, end=1, is_open=True))
    store_updates(gallery, make_sighting_update("a", make_similar_embedding(ANN, 0.5), end=2))
    assert get_names_by_key(gallery) == {"a": None}


def test_confirmed_name_persists_and_names_later_sightings(gallery):
    store_updates(gallery, make_sighting_update("a", BOB, is_open=True))
    make_identity_service(gallery).update_identity(get_sightings_by_key(gallery)["a"].identity_id, name="Bob")
    store_updates(gallery, make_sighting_update("b", BOB, "hall", 60), make_sighting_update("concurrent", BOB, start=1))
    assert get_names_by_key(gallery) == {"a": "Bob", "b": "Bob", "concurrent": None}
    register_identity(gallery, "Rob", BOB)
    assert get_names_by_key(gallery)["a"] == "Bob"


def test_name_is_restored_when_concurrent_candidate_stops_matching(gallery):
    register_identity(gallery, "Ann", ANN)
    store_updates(
        gallery,
        make_sighting_update("a", make_similar_embedding(ANN, 0.9)),
        make_sighting_update("b", make_similar_embedding(ANN, 0.89), is_open=True),
    )
    assert get_names_by_key(gallery) == {"a": None, "b": None}
    store_updates(gallery, make_sighting_update("b", make_similar_embedding(ANN, 0.3), end=9))
    assert get_names_by_key(gallery) == {"a": "Ann", "b": None}


def test_runner_up_name_counts_outside_the_returned_results(gallery):
    later_updates = [make_sighting_update(str(day), ANN, start=24 * HOUR * day) for day in range(1, 30)]
    store_updates(gallery, *later_updates, make_sighting_update("ann", make_similar_embedding(ANN, 0.8, 4)))
    register_identity(gallery, "Ann", make_similar_embedding(ANN, 0.9, axis=4))
    assert get_confidence_by_name(gallery, ANN, SightingFilter(until=HOUR)) == {"Ann": True}
    register_identity(gallery, "Bea", make_similar_embedding(ANN, 0.89, axis=5))
    assert get_confidence_by_name(gallery, ANN, SightingFilter(until=HOUR)) == {"Ann": False}


def test_alias_of_unnamed_identity_cannot_rename_or_erase_a_named_identity(gallery):
    store_updates(gallery, make_sighting_update("a", ANN))
    old_id = get_sightings_by_key(gallery)["a"].identity_id
    with pytest.raises(UserError, match="name it"):
        make_identity_service(gallery).update_identity(old_id, external_id="lost in a merge")
    register_identity(gallery, "Ann", ANN)
    with pytest.raises(ConflictError):
        make_identity_service(gallery).update_identity(old_id, name="Bob")
    with pytest.raises(ConflictError):
        make_identity_service(gallery).erase_identity(old_id)
    assert get_names_by_key(gallery) == {"a": "Ann"}


def test_relaxed_threshold_applies_only_within_presence_window(gallery):
    register_identity(gallery, "Ann", ANN)
    store_updates(
        gallery, make_sighting_update("early", make_similar_embedding(ANN, 0.72), "hall"), thresholds=RELAXED_THRESHOLDS
    )
    assert get_names_by_key(gallery) == {"early": None}
    store_updates(
        gallery,
        make_sighting_update("certain", make_similar_embedding(ANN, 0.95), start=60),
        thresholds=RELAXED_THRESHOLDS,
    )
    store_updates(
        gallery,
        make_sighting_update("poor", make_similar_embedding(ANN, 0.55), "yard", 90),
        thresholds=RELAXED_THRESHOLDS,
    )
    store_updates(
        gallery,
        make_sighting_update("late", make_similar_embedding(ANN, 0.72), "hall", HOUR),
        thresholds=RELAXED_THRESHOLDS,
    )
    assert get_names_by_key(gallery) == {"early": "Ann", "certain": "Ann", "poor": None, "late": None}


def test_previously_concurrent_impostor_stays_unnamed(gallery):
    register_identity(gallery, "Ann", ANN)
    impostor_embedding = make_similar_embedding(ANN, 0.86, axis=5)
    store_updates(gallery, make_sighting_update("ann", ANN), make_sighting_update("impostor", impostor_embedding))
    store_updates(
        gallery,
        make_sighting_update("impostor alone", impostor_embedding, "hall", 60),
        make_sighting_update("ann alone", make_similar_embedding(ANN, 0.86), "yard", 60),
    )
    assert get_names_by_key(gallery) == {"ann": "Ann", "impostor": None, "impostor alone": None, "ann alone": "Ann"}


def test_centroid_of_several_enrollment_images_names_a_sighting(gallery):
    front_embedding = make_similar_embedding(ANN, 0.78, axis=5)
    back_embedding = make_similar_embedding(ANN, 0.78, axis=6)
    ann = register_identity(gallery, "Ann", front_embedding)
    store_updates(gallery, make_sighting_update("a", ANN))
    assert get_names_by_key(gallery) == {"a": None}
    make_identity_service(gallery).add_enrollment_crops(ann.id, [Crop(0, b"back", back_embedding)])
    assert get_names_by_key(gallery) == {"a": "Ann"}


def test_monochrome_sighting_is_never_named_or_confident(gallery):
    store_updates(gallery, make_sighting_update("before", ANN, monochrome=True))
    register_identity(gallery, "Ann", ANN)
    store_updates(gallery, make_sighting_update("after", ANN, "hall", monochrome=True))
    assert get_names_by_key(gallery) == {"before": None, "after": None}
    assert get_confidence_by_name(gallery, ANN) == {"Ann": True, None: False}
    make_identity_service(gallery).update_identity(get_sightings_by_key(gallery)["after"].identity_id, name="Bob")
    store_updates(gallery, make_sighting_update("by day", ANN, "yard"))
    assert get_names_by_key(gallery)["by day"] == "Ann"


def test_raised_threshold_keeps_existing_names(gallery):
    ann = register_identity(gallery, "Ann", ANN)
    store_updates(
        gallery,
        make_sighting_update("old", make_similar_embedding(ANN, 0.85), "hall"),
        make_sighting_update("concurrent", make_similar_embedding(ANN, 0.85), end=50),
    )
    make_identity_service(gallery, RAISED_THRESHOLDS).add_enrollment_crops(ann.id, [Crop(60, b"again", ANN)])
    assert get_names_by_key(gallery) == {"old": "Ann", "concurrent": "Ann"}


def test_better_concurrent_match_revokes_name(gallery):
    register_identity(gallery, "Ann", ANN)
    store_updates(
        gallery,
        make_sighting_update("old", make_similar_embedding(ANN, 0.85), "hall"),
        make_sighting_update("concurrent", make_similar_embedding(ANN, 0.85), end=50),
    )
    assert get_names_by_key(gallery) == {"old": "Ann", "concurrent": "Ann"}
    store_updates(gallery, make_sighting_update("long", ANN, start=10, end=800), thresholds=RAISED_THRESHOLDS)
    assert get_names_by_key(gallery) == {"old": "Ann", "concurrent": None, "long": "Ann"}
