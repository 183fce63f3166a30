"""The ordered log of writes. It holds ids, never names or images, so erasure can leave it unchanged.

An entry's id is its position. Entries that have details are events, which are published to users.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import sqlalchemy as sa

from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import IdType, changes
from gallery.records import Event
from gallery.repositories.metadata import get_metadata_value

MAX_CHANGE_COUNT = 1_000_000
RESTORED_POSITION = "restored_position"  # metadata key: the first position after the gap that a restore leaves
EventDetails = Mapping[str, int | str]
EventKind = Literal[
    "sighting_appeared",
    "sighting_moved",
    "person_seen",
    "camera_changed",
    "alert",
    "watch_expired",
    "identity_merged",
    "identity_split",
    "identity_changed",
    "identity_unregistered",
    "identity_erased",
    "camera_offline",
    "camera_online",
]

EVENT_MAPPER = RecordMapper(Event, changes)


def append_change(connection: sa.Connection, kind: str, subjects: Iterable[int | str]) -> None:
    """Append an internal entry for each of `subjects`."""
    if rows := [{"time": time.time(), "kind": kind, "subject": str(subject)} for subject in subjects]:
        connection.execute(changes.insert(), rows)


def publish_events(connection: sa.Connection, kind: EventKind, events: Iterable[EventDetails]) -> None:
    """Append an event for each of `events`. The first value of each mapping becomes the entry's subject."""
    rows = []
    for details in events:
        subject = next(iter(details.values()))
        rows.append({"time": time.time(), "kind": kind, "subject": str(subject), "details": details})
    if rows:
        connection.execute(changes.insert(), rows)


def publish_reassignments(connection: sa.Connection, moves: Iterable[Sequence[int]]) -> None:
    """Publish `sighting_moved` for each (sighting id, previous identity id, new identity id)."""
    events = [
        {"sighting_id": sighting_id, "from_identity_id": source_id, "identity_id": target_id}
        for sighting_id, source_id, target_id in moves
    ]
    publish_events(connection, "sighting_moved", events)


def list_events(connection: sa.Connection, after_id: int, limit: int) -> list[Event]:
    """Return the first `limit` events after the position `after_id`."""
    query = EVENT_MAPPER.query.where(changes.c.id > after_id, changes.c.details.is_not(None))
    return EVENT_MAPPER.build_records(connection.execute(query.order_by(changes.c.id).limit(limit)))


def get_first_position(connection: sa.Connection) -> int:
    """Return the position of the oldest entry, or 1 if the log is empty."""
    return connection.scalar(sa.select(sa.func.min(changes.c.id))) or 1


def get_last_position(connection: sa.Connection) -> int:
    """Return the position of the newest entry, or 0 if the log is empty."""
    return connection.scalar(sa.select(sa.func.max(changes.c.id))) or 0


def select_subjects(kind: str, after_id: int) -> sa.Select[int]:
    """Return a query for the integer subjects of the entries of `kind` after the position `after_id`."""
    return sa.select(sa.cast(changes.c.subject, IdType)).where(changes.c.id > after_id, changes.c.kind == kind)


def has_erasure_after(connection: sa.Connection, after_id: int) -> bool:
    """Return whether an identity was erased or unregistered after the position `after_id`."""
    is_erasure = changes.c.kind.in_(["identity_erased", "identity_unregistered"])
    return bool(connection.scalar(sa.select(sa.exists().where(changes.c.id > after_id, is_erasure))))


def trim_changes(connection: sa.Connection, applied_position: int) -> None:
    """Delete the entries that are MAX_CHANGE_COUNT or more positions before `applied_position`.

    The positions that a restore skipped do not count, or undelivered events would be lost.
    """
    cutoff_position = applied_position - MAX_CHANGE_COUNT
    if cutoff_position > 0 and cutoff_position > int(get_metadata_value(connection, RESTORED_POSITION) or 0):
        connection.execute(changes.delete().where(changes.c.id <= cutoff_position))
