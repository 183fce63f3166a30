"""Store and query sightings, and assign them to identities."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sqlalchemy as sa

from gallery.db import schema
from gallery.db.query_filters import apply_pagination, build_conditions
from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import sightings
from gallery.records import NO_FILTER, Page, Sighting, SightingFilter, build_time_filter
from gallery.repositories import change_log
from gallery.repositories.people import crops, identities
from gallery.repositories.people.merge_history import record_merges
from gallery.repositories.people.references import invalidate_references
from runtime.common.errors import NotFoundError
from runtime.common.records import SightingUpdate

MAX_BIND_PARAMETERS = 10_000  # per IN list
READ_BATCH_SIZE = 1000

ReassociationPolicy = Callable[[SightingUpdate, float], bool]
"""Given an update of a stored sighting and that sighting's previous end time, returns whether to re-associate it."""

_MAPPER = RecordMapper(Sighting, sightings, name=schema.identities.c.name)
_SIGHTING_QUERY = _MAPPER.query.join_from(sightings, schema.identities)
_BY_IDS_QUERY = _SIGHTING_QUERY.where(sightings.c.id.in_(sa.bindparam("ids", expanding=True))).order_by(sightings.c.id)
_OVERLAP_QUERY = sa.select(sightings.c.id, sightings.c.identity_id).where(
    sightings.c.camera == sa.bindparam("camera"),
    sightings.c.end >= sa.bindparam("since"),
    sightings.c.start <= sa.bindparam("until"),
)
_CROP_COUNT = sa.select(sa.func.count()).where(schema.crops.c.sighting_id == sightings.c.id).scalar_subquery()
_STATE_QUERY = sa.select(
    sightings.c.key,
    sightings.c.id,
    sightings.c.end,
    sightings.c.open,
    sightings.c.origin,
    _CROP_COUNT.label("crop_count"),
)
_UPDATE_BY_ID = sightings.update().where(sightings.c.id == sa.bindparam("sighting_id"))


@dataclass(frozen=True)
class IdentityAssignment:
    """The result of association for a sighting. `sighting` is its state before the assignment."""

    sighting: Sighting
    identity_id: int
    score: float | None
    moves_user_group: bool = False  # whether the sighting's entire user group gets the same assignment
    user_group_id: int | None = None

    @property
    def rounded_score(self) -> float | None:
        """The score as it is stored. Rounding avoids a write for each small change."""
        return None if self.score is None else round(self.score, 2)


def upsert_sightings(
    connection: sa.Connection, updates: Sequence[SightingUpdate], should_reassociate: ReassociationPolicy | None = None
) -> list[Sighting]:
    """Store the latest update of each sighting, and return the sightings that changed, ordered by id.

    A new sighting gets a new identity. Updates of erased sightings, and those that are no later than the stored
    state, are ignored. A stored sighting for which `should_reassociate` returns False is updated but not returned.
    """
    latest_updates = _get_latest_updates(connection, updates)
    stored_rows = {
        row.key: row
        for keys in _split_parameters(list(latest_updates))
        for row in connection.execute(_STATE_QUERY.where(sightings.c.key.in_(keys)))
    }
    new_updates = [update for key, update in latest_updates.items() if key not in stored_rows]
    advanced = [
        (stored_rows[key], update)
        for key, update in latest_updates.items()
        if key in stored_rows and _get_update_order(update) > _get_update_order(stored_rows[key])
    ]

    new_ids_by_key = _insert_sightings(connection, new_updates)
    if advanced:
        rows = [_build_mutable_values(update) | {"sighting_id": stored.id} for stored, update in advanced]
        connection.execute(_UPDATE_BY_ID, rows)
    if any(stored.origin == "user" and not update.open for stored, update in advanced):
        invalidate_references(connection)  # a reference that was open now has its final embedding
    new_crops = [(new_ids_by_key[update.key], crop) for update in new_updates for crop in update.crops]
    new_crops += [(stored.id, crop) for stored, update in advanced for crop in update.crops[stored.crop_count :]]
    crops.add_crops(connection, new_crops, "sighting_id")

    changed_ids = list(new_ids_by_key.values())
    for stored, update in advanced:
        if should_reassociate is None or should_reassociate(update, stored.end):
            changed_ids.append(stored.id)
    if changed_ids:
        change_log.append_change(connection, "sightings_stored", [len(changed_ids)])
    return get_sightings_by_ids(connection, changed_ids)


