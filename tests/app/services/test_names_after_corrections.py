"""Names, alerts and search results after a user's corrections."""

import time

import numpy as np
import pytest

from app.notifications.events import read_events
from app.services.search_service import ImageQuery
from gallery.records import NO_FILTER, Page
from gallery.repositories import audit_log
from gallery.repositories.people import alerts, identities
from runtime.common.errors import ConflictError
from runtime.common.records import Crop
from tests.support.factories import (
    ANN,
    BOB,
    CY,
    HOUR,
    THRESHOLDS,
    get_identity_groups,
    get_names_by_key,
    get_sightings_by_key,
    make_identity_service,
    make_search_service,
    make_sighting_update,
    make_similar_embedding,
    register_identity,
    store_updates,
)


def split_sighting(gallery, key):
    sighting = get_sightings_by_key(gallery)[key]
    return make_identity_service(gallery).split_identity(sighting.identity_id, [sighting.id])


def merge_sightings(gallery, first_key, second_key):
    sightings = get_sightings_by_key(gallery)
    return make_identity_service(gallery).merge_identities(
        sightings[first_key].identity_id, sightings[second_key].identity_id
    )


def list_events(gallery, kind):
    events, _ = read_events(gallery, 0, [kind])
    return [event.details for event in events]


def list_confident_ids(gallery, query):
    with gallery.read_transaction() as connection:
        matches = make_search_service(gallery).search_identities(connection, query, 5, -1, NO_FILTER)
    return [match.identity.id for match in matches if match.confident]


@pytest.mark.parametrize("similarities", [(0.87, 0.89), (0.89, 0.87)])
def test_second_rejection_does_not_cancel_the_first(gallery, similarities):
    """The impostor scores 0.9 with Ann's image, and only the rejection at 0.89 is within name_margin of that."""
    register_identity(gallery, "Ann", ANN)
    impostor = make_similar_embedding(ANN, 0.9, axis=5)
    for index, similarity in enumerate(similarities):
        embedding = 0.9 * ANN
        embedding[5] = (similarity - 0.9 * 0.9) / impostor[5]
        embedding[6 + index] = np.sqrt(1 - embedding @ embedding)
        store_updates(gallery, make_sighting_update(f"rejected {index}", embedding, start=10 * index))
        assert get_names_by_key(gallery)[f"rejected {index}"] == "Ann"
        split_sighting(gallery, f"rejected {index}")
    store_updates(
        gallery, make_sighting_update("impostor", impostor, start=60), make_sighting_update("ann", ANN, start=80)
    )
    assert {key for key, name in get_names_by_key(gallery).items() if name} == {"ann"}


def test_user_group_loses_an_automatic_name_as_a_whole(gallery):
    store_updates(
        gallery, make_sighting_update("a", make_similar_embedding(ANN, 0.95)), make_sighting_update("b", CY, "hall")
    )
    merge_sightings(gallery, "a", "b")
    register_identity(gallery, "Ann", ANN)
    store_updates(gallery, make_sighting_update("like b", CY, "yard", 60))
    assert get_names_by_key(gallery) == {"a": "Ann", "b": "Ann", "like b": None}
    register_identity(gallery, "Twin", make_similar_embedding(ANN, 0.99, axis=5))
    assert get_names_by_key(gallery) == {"a": None, "b": None, "like b": None}
    assert get_sightings_by_key(gallery)["a"].identity_id == get_sightings_by_key(gallery)["b"].identity_id


def test_confirming_a_member_confirms_its_user_group(gallery):
    store_updates(gallery, make_sighting_update("a", ANN), make_sighting_update("b", CY, "hall"))
    merge_sightings(gallery, "a", "b")
    ann = register_identity(gallery, "Ann", ANN)
    make_identity_service(gallery).confirm_sighting(get_sightings_by_key(gallery)["a"].id, ann.id)
    store_updates(gallery, make_sighting_update("like b", CY, "yard", 60))
    assert set(get_names_by_key(gallery).values()) == {"Ann"}


