"""Create, query, update and erase identities."""

import time
import unicodedata
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from gallery.db.query_filters import apply_pagination, build_conditions, fetch_id_array
from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import aliases, crops, erased_sightings, idempotency_keys, identities, merges, sightings
from gallery.records import Identity, Page, SightingFilter
from gallery.repositories import change_log, tombstones
from gallery.repositories.people import rejections
from gallery.repositories.people.crops import select_portrait_id
from gallery.repositories.people.references import IS_CONFIRMED_IN_COLOR, invalidate_references
from runtime.common.errors import ConflictError, NotFoundError, UserError


def _aggregate_sightings(aggregate: sa.ColumnElement[Any]) -> sa.ScalarSelect[Any]:
    return sa.select(aggregate).where(sightings.c.identity_id == identities.c.id).scalar_subquery()


def _aggregate_enrollment_images(aggregate: sa.ColumnElement[Any]) -> sa.ScalarSelect[Any]:
    return sa.select(aggregate).where(crops.c.identity_id == identities.c.id).scalar_subquery()


def _sum_ids(table: sa.Table) -> sa.ColumnElement[int]:
    return sa.cast(sa.func.coalesce(sa.func.sum(table.c.id), 0), sa.BigInteger)


_HAS_NAME = identities.c.name > ""  # unlike IS NOT NULL, this makes SQLite use the index on `name`
_CONFIRMED_END_TIME = sa.case((IS_CONFIRMED_IN_COLOR, sightings.c.end))
_MAPPER = RecordMapper(
    Identity,
    identities,
    sighting_count=_aggregate_sightings(sa.func.count()),
    first_sighting_time=_aggregate_sightings(sa.func.min(sightings.c.start)),
    last_sighting_time=_aggregate_sightings(sa.func.max(sightings.c.end)),
    sighting_checksum=_aggregate_sightings(_sum_ids(sightings)),
    enrollment_checksum=_aggregate_enrollment_images(_sum_ids(crops)),
    last_enrollment_time=_aggregate_enrollment_images(sa.func.max(crops.c.time)),
    last_confirmed_time=sa.case((_HAS_NAME, _aggregate_sightings(sa.func.max(_CONFIRMED_END_TIME)))),
    portrait_crop_id=select_portrait_id(),
)


def create_identity(connection: sa.Connection, **fields: Any) -> int:
    """Return the id of a new identity. `fields` are any of name, external_id, metadata and watched."""
    _check_external_id_available(connection, fields.get("external_id"))
    values = fields | {"created": time.time()}
    identity_id: int = connection.execute(identities.insert().returning(identities.c.id), values).scalar_one()
    change_log.append_change(connection, "identity_created", [identity_id])
    return identity_id


def create_unnamed_identities(connection: sa.Connection, count: int) -> list[int]:
    """Return the ascending ids of `count` new identities."""
    rows = [{"created": time.time()}] * count
    return sorted(connection.scalars(identities.insert().returning(identities.c.id), rows)) if rows else []


def get_identities_by_ids(connection: sa.Connection, ids: Collection[int]) -> dict[int, Identity]:
    """Unknown and merged ids are omitted from the result."""
    rows = connection.execute(_MAPPER.query.where(identities.c.id.in_(ids)))
    return {identity.id: identity for identity in _MAPPER.build_records(rows)}


def get_names_by_ids(connection: sa.Connection, ids: Collection[int]) -> dict[int, str | None]:
    """Unknown and merged ids are omitted from the result."""
    query = sa.select(identities.c.id, identities.c.name).where(identities.c.id.in_(ids))
    return {row.id: row.name for row in connection.execute(query)} if ids else {}


def get_identity(connection: sa.Connection, identity_id: int) -> Identity:
    """Return the identity, or the identity that it was merged into."""
    alias_query = sa.select(sightings.c.identity_id).join(aliases).where(aliases.c.id == identity_id)
    merge_query = sa.select(merges.c.identity_id).where(merges.c.id == identity_id)
    current_id = connection.scalar(alias_query) or connection.scalar(merge_query) or identity_id
    row = connection.execute(_MAPPER.query.where(identities.c.id == current_id)).first()
    if row is None:
        raise NotFoundError(f"there is no identity {identity_id}")
    return _MAPPER.build_record(row)


def get_identity_for_update(connection: sa.Connection, identity_id: int) -> Identity:
    """As `get_identity`, but refuse an id that was merged into a named identity.

    A client that holds the id of an unnamed identity must not rename or erase a named person by accident.
    """
    identity = get_identity(connection, identity_id)
    if identity.id != identity_id and identity.name is not None:
        raise ConflictError(f"identity {identity_id} is now the named identity {identity.id}", identity_id=identity.id)
    return identity


def list_identities(
    connection: sa.Connection,
    page: Page,
    sighting_filter: SightingFilter,
    named: bool | None = None,
    name: str | None = None,
    external_id: str | None = None,
    watched: bool | None = None,
    containing: str | None = None,
) -> list[Identity]:
    """Return the identities that match every argument that is not None, newest first.

    `sighting_filter` must match at least one sighting. `containing` is a case-insensitive substring of the name.
    """
    query = _MAPPER.query
    if conditions := build_conditions(sighting_filter):
        query = query.where(identities.c.id.in_(sa.select(sightings.c.identity_id).where(*conditions)))
    if named is not None:
        query = query.where(identities.c.name.is_not(None) if named else identities.c.name.is_(None))
    for column, value in {"name": name, "external_id": external_id, "watched": watched}.items():
        if value is not None:
            query = query.where(identities.c[column] == value)
    if containing:
        query = query.where(identities.c.name.icontains(containing, autoescape=True))
    return _MAPPER.build_records(connection.execute(apply_pagination(query, identities.c.id, page)))


