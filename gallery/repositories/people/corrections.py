"""Merges, splits and confirmations by a user. Automatic association never reverts the assignments that they make."""

from collections.abc import Collection

import sqlalchemy as sa

from gallery.db import schema
from gallery.db.schema import crops, idempotency_keys, merges, sightings
from gallery.records import Identity, Sighting
from gallery.repositories import change_log
from gallery.repositories.people import identities, rejections
from gallery.repositories.people.merge_history import record_merges
from gallery.repositories.people.overlaps import find_concurrent_pair, list_intervals
from gallery.repositories.people.references import invalidate_references
from runtime.common.errors import ConflictError, UserError


def merge_identities(connection: sa.Connection, target: Identity, source: Identity) -> int:
    """Merge `source` into `target`, or the reverse if only `source` has a name. Return the remaining id."""
    if target.id == source.id:
        return target.id
    if source.name and not target.name:
        target, source = source, target
    if target.external_id and source.external_id:
        raise ConflictError(f"both identities have an external_id; first clear that of identity {source.id}")
    if pair := find_concurrent_pair(list_intervals(connection, target.id), list_intervals(connection, source.id)):
        message = "one camera saw the sightings {} and {} at once, so they are two people; split one off first"
        raise ConflictError(message.format(*pair), sighting_ids=list(pair))

    if not target.name:
        _assign_as_user(connection, sightings.c.identity_id == target.id, target.id)
    rejections.copy_rejections(connection, source.id, target.id)
    rejections.delete_rejections(connection, source.id)
    _assign_as_user(connection, sightings.c.identity_id == source.id, target.id)
    for table in (crops, merges, idempotency_keys):
        connection.execute(table.update().where(table.c.identity_id == source.id).values(identity_id=target.id))
    alert_state = _get_latest_alert_state(connection, [target.id, source.id])
    connection.execute(schema.identities.delete().where(schema.identities.c.id == source.id))
    connection.execute(merges.insert().values(id=source.id, identity_id=target.id))
    details = {
        "external_id": target.external_id or source.external_id,
        "metadata": source.metadata | target.metadata,
        "watched": target.watched or source.watched,
    }
    update = schema.identities.update().where(schema.identities.c.id == target.id)
    connection.execute(update.values(details | alert_state))
    record_merges(connection, {source.id: target.id})
    return target.id


def split_identity(connection: sa.Connection, identity: Identity, sighting_ids: Collection[int]) -> int:
    """Move `sighting_ids` from `identity` to a new, unnamed identity, and return its id."""
    is_member = sightings.c.identity_id == identity.id
    member_ids = set(connection.scalars(sa.select(sightings.c.id).where(is_member)))
    if foreign_ids := set(sighting_ids) - member_ids:
        raise ConflictError(f"the sighting {min(foreign_ids)} is not one of identity {identity.id}")
    if not identity.name:
        if len(set(sighting_ids)) == identity.sighting_count:
            raise UserError(f"identity {identity.id} would be left with no sightings")
        # Otherwise the next re-association would move the remaining sightings to the new identity too.
        _assign_as_user(connection, is_member, identity.id)
    new_id = identities.create_identity(connection)
    _assign_as_user(connection, sightings.c.id.in_(sighting_ids), new_id)
    rejections.add_rejections(connection, sightings.c.identity_id == new_id, identity.id)
    change_log.publish_events(connection, "identity_split", [{"identity_id": identity.id, "into_identity_id": new_id}])
    return new_id


def confirm_sighting(connection: sa.Connection, sighting: Sighting, identity: Identity) -> None:
    """Confirm that `sighting` and its user group show `identity`. Raise ConflictError if it has another identity."""
    if sighting.identity_id != identity.id:
        raise ConflictError(f"the sighting {sighting.id} is not one of identity {identity.id}")
    condition = sightings.c.id == sighting.id
    if sighting.user_group_id is not None:
        condition = (sightings.c.identity_id == identity.id) & (sightings.c.user_group_id == sighting.user_group_id)
    _assign_as_user(connection, condition, identity.id)
    change_log.append_change(connection, "sighting_confirmed", [sighting.id])


def _get_latest_alert_state(connection: sa.Connection, identity_ids: Collection[int]) -> dict[str, object]:
    """Return the alert columns of the identity with the latest alert, or an empty dict if none has an alert."""
    columns = schema.identities.c
    query = sa.select(columns.alerted, columns.alerted_sighting_id).order_by(columns.alerted.desc())
    row = connection.execute(query.where(columns.id.in_(identity_ids), columns.alerted.is_not(None))).first()
    return {"alerted": row.alerted, "alerted_sighting_id": row.alerted_sighting_id} if row else {}


def _assign_as_user(connection: sa.Connection, condition: sa.ColumnElement[bool], identity_id: int) -> None:
    """Assign the sightings that satisfy `condition` to `identity_id`, with the origin "user"."""
    moved = sa.select(sightings.c.id, sightings.c.identity_id).where(condition, sightings.c.identity_id != identity_id)
    change_log.publish_reassignments(
        connection, [(row.id, row.identity_id, identity_id) for row in connection.execute(moved)]
    )
    group_ids = sa.select(sightings.c.user_group_id).where(condition, sightings.c.user_group_id.is_not(None)).distinct()
    for group_id in connection.scalars(group_ids).all():
        rejections.copy_rejections(connection, group_id, identity_id)
    values = {"identity_id": identity_id, "origin": "user", "score": None, "user_group_id": None}
    connection.execute(sightings.update().where(condition).values(values))
    rejections.delete_overruled_rejections(connection, identity_id)
    invalidate_references(connection)
