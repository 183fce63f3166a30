"""The watchlist and its events."""

import time

from app.notifications.events import read_events
from gallery.records import Page
from gallery.repositories.people import alerts
from tests.support.factories import (
    ANN,
    BOB,
    THRESHOLDS,
    make_identity_service,
    make_sighting_update,
    register_identity,
    store_updates,
)
from tracking.association.associator import IdentityAssociator


def list_event_details(gallery, kind):
    events, _ = read_events(gallery, 0, [kind])
    return [event.details for event in events]


def count_alerts(gallery):
    with gallery.read_transaction() as connection:
        return len(alerts.list_alerts(connection, Page()))


def test_only_watched_identities_raise_alerts_at_most_once_per_cooldown(gallery):
    now = time.time()
    ann = register_identity(gallery, "Ann", ANN, now)
    register_identity(gallery, "Bob", BOB, now)
    make_identity_service(gallery).update_identity(ann.id, watched=True)
    store_updates(gallery, make_sighting_update("old", ANN, start=now - 3600))
    assert list_event_details(gallery, "alert") == []

    ann_update = make_sighting_update("a", ANN, "hall", now - 5, is_open=True)
    store_updates(gallery, ann_update, make_sighting_update("b", BOB, start=now - 5))
    store_updates(gallery, make_sighting_update("c", ANN, "yard", now + 20))
    assert [(alert["name"], alert["camera"]) for alert in list_event_details(gallery, "alert")] == [("Ann", "hall")]
    names = [details["name"] for details in list_event_details(gallery, "person_seen")]
    assert sorted(names) == ["Ann", "Ann", "Ann", "Bob"]
    transitions = [
        (details["from_camera"], details["camera"]) for details in list_event_details(gallery, "camera_changed")
    ]
    assert transitions == [("door", "hall"), ("hall", "yard")]

    associator = IdentityAssociator(gallery, THRESHOLDS, alert_cooldown_seconds=0)
    associator.store_updates([make_sighting_update("a", ANN, "hall", now - 5, now + 9)])
    assert len(list_event_details(gallery, "alert")) == 1
    associator.store_updates([make_sighting_update("d", ANN, start=now + 40)])
    make_identity_service(gallery).erase_identity(ann.id)
    assert [alert["name"] for alert in list_event_details(gallery, "alert")] == [None, None]


def test_past_alert_follows_a_merge_but_not_a_split_to_another_name(gallery):
    ann = register_identity(gallery, "Ann", ANN, time.time())
    duplicate = register_identity(gallery, "Ann again", BOB)
    identity_service = make_identity_service(gallery)
    identity_service.update_identity(ann.id, watched=True)
    (sighting,) = store_updates(gallery, make_sighting_update("a", ANN, start=time.time()))
    identity_service.merge_identities(duplicate.id, ann.id)
    assert count_alerts(gallery) == 1
    split_identity = identity_service.split_identity(duplicate.id, [sighting.id])
    identity_service.update_identity(split_identity.id, name="Bob")
    assert count_alerts(gallery) == 0
