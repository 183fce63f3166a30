"""Delete sightings that exceed the age or size limit. Enrollment images and sightings on hold are exempt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import sqlalchemy as sa

from gallery.db.query_filters import fetch_id_array
from gallery.db.schema import aliases, audit, crops, merge_history, sightings
from gallery.repositories import change_log
from gallery.repositories.metadata import get_metadata_value
from gallery.repositories.people import identities
from gallery.repositories.people.references import invalidate_references

BATCH_SIZE = 500  # sightings
SECONDS_PER_DAY = 86_400
EXPIRY_START = "expiry_since"  # metadata key: when the gallery was upgraded from a format without retention


@dataclass(frozen=True)
class RetentionLimits:
    days: float  # the maximum age of a sighting, counted from its storage; 0 for no limit
    audit_days: float  # the maximum age of audit entries and of the merge history
    max_bytes: float | None  # the limit on `get_stored_bytes`


def get_stored_bytes(connection: sa.Connection) -> int:
    """Return the total size of the images and embeddings of all sightings."""
    return int(connection.scalar(sa.select(sa.func.sum(sightings.c.size))) or 0)


def list_expired_sightings(
    connection: sa.Connection, limits: RetentionLimits, now: float, max_batch_bytes: float = math.inf
) -> list[int]:
    """Return the ids of the next batch to delete, oldest first. It ends once its size reaches `max_batch_bytes`."""
    excess_bytes = get_stored_bytes(connection) - limits.max_bytes if limits.max_bytes else 0
    # The age of a sighting that predates retention counts from the upgrade.
    expiry_start = float(get_metadata_value(connection, EXPIRY_START) or 0)
    cutoff_time = now - limits.days * SECONDS_PER_DAY if limits.days else 0
    return [
        sighting_id
        for sighting_id, stored_time, preceding_bytes in _list_removable_sightings(connection)
        if (max(stored_time, expiry_start) < cutoff_time or preceding_bytes < excess_bytes)
        and preceding_bytes < max_batch_bytes
    ]


def list_oldest_sightings(connection: sa.Connection, byte_count: float) -> list[int]:
    """Return the ids of the oldest removable sightings that add up to `byte_count`, at most BATCH_SIZE of them."""
    removable = _list_removable_sightings(connection)
    return [sighting_id for sighting_id, _, preceding_bytes in removable if preceding_bytes < byte_count]


def delete_sightings(connection: sa.Connection, sighting_ids: Sequence[int]) -> None:
    """Delete sightings with their crops and frames, and the unnamed identities that become empty."""
    is_deleted = sightings.c.id.in_(sighting_ids)
    identity_ids = set(connection.scalars(sa.select(sightings.c.identity_id).where(is_deleted)))
    crop_ids = fetch_id_array(connection, sa.select(crops.c.id).where(crops.c.sighting_id.in_(sighting_ids)))
    change_log.append_change(connection, "crop_removed", crop_ids)
    _transfer_aliases(connection, sighting_ids)
    if connection.scalar(sa.select(sa.exists().where(is_deleted, sightings.c.origin == "user"))):
        invalidate_references(connection)
    connection.execute(sightings.delete().where(is_deleted))
    identities.delete_empty_identities(connection, identity_ids)


def trim_histories(connection: sa.Connection, limits: RetentionLimits, now: float) -> None:
    """Delete the audit entries and the merge history that are older than `limits.audit_days`."""
    cutoff_time = now - limits.audit_days * SECONDS_PER_DAY
    connection.execute(audit.delete().where(audit.c.time < cutoff_time))
    connection.execute(merge_history.delete().where(merge_history.c.time < cutoff_time))


def _list_removable_sightings(connection: sa.Connection) -> list[tuple[int, float, int]]:
    """Return (id, storage time, total bytes of the older sightings) for the oldest BATCH_SIZE."""
    query = sa.select(sightings.c.id, sightings.c.stored, sightings.c.size).where(~sightings.c.held, ~sightings.c.open)
    rows = connection.execute(query.order_by(sightings.c.stored).limit(BATCH_SIZE)).all()
    totals = accumulate((row.size for row in rows), initial=0)
    return [(row.id, row.stored, total) for row, total in zip(rows, totals, strict=False)]


def _transfer_aliases(connection: sa.Connection, deleted_ids: Sequence[int]) -> None:
    """Point the aliases of `deleted_ids` to the identity's newest remaining sighting, so that merged ids resolve."""
    deleted = sightings.alias()
    remaining = sightings.alias()
    successor_id = (
        sa.select(sa.func.max(remaining.c.id))
        .join_from(deleted, remaining, deleted.c.identity_id == remaining.c.identity_id)
        .where(deleted.c.id == aliases.c.sighting_id, remaining.c.id.not_in(deleted_ids))
        .scalar_subquery()
    )
    update = aliases.update().where(aliases.c.sighting_id.in_(deleted_ids))
    connection.execute(update.values(sighting_id=sa.func.coalesce(successor_id, aliases.c.sighting_id)))