def list_watched_identities(connection: sa.Connection) -> list[Identity]:
    return _MAPPER.build_records(connection.execute(_MAPPER.query.where(_HAS_NAME, identities.c.watched)))


def check_name_available(connection: sa.Connection, name: str, external_id: str | None, exclude_id: int = 0) -> None:
    """Raise ConflictError if an identity other than `exclude_id` has `external_id`, or `name` in any letter case.

    Two identities that each have an `external_id` are known to be different people, and may share a name.
    """
    _check_external_id_available(connection, external_id, exclude_id)
    spellings = [sa.func.lower(unicodedata.normalize(form, name)) for form in ("NFC", "NFD")]
    query = sa.select(identities.c.id).where(_HAS_NAME, sa.func.lower(identities.c.name).in_(spellings))
    if external_id is not None:
        query = query.where(identities.c.external_id.is_(None))
    if conflicting_ids := set(connection.scalars(query)) - {exclude_id}:
        message = (
            f"identity {min(conflicting_ids)} already has that name; "
            "add the photos to it or merge with it, or set allow_duplicate for a different person"
        )
        raise ConflictError(message, "name_exists", identity_id=min(conflicting_ids))


def update_identity(connection: sa.Connection, identity: Identity, **fields: Any) -> None:
    """Set any of the fields of `create_identity`. Naming an unnamed identity confirms its current sightings."""
    if fields and not (identity.name or fields.get("name")):
        raise UserError(f"identity {identity.id} has no name, so it may yet merge; name it to keep details on it")
    if fields.get("external_id") != identity.external_id:
        _check_external_id_available(connection, fields.get("external_id"))
    if fields.get("name") and not identity.name:
        connection.execute(sightings.update().where(sightings.c.identity_id == identity.id).values(origin="user"))
        invalidate_references(connection)
    if fields.get("watched") and not identity.watched:
        fields["watch_expiry_announced"] = None
    if fields:
        connection.execute(identities.update().where(identities.c.id == identity.id).values(fields))
        change_log.publish_events(connection, "identity_changed", [{"identity_id": identity.id}])


def delete_empty_identities(connection: sa.Connection, ids: Collection[int]) -> set[int]:
    """Delete those of `ids` that have neither a name nor a sighting, and return their ids."""
    if not ids:
        return set()
    has_sightings = sa.exists().where(sightings.c.identity_id == identities.c.id)
    delete = identities.delete().where(identities.c.id.in_(ids), identities.c.name.is_(None), ~has_sightings)
    return set(connection.scalars(delete.returning(identities.c.id)))


def erase_identity(connection: sa.Connection, identity_id: int) -> None:
    """Delete an identity with its enrollment images, sightings, crops, frames and merged ids."""
    tombstones.record_erasure(connection, identity_id)
    is_member = sightings.c.identity_id == identity_id
    is_sighting_crop = crops.c.sighting_id.in_(sa.select(sightings.c.id).where(is_member))
    crop_query = sa.select(crops.c.id).where((crops.c.identity_id == identity_id) | is_sighting_crop)
    change_log.append_change(connection, "crop_removed", fetch_id_array(connection, crop_query))
    erased_keys = sa.select(sightings.c.key, sa.literal(time.time())).where(is_member)
    connection.execute(erased_sightings.insert().from_select(["key", "time"], erased_keys))
    connection.execute(identities.delete().where(identities.c.id == identity_id))
    rejections.delete_rejections(connection, identity_id)
    invalidate_references(connection)
    change_log.publish_events(connection, "identity_erased", [{"identity_id": identity_id}])


def unregister_identity(connection: sa.Connection, identity: Identity) -> None:
    """Delete the name, details and enrollment images, but no sighting. An identity without sightings is deleted."""
    if not identity.name:
        raise ConflictError(f"identity {identity.id} has no name to drop")
    tombstones.record_unregistration(connection, identity.id)
    is_enrollment_image = crops.c.identity_id == identity.id
    crop_ids = fetch_id_array(connection, sa.select(crops.c.id).where(is_enrollment_image))
    change_log.append_change(connection, "crop_removed", crop_ids)
    connection.execute(crops.delete().where(is_enrollment_image))
    defaults: dict[str, Any] = {"name": None, "external_id": None, "metadata": {}, "watched": False, "alerted": None}
    connection.execute(identities.update().where(identities.c.id == identity.id).values(defaults))
    connection.execute(idempotency_keys.delete().where(idempotency_keys.c.identity_id == identity.id))
    is_grouped = (sightings.c.identity_id == identity.id) & sightings.c.user_group_id.is_not(None)
    connection.execute(sightings.update().where(is_grouped).values(user_group_id=None))
    invalidate_references(connection)
    change_log.publish_events(connection, "identity_unregistered", [{"identity_id": identity.id}])
    delete_empty_identities(connection, [identity.id])


def _check_external_id_available(connection: sa.Connection, external_id: str | None, exclude_id: int = 0) -> None:
    if external_id is None:
        return
    conflicting_id = connection.scalar(sa.select(identities.c.id).where(identities.c.external_id == external_id))
    if conflicting_id and conflicting_id != exclude_id:
        message = f"identity {conflicting_id} already has the external_id '{external_id}'"
        raise ConflictError(message, identity_id=conflicting_id)
