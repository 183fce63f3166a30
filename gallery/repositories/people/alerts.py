"""The events that result from identity assignments: identifications, camera changes and watchlist alerts."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from gallery.db import schema
from gallery.db.database import TransactionProvider
from gallery.db.query_filters import apply_pagination
from gallery.db.schema import changes, identities, merges
from gallery.records import Event, Page, Sighting
from gallery.repositories import change_log
from gallery.repositories.people.identities import list_watched_identities

MAX_SIGHTING_AGE_SECONDS = 300  # an older sighting, such as from an uploaded video, raises no alert

_PREVIOUS_CAMERA_QUERY = (
    sa.select(schema.sightings.c.camera)
    .where(schema.sightings.c.identity_id == sa.bindparam("identity_id"))
    .where(schema.sightings.c.start < sa.bindparam("start"))
    .order_by(schema.sightings.c.start.desc())
    .limit(1)
)


def publish_arrivals(connection: sa.Connection, sightings: Sequence[Sighting]) -> None:
    """Publish `person_seen` and `camera_changed` for `sightings`, which were just assigned to their identities."""
    identifications = [_build_event_details(sighting) for sighting in sightings if sighting.name]
    change_log.publish_events(connection, "person_seen", identifications)
    camera_changes = []
    for sighting in sightings:
        parameters = {"identity_id": sighting.identity_id, "start": sighting.start}
        previous_camera = connection.scalar(_PREVIOUS_CAMERA_QUERY, parameters)
        if previous_camera is not None and previous_camera != sighting.camera:
            camera_changes.append(_build_event_details(sighting) | {"from_camera": previous_camera})
    change_log.publish_events(connection, "camera_changed", camera_changes)


def raise_alerts(connection: sa.Connection, sightings: Sequence[Sighting], cooldown_seconds: float) -> None:
    """Publish at most one `alert` for each watched identity in `sightings`.

    The next alert for an identity requires `cooldown_seconds` to pass, and a sighting that starts after the previous
    alert. Neither applies if the previous alert's sighting has left the identity, for example by a rejection.
    """
    now = time.time()
    live_sightings = [
        sighting for sighting in sightings if sighting.name and abs(now - sighting.end) < MAX_SIGHTING_AGE_SECONDS
    ]
    if not live_sightings:
        return
    query = (
        sa.select(identities.c.id, identities.c.alerted, schema.sightings.c.identity_id)
        .outerjoin_from(identities, schema.sightings, schema.sightings.c.id == identities.c.alerted_sighting_id)
        .where(identities.c.id.in_({sighting.identity_id for sighting in live_sightings}), identities.c.watched)
    )
    states = {row.id: row for row in connection.execute(query)}
    alerting_sightings = {}
    for sighting in sorted(live_sightings, key=lambda sighting: sighting.end):
        if (state := states.get(sighting.identity_id)) is None:
            continue
        was_retracted = state.identity_id not in (None, state.id)
        if (
            state.alerted is None
            or was_retracted
            or (state.alerted <= now - cooldown_seconds and sighting.start > state.alerted)
        ):
            alerting_sightings[state.id] = sighting
    for identity_id, sighting in alerting_sightings.items():
        update = identities.update().where(identities.c.id == identity_id)
        connection.execute(update.values(alerted=now, alerted_sighting_id=sighting.id))
    change_log.publish_events(connection, "alert", map(_build_event_details, alerting_sightings.values()))


def publish_expired_watches(database: TransactionProvider, association_window_seconds: float) -> None:
    """Publish `watch_expired`, once per expiry, for each watched identity with no reference in the window."""
    with database.read_transaction() as connection:
        if not _find_unpublished_expiries(connection, association_window_seconds):
            return
    with database.write_transaction() as connection:
        for identity_id, expiry in _find_unpublished_expiries(connection, association_window_seconds).items():
            update = identities.update().where(identities.c.id == identity_id)
            connection.execute(update.values(watch_expiry_announced=expiry))
            change_log.publish_events(connection, "watch_expired", [{"identity_id": identity_id}])


def list_alerts(connection: sa.Connection, page: Page) -> list[Event]:
    """Return the alerts whose sighting is still stored and still has the name that raised them, newest first."""
    sighting_id = sa.cast(changes.c.details["sighting_id"].as_string(), sa.BigInteger)
    watched_id = sa.cast(changes.c.details["identity_id"].as_string(), sa.BigInteger)
    merge_target = sa.select(merges.c.identity_id).where(merges.c.id == watched_id).correlate(changes)
    current_id = sa.func.coalesce(merge_target.scalar_subquery(), watched_id)
    matching_sighting = (
        sa.select(schema.sightings.c.id)
        .join(identities)
        .where(identities.c.name.is_not(None), schema.sightings.c.id == sighting_id, identities.c.id == current_id)
    )
    query = change_log.EVENT_MAPPER.query.where(changes.c.kind == "alert", matching_sighting.exists())
    return change_log.EVENT_MAPPER.build_records(connection.execute(apply_pagination(query, changes.c.id, page)))


def _build_event_details(sighting: Sighting) -> dict[str, int | str]:
    return {"sighting_id": sighting.id, "identity_id": sighting.identity_id, "camera": sighting.camera}


def _find_unpublished_expiries(connection: sa.Connection, association_window_seconds: float) -> dict[int, float]:
    """Return expiry times by identity id. An identity without references has the expiry 0."""
    now = time.time()
    expiries = {
        identity.id: identity.compute_matching_expiry(association_window_seconds) or 0
        for identity in list_watched_identities(connection)
    }
    expired_ids = [identity_id for identity_id, expiry in expiries.items() if expiry <= now]
    query = sa.select(identities.c.id, identities.c.watch_expiry_announced).where(identities.c.id.in_(expired_ids))
    return {
        identity_id: expiries[identity_id]
        for identity_id, published_expiry in connection.execute(query)
        if published_expiry != expiries[identity_id]
    }
