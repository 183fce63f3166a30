"""Users' statements that a sighting does not show an identity. A split records them."""

from collections.abc import Collection

import sqlalchemy as sa

from gallery.db.schema import rejections, sightings


def add_rejections(connection: sa.Connection, condition: sa.ColumnElement[bool], identity_id: int) -> None:
    """Record that the sightings that satisfy `condition` are not `identity_id`."""
    existing = sa.select(rejections.c.sighting_id).where(rejections.c.identity_id == identity_id)
    rows = sa.select(sightings.c.id, sa.literal(identity_id)).where(condition, sightings.c.id.not_in(existing))
    connection.execute(rejections.insert().from_select(["sighting_id", "identity_id"], rows))


def copy_rejections(connection: sa.Connection, source_id: int, target_id: int) -> None:
    """Make the sightings that are not identity `source_id` not identity `target_id` either."""
    rejected = sa.select(rejections.c.sighting_id).where(rejections.c.identity_id == source_id)
    add_rejections(connection, sightings.c.id.in_(rejected), target_id)


def delete_rejections(connection: sa.Connection, identity_id: int) -> None:
    connection.execute(rejections.delete().where(rejections.c.identity_id == identity_id))


def delete_overruled_rejections(connection: sa.Connection, identity_id: int) -> None:
    """Delete the rejections of `identity_id` for sightings that a user has since assigned to it."""
    is_assigned = sa.exists().where(sightings.c.id == rejections.c.sighting_id, sightings.c.identity_id == identity_id)
    connection.execute(rejections.delete().where(rejections.c.identity_id == identity_id, is_assigned))


def list_rejected_identity_ids(connection: sa.Connection, sighting_ids: Collection[int]) -> set[int]:
    requested_ids = set(sighting_ids)
    rows = connection.execute(
        sa.select(rejections).where(rejections.c.sighting_id.between(min(requested_ids), max(requested_ids)))
    )
    return {row.identity_id for row in rows if row.sighting_id in requested_ids}


def list_rejecting_identity_ids(connection: sa.Connection, identity_id: int) -> set[int]:
    """Return the identities that now hold a sighting which was split from `identity_id`."""
    query = sa.select(sightings.c.identity_id).join(rejections).where(rejections.c.identity_id == identity_id)
    return set(connection.scalars(query))
