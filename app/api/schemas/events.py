"""The schema of each event kind. These models only document the events: the change log stores them as JSON."""

from typing import Literal

from pydantic import BaseModel, Field

from app.api.schemas.responses import Timestamp


class Event(BaseModel):
    """Webhook and MQTT bodies contain `id` and `event`. The event stream sends them as SSE fields instead."""

    id: int | None = Field(default=None, description="In webhook and MQTT bodies only; the stream sends an SSE id")
    time: Timestamp


class IdentityEvent(Event):
    identity_id: int


class SightingEvent(IdentityEvent):
    sighting_id: int


class NamedSightingEvent(SightingEvent):
    camera: str
    name: str | None = Field(description="The name at the time of delivery; null after an erasure")


class SightingAppearedEvent(SightingEvent):
    """A sighting was stored."""

    event: Literal["sighting_appeared"] = "sighting_appeared"


class SightingMovedEvent(SightingEvent):
    """A sighting moved from `from_identity_id` to `identity_id`."""

    event: Literal["sighting_moved"] = "sighting_moved"
    from_identity_id: int


class PersonIdentifiedEvent(NamedSightingEvent):
    """Tracking assigned a sighting to a named identity."""

    event: Literal["person_seen"] = "person_seen"


class AlertEvent(NamedSightingEvent):
    """Tracking assigned a sighting to a watched identity."""

    event: Literal["alert"] = "alert"


class CameraChangedEvent(SightingEvent):
    """The identity's previous sighting was on `from_camera`."""

    event: Literal["camera_changed"] = "camera_changed"
    camera: str
    from_camera: str


class WatchExpiredEvent(IdentityEvent):
    """A watched identity passed its `matching_expires`, and raises no more alerts."""

    event: Literal["watch_expired"] = "watch_expired"


class IdentityMergedEvent(IdentityEvent):
    """An identity was merged into `into_identity_id`."""

    event: Literal["identity_merged"] = "identity_merged"
    into_identity_id: int


class IdentitySplitEvent(IdentityEvent):
    """A user moved sightings to the new identity `into_identity_id`."""

    event: Literal["identity_split"] = "identity_split"
    into_identity_id: int


class IdentityChangedEvent(IdentityEvent):
    """An identity's `name`, `external_id`, `metadata` or `watched` was updated."""

    event: Literal["identity_changed"] = "identity_changed"


class IdentityUnregisteredEvent(IdentityEvent):
    """An identity's name, details and registered images were erased."""

    event: Literal["identity_unregistered"] = "identity_unregistered"


class IdentityErasedEvent(IdentityEvent):
    """An identity was erased with its sightings."""

    event: Literal["identity_erased"] = "identity_erased"


class CameraOfflineEvent(Event):
    """A camera went offline. Events that an earlier release stored lack `cause` and `reason`."""

    event: Literal["camera_offline"] = "camera_offline"
    camera: str
    cause: str | None = Field(default=None, description="The stage that failed: stream, analysis, worker or storage")
    reason: str | None = None


class CameraOnlineEvent(Event):
    """A camera is live again."""

    event: Literal["camera_online"] = "camera_online"
    camera: str


class EventsMissedEvent(Event):
    """The events after `after_id`, through `through_id`, were trimmed before delivery. Read the lists again."""

    event: Literal["events_missed"] = "events_missed"
    after_id: int
    through_id: int


EVENT_MODELS: tuple[type[Event], ...] = (
    SightingAppearedEvent,
    SightingMovedEvent,
    PersonIdentifiedEvent,
    AlertEvent,
    CameraChangedEvent,
    WatchExpiredEvent,
    IdentityMergedEvent,
    IdentitySplitEvent,
    IdentityChangedEvent,
    IdentityUnregisteredEvent,
    IdentityErasedEvent,
    CameraOfflineEvent,
    CameraOnlineEvent,
    EventsMissedEvent,
)
