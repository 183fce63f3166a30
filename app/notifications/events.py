"""Read events from the change log, in the form that the event stream, webhooks and MQTT deliver."""

import json
import time
from collections.abc import Collection
from dataclasses import replace

from app.timestamps import format_time
from gallery.db.database import TransactionProvider
from gallery.records import Event
from gallery.repositories import change_log
from gallery.repositories.people import identities

BATCH_SIZE = 500
GAP_KIND = "events_missed"
KINDS_WITH_NAME = ("person_seen", "alert")


def read_events(database: TransactionProvider, after_id: int, kinds: Collection[str] = ()) -> tuple[list[Event], int]:
    """Return the next events of `kinds` (all if empty), and the `after_id` for the next call.

    Names are looked up now, so an erased name is never sent. If the log has been trimmed past `after_id`, the only
    event is of GAP_KIND, regardless of `kinds`.
    """
    with database.read_transaction() as connection:
        trimmed_through_id = change_log.get_first_position(connection) - 1
        last_id = change_log.get_last_position(connection)
        # Ids that PostgreSQL skipped at the start of an untrimmed log are not a gap.
        if after_id < trimmed_through_id and after_id < last_id - change_log.MAX_CHANGE_COUNT:
            now = time.time()
            gap_details = {"time": format_time(now), "after_id": after_id, "through_id": trimmed_through_id}
            return [Event(trimmed_through_id, now, GAP_KIND, gap_details)], trimmed_through_id
        batch = change_log.list_events(connection, after_id, BATCH_SIZE)
        position = batch[-1].id if len(batch) == BATCH_SIZE else max(after_id, last_id)
        selected_events = [event for event in batch if not kinds or event.kind in kinds]
        identity_ids = {event.details["identity_id"] for event in selected_events if event.kind in KINDS_WITH_NAME}
        names_by_id = identities.get_names_by_ids(connection, identity_ids)
    events = []
    for event in selected_events:
        details = {"time": format_time(event.time)} | event.details
        if event.kind in KINDS_WITH_NAME:
            details |= {"name": names_by_id.get(event.details["identity_id"])}
        events.append(replace(event, details=details))
    return events, position


def serialize_event(event: Event) -> bytes:
    """Return the JSON body of a webhook request or an MQTT message."""
    return json.dumps({"id": event.id, "event": event.kind} | event.details).encode()