def close_open_sightings(connection: sa.Connection, before: float = math.inf) -> None:
    """Close the open sightings that ended before the time `before`, such as those of a tracker that crashed."""
    # `+ 0` makes SQLite use the index on `open` instead of the index on `end`.
    update = sightings.update().where(sightings.c.open == sa.true(), sightings.c.end + 0 < before)
    connection.execute(update.values(open=False))


def set_hold(connection: sa.Connection, held: bool, column: Literal["id", "identity_id"], value: int) -> None:
    """Set or clear the retention hold of the sightings whose `column` equals `value`."""
    connection.execute(sightings.update().where(sightings.c[column] == value).values(held=held))


def apply_assignments(
    connection: sa.Connection, assignments: Sequence[IdentityAssignment], new_ids: Collection[int] = ()
) -> None:
    """Store automatic assignments and publish their events. A user's assignment changes only with its user group.

    `new_ids` are the sightings that have not been published yet: they get `sighting_appeared`, not `sighting_moved`.
    """
    assignments = [
        assignment
        for assignment in assignments
        if assignment.sighting.origin == "automatic" or assignment.moves_user_group
    ]
    rows = [
        {
            "sighting_id": assignment.sighting.id,
            "identity_id": assignment.identity_id,
            "score": assignment.rounded_score,
            "user_group_id": assignment.user_group_id,
        }
        for assignment in assignments
        if assignment.identity_id != assignment.sighting.identity_id
        or assignment.rounded_score != assignment.sighting.score
    ]
    if rows:
        connection.execute(_UPDATE_BY_ID, rows)

    assigned_ids = {assignment.sighting.id: assignment.identity_id for assignment in assignments}
    appearances = [{"sighting_id": sighting_id, "identity_id": assigned_ids[sighting_id]} for sighting_id in new_ids]
    change_log.publish_events(connection, "sighting_appeared", appearances)
    moved_sightings = [
        assignment.sighting for assignment in assignments if assignment.identity_id != assignment.sighting.identity_id
    ]
    moves = [
        (sighting.id, sighting.identity_id, assigned_ids[sighting.id])
        for sighting in moved_sightings
        if sighting.id not in new_ids
    ]
    change_log.publish_reassignments(connection, moves)
    _merge_emptied_identities(connection, moved_sightings, assigned_ids, new_ids)


def list_user_group(connection: sa.Connection, identity_id: int, user_group_id: int | None) -> list[Sighting]:
    """Return the user-assigned sightings of `identity_id` that have `user_group_id`, which is None if it is unnamed."""
    query = _SIGHTING_QUERY.where(sightings.c.identity_id == identity_id, sightings.c.user_group_id == user_group_id)
    members = _MAPPER.build_records(connection.execute(query))
    return [member for member in members if member.origin == "user"]


def list_user_group_ids(connection: sa.Connection, identity_id: int) -> set[int]:
    query = sa.select(sightings.c.user_group_id).where(sightings.c.identity_id == identity_id).distinct()
    return {group_id for group_id in connection.scalars(query) if group_id is not None}


def get_sighting(connection: sa.Connection, sighting_id: int) -> Sighting:
    if matches := get_sightings_by_ids(connection, [sighting_id]):
        return matches[0]
    raise NotFoundError(f"there is no sighting {sighting_id}")


def get_sightings_by_ids(connection: sa.Connection, ids: Collection[int]) -> list[Sighting]:
    """Return the sightings that exist, ordered by id."""
    result = []
    for batch_ids in _split_parameters(sorted(ids)):
        result += _MAPPER.build_records(connection.execute(_BY_IDS_QUERY, {"ids": batch_ids}))
    return result


def get_sightings_by_keys(connection: sa.Connection, keys: Collection[str]) -> dict[str, Sighting]:
    """Unknown keys are omitted from the result."""
    rows = connection.execute(_SIGHTING_QUERY.where(sightings.c.key.in_(keys)))
    return {sighting.key: sighting for sighting in _MAPPER.build_records(rows)}


def get_sightings_by_crop_ids(connection: sa.Connection, crop_ids: Sequence[int]) -> list[Sighting]:
    """Return the sightings that have any of `crop_ids`, ordered by id."""
    query = sa.select(schema.crops.c.sighting_id).where(schema.crops.c.sighting_id.is_not(None))
    sighting_ids: set[int] = set()
    for batch_ids in _split_parameters(crop_ids):
        sighting_ids.update(connection.scalars(query.where(schema.crops.c.id.in_(batch_ids))))
    return get_sightings_by_ids(connection, sighting_ids)


