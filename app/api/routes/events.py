"""Routes for the event stream and for past alerts."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

import anyio
from fastapi import Depends, Header, Query
from fastapi.sse import EventSourceResponse, ServerSentEvent

from app.api.auth import VIEWER
from app.api.dependencies import AppContextDependency, RequestContextDependency, create_router
from app.api.schemas import requests, responses
from app.api.schemas.requests import MAX_ID
from app.notifications.events import read_events
from gallery.db.database import UNAVAILABLE_ERRORS
from gallery.repositories import change_log
from gallery.repositories.people import alerts, sightings
from runtime.common.errors import BusyError, ConflictError

router = create_router("events")

POLL_INTERVAL_SECONDS = 0.25


def _resolve_start_position(
    context: AppContextDependency,
    caller: RequestContextDependency,
    after: Annotated[int | None, Query(ge=0, le=MAX_ID, description="The id of the last event that you have")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, le=MAX_ID)] = None,
) -> int:
    """Return the change log position after which the stream starts. Last-Event-ID takes precedence over `after`."""
    requested_id = after if last_event_id is None else last_event_id
    with context.gallery.read_transaction() as connection:
        min_position = change_log.get_first_position(connection) - 1
        max_position = change_log.get_last_position(connection)
    if requested_id and not min_position <= requested_id <= max_position:
        raise ConflictError(
            f"the events after {requested_id} are not on record; read the lists again, then listen from now"
        )
    caller.audit_access([], "stream_events")
    return max_position if requested_id is None else max(requested_id, min_position)


@router.get("/events", operation_id="stream_events", response_class=EventSourceResponse, openapi_extra=VIEWER)
async def stream_events(
    context: AppContextDependency,
    caller: RequestContextDependency,
    position: Annotated[int, Depends(_resolve_start_position)],
) -> AsyncIterator[ServerSentEvent]:
    """Sightings, alerts, camera outages and identity revisions, from now on or after a given event.

    The SSE field `event` is the kind, and `data` is JSON with the schema of that kind, such as AlertEvent.
    """
    # A message without data dispatches no event, but sets the id from which the client resumes.
    yield ServerSentEvent(id=str(position))
    with suppress(*UNAVAILABLE_ERRORS, BusyError):  # The stream ends, and the client reconnects.
        async for _ in caller.iterate_while_authorized():
            events, position = await anyio.to_thread.run_sync(read_events, context.gallery, position)
            caller.audit_access(event.details["identity_id"] for event in events if event.details.get("name"))
            for event in events:
                yield ServerSentEvent(id=str(event.id), event=event.kind, data=event.details)
            await anyio.sleep(0 if events else POLL_INTERVAL_SECONDS)


@router.get("/alerts", operation_id="list_alerts", openapi_extra=VIEWER)
def list_alerts(
    query: Annotated[requests.PageQuery, Query()], context: AppContextDependency, caller: RequestContextDependency
) -> responses.AlertPage:
    """The watchlist's alerts, newest first. An alert is omitted once its sighting is deleted or loses its name."""
    with context.gallery.read_transaction() as connection:
        events = alerts.list_alerts(connection, query.build_page())
        sighting_ids = {event.details["sighting_id"] for event in events}
        alert_sightings = responses.build_sightings(
            connection, sightings.get_sightings_by_ids(connection, sighting_ids)
        )
    sightings_by_id = {sighting.id: sighting for sighting in alert_sightings}
    items = [
        responses.Alert(id=event.id, time=event.time, sighting=sightings_by_id[event.details["sighting_id"]])
        for event in events
    ]
    page = responses.AlertPage.paginate_items(items, query.limit)
    caller.audit_access(alert.sighting.identity.id for alert in page.items)
    return page