def test_rejecting_the_matching_member_removes_the_name_from_its_user_group(gallery):
    store_updates(gallery, make_sighting_update("a", ANN), make_sighting_update("b", CY, "hall"))
    merge_sightings(gallery, "a", "b")
    register_identity(gallery, "Ann", ANN)
    assert get_names_by_key(gallery)["b"] == "Ann"
    split_sighting(gallery, "a")
    assert get_names_by_key(gallery) == {"a": None, "b": None}


def test_name_does_not_rejoin_the_parts_of_a_split(gallery):
    store_updates(
        gallery,
        make_sighting_update("a", ANN),
        make_sighting_update("b", make_similar_embedding(ANN, 0.9), start=10),
        make_sighting_update("c", ANN, start=20),
    )
    split_sighting(gallery, "b")
    register_identity(gallery, "Ann", ANN)
    store_updates(gallery, make_sighting_update("d", BOB, start=40))
    assert get_names_by_key(gallery) == {"a": "Ann", "b": None, "c": "Ann", "d": None}


def test_second_rejection_keeps_the_first(gallery):
    register_identity(gallery, "Ann", ANN)
    store_updates(gallery, make_sighting_update("a", make_similar_embedding(ANN, 0.88)))
    split_sighting(gallery, "a")
    register_identity(gallery, "Bea", make_similar_embedding(ANN, 0.88))
    assert get_names_by_key(gallery) == {"a": "Bea"}
    split_sighting(gallery, "a")
    store_updates(gallery, make_sighting_update("b", BOB, start=40))
    assert get_names_by_key(gallery)["a"] is None


def test_user_group_stays_unnamed_if_a_member_is_concurrent_with_a_named_sighting(gallery):
    store_updates(gallery, make_sighting_update("a", ANN), make_sighting_update("b", CY, "hall", 60))
    merge_sightings(gallery, "a", "b")
    store_updates(gallery, make_sighting_update("ann", make_similar_embedding(ANN, 0.95), "hall", 61))
    register_identity(gallery, "Ann", ANN)
    assert get_names_by_key(gallery) == {"a": None, "b": None, "ann": "Ann"}


def test_user_group_that_matches_two_names_stays_unnamed(gallery):
    store_updates(gallery, make_sighting_update("a", ANN), make_sighting_update("b", BOB, "hall"))
    merge_sightings(gallery, "a", "b")
    register_identity(gallery, "Ann", ANN)
    assert get_names_by_key(gallery)["b"] == "Ann"
    register_identity(gallery, "Bob", BOB)
    store_updates(gallery, make_sighting_update("c", CY, start=40))
    assert get_names_by_key(gallery) == {"a": None, "b": None, "c": None}
    assert get_identity_groups(gallery) == ["ab", "c"]


def test_search_is_not_confident_of_an_identity_concurrent_with_the_query(gallery):
    ann = register_identity(gallery, "Ann", ANN)
    store_updates(
        gallery, make_sighting_update("ann", ANN), make_sighting_update("impostor", make_similar_embedding(ANN, 0.88))
    )
    sightings = get_sightings_by_key(gallery)
    assert list_confident_ids(gallery, sightings["impostor"]) == [sightings["impostor"].identity_id]
    assert list_confident_ids(gallery, sightings["ann"]) == [ann.id]
    assert list_confident_ids(gallery, ImageQuery(ANN)) == [ann.id]


def test_rejected_alert_has_no_cooldown(gallery):
    now = time.time()
    make_identity_service(gallery).update_identity(register_identity(gallery, "Ann", ANN, now).id, watched=True)
    store_updates(gallery, make_sighting_update("impostor", make_similar_embedding(ANN, 0.85), start=now - 20))
    split_sighting(gallery, "impostor")
    store_updates(gallery, make_sighting_update("ann", ANN, "hall", now - 5))
    store_updates(gallery, make_sighting_update("again", ANN, "yard", now + 5))
    assert [alert["camera"] for alert in list_events(gallery, "alert")] == ["door", "hall"]