def list_sightings(
    connection: sa.Connection, page: Page, sighting_filter: SightingFilter = NO_FILTER, identity_id: int | None = None
) -> list[Sighting]:
    """Return a page of the matching sightings, in descending order of id."""
    query = sa.select(sightings.c.id).where(*build_conditions(sighting_filter))
    if identity_id is not None:
        query = query.where(sightings.c.identity_id == identity_id)
    ids = connection.scalars(apply_pagination(query, sightings.c.id, page)).all()
    return list(reversed(get_sightings_by_ids(connection, ids)))


def iterate_sighting_batches(connection: sa.Connection, sighting_filter: SightingFilter) -> Iterator[list[Sighting]]:
    """Yield all matching sightings, in batches of READ_BATCH_SIZE."""
    query = _SIGHTING_QUERY.where(*build_conditions(sighting_filter))
    for rows in connection.execute(query).partitions(READ_BATCH_SIZE):
        yield _MAPPER.build_records(rows)


def list_concurrent_sightings(
    connection: sa.Connection, targets: Sequence[Sighting], identity_ids: Collection[int] | None = None
) -> list[Sighting]:
    """Return the other sightings that overlap the time range of `targets` on each of their cameras.

    That is a superset of the sightings that co-occur with a target. `identity_ids` limits it to those identities.
    """
    targets_by_camera = defaultdict(list)
    for target in targets:
        targets_by_camera[target.camera].append(target)
    ids = set()
    for camera, camera_targets in targets_by_camera.items():
        time_filter = build_time_filter(camera_targets)
        parameters = {"camera": camera, "since": time_filter.since, "until": time_filter.until}
        for sighting_id, identity_id in connection.execute(_OVERLAP_QUERY, parameters):
            if identity_ids is None or identity_id in identity_ids:
                ids.add(sighting_id)
    return get_sightings_by_ids(connection, ids - {target.id for target in targets})


def exceeds_count(connection: sa.Connection, sighting_filter: SightingFilter, count: int) -> bool:
    """Return whether more than `count` sightings match, without counting all of them."""
    query = sa.select(sightings.c.id).where(*build_conditions(sighting_filter))
    return connection.scalar(query.offset(count).limit(1)) is not None


def get_last_sighting_id(connection: sa.Connection) -> int:
    """Return the highest stored id, or 0 if there is no sighting."""
    return connection.scalar(sa.select(sa.func.max(sightings.c.id))) or 0


def list_recent_sightings(
    connection: sa.Connection, sighting_filter: SightingFilter, count: int, identity_ids: Collection[int] | None = None
) -> list[Sighting]:
    """Return the last `count` matching sightings, in descending order of end time."""
    conditions = build_conditions(sighting_filter)
    if identity_ids is not None:
        # `+ 0` makes SQLite use the covering index. With the index on `start`, it reads every earlier sighting's row.
        recent_ids = sa.select(sightings.c.id).where(sightings.c.identity_id.in_(identity_ids))
        recent_ids = recent_ids.where(*build_conditions(replace(sighting_filter, until=None)))
        if sighting_filter.until is not None:
            recent_ids = recent_ids.where(sightings.c.start + 0 <= sighting_filter.until)
        conditions = [sightings.c.id.in_(recent_ids.order_by(sightings.c.end.desc()).limit(count))]
    query = _SIGHTING_QUERY.where(*conditions).order_by(sightings.c.end.desc()).limit(count)
    return _MAPPER.build_records(connection.execute(query))


def list_recent_sightings_per_camera(
    connection: sa.Connection,
    identity_ids: Collection[int],
    sighting_filter: SightingFilter,
    count: int,
    exclude_ids: Collection[int] = (),
) -> list[Sighting]:
    """Return the last `count` matching sightings of each identity on each camera, in descending order of end time."""
    rank = sa.func.row_number().over(
        partition_by=(sightings.c.identity_id, sightings.c.camera), order_by=sightings.c.end.desc()
    )
    ranked = (
        sa.select(sightings.c.id, rank.label("rank"))
        .where(sightings.c.identity_id.in_(identity_ids), sightings.c.id.not_in(exclude_ids))
        .where(*build_conditions(sighting_filter))
        .subquery()
    )
    query = _SIGHTING_QUERY.where(sightings.c.id.in_(sa.select(ranked.c.id).where(ranked.c.rank <= count)))
    return _MAPPER.build_records(connection.execute(query.order_by(sightings.c.end.desc())))


