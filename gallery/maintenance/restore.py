"""Bring a backup up to date with what must not be undone: erasures, revocations, and ids that were already issued."""

import time
from collections.abc import Iterable
from itertools import islice

import sqlalchemy as sa

from gallery.db import schema
from gallery.maintenance import retention
from gallery.maintenance.copying import get_last_id, set_last_id
from gallery.repositories import audit_log, change_log
from gallery.repositories.api_keys import delete_key
from gallery.repositories.metadata import set_metadata_value
from gallery.repositories.people import identities
from gallery.repositories.tombstones import Tombstone, insert_tombstone, list_tombstones

# Upper bounds on the average number of ids that a gallery issues per second.
MAX_IDS_PER_SECOND = {"changes": 10_000, "crops": 10_000, "audit": 10_000, "sightings": 1_000, "identities": 1_000}
DEFAULT_MAX_IDS_PER_SECOND = 10
CLOCK_MARGIN_SECONDS = 3600


def skip_issued_ids(connection: sa.Connection, backup_time: float) -> None:
    """Advance every id sequence past all that the gallery can have issued since `backup_time`.

    The gap grows with time, so a second restore of the same backup also skips the ids issued after the first.
    """
    elapsed_seconds = max(0.0, time.time() - backup_time) + CLOCK_MARGIN_SECONDS
    for table in schema.tables.sorted_tables:
        if schema.has_id_sequence(table):
            gap = round(elapsed_seconds * MAX_IDS_PER_SECOND.get(table.name, DEFAULT_MAX_IDS_PER_SECOND))
            set_last_id(connection, table.name, (get_last_id(connection, table.name) or 0) + gap)
    change_log.append_change(connection, "gallery_restored", [""])
    set_metadata_value(connection, change_log.RESTORED_POSITION, str(change_log.get_last_position(connection)))


def get_backup_time(connection: sa.Connection) -> float:
    """Return the time of the last recorded activity, which is no later than the time of the backup."""
    times = [connection.scalar(sa.select(sa.func.max(table.c.time))) for table in (schema.changes, schema.audit)]
    return max((value for value in times if value is not None), default=time.time())


def apply_tombstones(connection: sa.Connection, tombstones: Iterable[Tombstone]) -> int:
    """Apply and store those of `tombstones` that the gallery lacks, oldest first. Return their count."""
    known_signatures = {
        (tombstone.time, tombstone.kind, tombstone.subject) for tombstone in list_tombstones(connection)
    }
    known_count = len(known_signatures)
    for tombstone in sorted(tombstones, key=lambda tombstone: tombstone.time):
        if (signature := (tombstone.time, tombstone.kind, tombstone.subject)) in known_signatures:
            continue
        known_signatures.add(signature)
        last_id = connection.scalar(sa.select(sa.func.max(schema.tombstones.c.id))) or 0
        _apply_tombstone(connection, tombstone)
        # The original replaces the tombstones that applying it has recorded, so that it is recognized next time.
        connection.execute(schema.tombstones.delete().where(schema.tombstones.c.id > last_id))
        insert_tombstone(connection, tombstone)
    return len(known_signatures) - known_count


def prepare_restored_gallery(connection: sa.Connection, tombstones: Iterable[Tombstone], actor: str) -> int:
    """Make a copy of a backup safe to serve, and return the number of tombstones that were applied."""
    skip_issued_ids(connection, get_backup_time(connection))
    applied_count = apply_tombstones(connection, tombstones)
    connection.execute(schema.sessions.delete())  # they may have been signed out or used since the backup
    audit_log.record_action(connection, actor, "restore")
    return applied_count


def _apply_tombstone(connection: sa.Connection, tombstone: Tombstone) -> None:
    if tombstone.kind == "key_revocation":
        delete_key(connection, tombstone.subject)
    elif tombstone.kind == "webhook_removal":
        connection.execute(schema.webhooks.delete().where(schema.webhooks.c.id == int(tombstone.subject)))
    else:
        identity_ids = [int(tombstone.subject), *tombstone.details.get("merged_ids", [])]
        if tombstone.kind == "erasure":
            _apply_erasure(connection, identity_ids, tombstone)
        else:
            for identity in identities.get_identities_by_ids(connection, identity_ids).values():
                if identity.name:
                    identities.unregister_identity(connection, identity)


def _apply_erasure(connection: sa.Connection, identity_ids: list[int], tombstone: Tombstone) -> None:
    """In the backup, the person's sightings can belong to other identities, and other people's to theirs."""
    sightings = schema.sightings
    erased = schema.erased_sightings
    sighting_keys = iter(tombstone.details.get("sighting_keys", []))
    while batch := list(islice(sighting_keys, retention.BATCH_SIZE)):
        sighting_ids = connection.scalars(sa.select(sightings.c.id).where(sightings.c.key.in_(batch))).all()
        retention.delete_sightings(connection, sighting_ids)
        connection.execute(erased.delete().where(erased.c.key.in_(batch)))
        connection.execute(erased.insert(), [{"key": key, "time": tombstone.time} for key in batch])
    if oldest_id := tombstone.details.get("oldest_sighting_id"):
        was_moved_out = sightings.c.identity_id.in_(identity_ids) & (sightings.c.id >= oldest_id)
        for sighting_id in connection.scalars(sa.select(sightings.c.id).where(was_moved_out)).all():
            assignment = {"identity_id": identities.create_identity(connection), "origin": "automatic", "score": None}
            connection.execute(sightings.update().where(sightings.c.id == sighting_id).values(assignment))
    for identity_id in identities.get_identities_by_ids(connection, identity_ids):
        identities.erase_identity(connection, identity_id)
