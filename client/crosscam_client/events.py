"""The events of `Client.stream_events`, one class for each kind."""

from pydantic import AwareDatetime

from crosscam_client.models import Model


class Event(Model):
    """An event. An unknown `kind` has this class, with its fields in `raw`. Pass `id` as `after` to resume."""

    id: int
    kind: str
    time: AwareDatetime


class SightingAppearedEvent(Event):
    """A sighting was stored."""

    sighting_id: int
    identity_id: int


class PersonSeenEvent(Event):
    """Tracking gave a sighting a name. `name` is None after an erasure."""

    sighting_id: int
    identity_id: int
    name: str | None
    camera: str


class AlertEvent(Event):
    """A watched person was seen. `name` is None after an erasure."""

    sighting_id: int
    identity_id: int
    name: str | None
    camera: str


class CameraChangedEvent(Event):
    """The identity's previous sighting was on `from_camera`."""

    sighting_id: int
    identity_id: int
    camera: str
    from_camera: str


class SightingMovedEvent(Event):
    """A sighting moved to another identity."""

    sighting_id: int
    from_identity_id: int
    identity_id: int


class IdentityMergedEvent(Event):
    """An identity was merged into another."""

    identity_id: int
    into_identity_id: int


class IdentitySplitEvent(Event):
    """A user moved sightings to the new identity `into_identity_id`."""

    identity_id: int
    into_identity_id: int


class IdentityChangedEvent(Event):
    """An identity's name, watch or details were updated."""

    identity_id: int


class IdentityUnregisteredEvent(Event):
    """An identity's name, details and photos were erased."""

    identity_id: int


class IdentityErasedEvent(Event):
    """An identity was erased with its sightings."""

    identity_id: int


class WatchExpiredEvent(Event):
    """A watched identity passed its `matching_expires`, and raises no more alerts."""

    identity_id: int


class CameraOfflineEvent(Event):
    """A camera went offline. `cause` is stream, analysis, worker or storage; older events have none."""

    camera: str
    reason: str | None = None
    cause: str | None = None


class CameraOnlineEvent(Event):
    """A camera is live again."""

    camera: str


class EventsMissedEvent(Event):
    """Events left the log before they were sent. Read the lists again."""

    after_id: int
    through_id: int


EVENT_CLASSES_BY_KIND: dict[str, type[Event]] = {
    "sighting_appeared": SightingAppearedEvent,
    "person_seen": PersonSeenEvent,
    "alert": AlertEvent,
    "camera_changed": CameraChangedEvent,
    "sighting_moved": SightingMovedEvent,
    "identity_merged": IdentityMergedEvent,
    "identity_split": IdentitySplitEvent,
    "identity_changed": IdentityChangedEvent,
    "identity_unregistered": IdentityUnregisteredEvent,
    "identity_erased": IdentityErasedEvent,
    "watch_expired": WatchExpiredEvent,
    "camera_offline": CameraOfflineEvent,
    "camera_online": CameraOnlineEvent,
    "events_missed": EventsMissedEvent,
}