def _get_update_order(state: SightingUpdate | sa.Row[*tuple[Any, ...]]) -> tuple[float, bool]:
    """Return the sort key of a sighting's states: by end time, and then closed after open."""
    return state.end, not state.open


def _get_latest_updates(connection: sa.Connection, updates: Sequence[SightingUpdate]) -> dict[str, SightingUpdate]:
    """Return the latest of `updates` by sighting key, omitting the sightings that were erased."""
    latest_updates = {update.key: update for update in sorted(updates, key=_get_update_order)}
    erased_key = schema.erased_sightings.c.key
    for keys in _split_parameters(list(latest_updates)):
        for key in connection.scalars(sa.select(erased_key).where(erased_key.in_(keys))).all():
            del latest_updates[key]
    return latest_updates


def _build_mutable_values(update: SightingUpdate) -> dict[str, Any]:
    """Return the values of the columns that change between the updates of a sighting."""
    crop_bytes = sum(len(crop.jpeg) + crop.embedding.nbytes for crop in update.crops)
    return {
        "end": update.end,
        "open": update.open,
        "embedding": update.embedding,
        "weight": update.weight,
        "monochrome": update.monochrome,
        "size": len(update.frame) + update.embedding.nbytes + crop_bytes,
    }


def _insert_sightings(connection: sa.Connection, updates: Sequence[SightingUpdate]) -> dict[str, int]:
    """Insert the sightings and their frames, each with a new identity. Return their ids by key."""
    if not updates:
        return {}
    identity_ids = identities.create_unnamed_identities(connection, len(updates))
    rows = [
        _build_mutable_values(update)
        | {"key": update.key, "camera": update.camera, "start": update.start, "identity_id": identity_id}
        for update, identity_id in zip(updates, identity_ids, strict=True)
    ]
    insert = sightings.insert().values(stored=time.time(), origin="automatic")
    ids = {row.key: row.id for row in connection.execute(insert.returning(sightings.c.key, sightings.c.id), rows)}
    frame_rows = [{"sighting_id": ids[update.key], "jpeg": update.frame} for update in updates]
    connection.execute(schema.frames.insert(), frame_rows)
    return ids


def _merge_emptied_identities(
    connection: sa.Connection,
    moved_sightings: Sequence[Sighting],
    assigned_ids: Mapping[int, int],
    new_ids: Collection[int],
) -> None:
    """Delete the unnamed identities that `moved_sightings` left empty, and keep their published ids as aliases.

    Each alias refers to the identity's moved sighting with the highest weight. `assigned_ids` maps sighting ids to
    their new identity ids.
    """
    sorted_by_weight = sorted(moved_sightings, key=lambda sighting: sighting.weight)
    representatives = {sighting.identity_id: sighting for sighting in sorted_by_weight}
    # The ids that a user merged into a group's identity would be deleted with it, so they become aliases too.
    user_merge_targets = {}
    if group_ids := {sighting.identity_id for sighting in moved_sightings if sighting.origin == "user"}:
        user_merges = sa.select(schema.merges).where(schema.merges.c.identity_id.in_(group_ids))
        user_merge_targets = {row.id: row.identity_id for row in connection.execute(user_merges)}
    deleted_ids = identities.delete_empty_identities(connection, representatives)
    aliases = {
        identity_id: sighting.id
        for identity_id, sighting in representatives.items()
        if identity_id in deleted_ids and sighting.id not in new_ids
    }
    record_merges(connection, {identity_id: assigned_ids[sighting_id] for identity_id, sighting_id in aliases.items()})
    aliases |= {source: aliases[target] for source, target in user_merge_targets.items() if target in aliases}
    if aliases:
        rows = [{"id": identity_id, "sighting_id": sighting_id} for identity_id, sighting_id in aliases.items()]
        connection.execute(schema.aliases.insert(), rows)


def _split_parameters(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Yield slices of `values` that are short enough to bind in a single statement."""
    for offset in range(0, len(values), MAX_BIND_PARAMETERS):
        yield values[offset : offset + MAX_BIND_PARAMETERS]