def test_merge_keeps_the_later_cooldown(gallery):
    now = time.time()
    target = register_identity(gallery, "Ann", BOB, now)
    source = make_identity_service(gallery).update_identity(
        register_identity(gallery, "Ann Lee", ANN, now).id, watched=True
    )
    store_updates(gallery, make_sighting_update("a", ANN, start=now - 20))
    make_identity_service(gallery).merge_identities(target.id, source.id)
    store_updates(gallery, make_sighting_update("b", ANN, "hall", now + 5))
    assert get_names_by_key(gallery)["b"] == "Ann"
    assert [alert["camera"] for alert in list_events(gallery, "alert")] == ["door"]


def test_watch_expiry_is_announced_once_and_a_confirmed_sighting_renews_it(gallery, monkeypatch):
    now = time.time()
    ann = make_identity_service(gallery).update_identity(
        register_identity(gallery, "Ann", ANN, now - 13 * HOUR).id, watched=True
    )
    register_identity(gallery, "Unwatched", BOB, now - 13 * HOUR)
    store_updates(gallery, make_sighting_update("earlier", ANN, start=now - 2 * HOUR))
    for _ in range(2):
        alerts.publish_expired_watches(gallery, THRESHOLDS.association_window_seconds)
    assert [event["identity_id"] for event in list_events(gallery, "watch_expired")] == [ann.id]

    make_identity_service(gallery).confirm_sighting(get_sightings_by_key(gallery)["earlier"].id, ann.id)
    with gallery.read_transaction() as connection:
        expiry = identities.get_identity(connection, ann.id).compute_matching_expiry(
            THRESHOLDS.association_window_seconds
        )
    assert expiry == pytest.approx(now + 10 * HOUR + 5, abs=0.01)
    store_updates(gallery, make_sighting_update("now", ANN, "hall", now))
    alerts.publish_expired_watches(gallery, THRESHOLDS.association_window_seconds)
    assert (len(list_events(gallery, "alert")), len(list_events(gallery, "watch_expired"))) == (1, 1)
    monkeypatch.setattr(time, "time", lambda: expiry + 1)
    alerts.publish_expired_watches(gallery, THRESHOLDS.association_window_seconds)
    assert len(list_events(gallery, "watch_expired")) == 2


def test_registration_that_conflicts_with_a_watch_is_refused(gallery):
    ann = make_identity_service(gallery).update_identity(register_identity(gallery, "Ann", ANN).id, watched=True)
    with pytest.raises(ConflictError) as error:
        make_identity_service(gallery).register_identity(
            [Crop(0, b"photo", make_similar_embedding(ANN, 0.95))], name="A. Lee"
        )
    assert (error.value.code, error.value.details) == ("already_registered", {"identity_id": ann.id})
    assert make_identity_service(gallery).register_identity([Crop(0, b"photo", BOB)], name="Bob").name == "Bob"
    assert (
        make_identity_service(gallery).register_identity([Crop(0, b"photo", ANN)], allow_duplicate=True, name="Twin").id
        != ann.id
    )


def test_audit_filter_follows_merges_even_after_erasure(gallery):
    store_updates(
        gallery,
        make_sighting_update("a", ANN),
        make_sighting_update("b", CY, "hall"),
        make_sighting_update("other", BOB, "yard"),
    )
    identity_ids = {key: sighting.identity_id for key, sighting in get_sightings_by_key(gallery).items()}
    with gallery.write_transaction() as connection:
        audit_log.record_action(connection, "guard", "view", identity_ids.values())
    ann = register_identity(gallery, "Ann", ANN)
    make_identity_service(gallery).merge_identities(ann.id, identity_ids["b"])
    make_identity_service(gallery).erase_identity(ann.id)
    with gallery.read_transaction() as connection:
        for requested_id in (ann.id, identity_ids["a"], identity_ids["b"]):
            entries = audit_log.list_entries(connection, Page(), NO_FILTER, identity_id=requested_id, action="view")
            assert {entry.identity_id for entry in entries} == {identity_ids["a"], identity_ids["b"]}
