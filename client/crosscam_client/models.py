"""The response models. Times are timezone-aware, and boxes are x1, y1, x2, y2 in upright pixels.

Unknown fields are kept and enumerations are typed as `str`, so the responses of a newer service still parse.
"""

from base64 import b64decode
from typing import Any, Generic, Self, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, ModelWrapValidatorHandler, PrivateAttr, model_validator

ItemT = TypeVar("ItemT")


class Model(BaseModel):
    """The base class of responses and events."""

    model_config = ConfigDict(extra="allow", defer_build=True)
    _raw: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def raw(self) -> dict[str, Any]:
        """The JSON object that this model was parsed from, with its key order and values unchanged."""
        return self._raw

    @model_validator(mode="wrap")
    @classmethod
    def _store_raw(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        model = handler(data)
        if isinstance(data, dict):
            model._raw = data
        return model


class Page(Model, Generic[ItemT]):
    """One page of a list. `next` is the cursor of the following page."""

    items: list[ItemT]
    next: str | None = None


class IdentityReference(Model):
    """The id of an identity, and its name if it has one."""

    id: int
    name: str | None


class Identity(IdentityReference):
    """A person. A sighting that starts after `matching_expires` neither takes the name nor raises an alert."""

    external_id: str | None
    metadata: dict[str, Any]
    created: AwareDatetime
    watched: bool
    picture_url: str | None
    sighting_count: int
    first_seen: AwareDatetime | None
    last_seen: AwareDatetime | None
    matching_expires: AwareDatetime | None
    version: str


class Sighting(Model):
    """One unbroken track on one camera. `score` and `origin` (automatic or user) describe its link to `identity`."""

    id: int
    camera: str
    start: AwareDatetime
    end: AwareDatetime
    open: bool
    identity: IdentityReference
    score: float | None
    origin: str
    monochrome: bool
    held: bool
    crop_urls: list[str]
    frame_url: str


class Alert(Model):
    """A watchlist alert. `id` is that of its event."""

    id: int
    time: AwareDatetime
    sighting: Sighting


class RegisteredImage(Model):
    """A registered photo. `created` is the upload time, and `taken` is the capture time."""

    id: int
    created: AwareDatetime
    taken: AwareDatetime
    url: str


class Match(Model):
    """A search result. `score` is a cosine similarity; weak matches are returned too, so check `confident`."""

    identity: IdentityReference
    score: float
    confident: bool
    sightings: list[Sighting]


class Candidate(Match):
    """Another identity that may be the same person."""

    identity: Identity


class PersonResult(Model):
    """One query person and their matches, best first. `box` is None in a search by sighting."""

    box: list[float] | None
    matches: list[Match]
    crop: str | None = None

    def decode_crop(self) -> bytes | None:
        """Return the person's crop as JPEG, or None unless the search had `crops=True`."""
        return None if self.crop is None else _decode_data_url(self.crop)


class SearchResult(Model):
    """The people in the query, from left to right."""

    people: list[PersonResult]


class Camera(Model):
    """A camera. `state` is connecting, live, paused or offline; `cause` and `reason` explain the last.

    `fps` counts analysed frames, `delay` is in seconds, and `version` is that of the `ignore` polygons.
    """

    name: str
    url: str
    state: str
    reason: str | None
    cause: str | None
    fps: float | None
    delay: float | None
    ignore: list[list[list[float]]]
    version: str


class TrackedPerson(Model):
    """A person in a camera's frame. `sighting_id` and `identity` are None for about the first second."""

    box: list[float]
    sighting_id: int | None
    identity: IdentityReference | None


class CameraView(Model):
    """The latest analysed frame. The boxes refer to `width` and `height`; the image itself may be smaller."""

    time: AwareDatetime
    width: int
    height: int
    image: str
    people: list[TrackedPerson]

    def decode_image(self) -> bytes:
        """Return the frame as JPEG."""
        return _decode_data_url(self.image)


class Job(Model):
    """The analysis of a video. `state` is queued, running, done, failed or cancelled; `progress` is 0 to 1."""

    id: int
    camera: str
    start: AwareDatetime
    state: str
    frames: int
    progress: float | None
    message: str | None
    retryable: bool


class Caller(Model):
    """The name and role (viewer, operator or admin) of an API key."""

    name: str
    role: str


class Key(Caller):
    """An API key, without its secret."""

    id: int
    created: AwareDatetime


class CreatedKey(Key):
    """A new API key. `key` is its secret, which the service returns only once."""

    key: str


class Webhook(Model):
    """A webhook. `failure` says why its next event has not been delivered."""

    id: int
    url: str
    events: list[str]
    failure: str | None
    skipped_count: int


class CreatedWebhook(Webhook):
    """A new webhook. `secret` signs its requests, and the service returns it only once."""

    secret: str


class AuditEntry(Model):
    """A row of the audit log. `key` is the name of the caller's API key."""

    id: int
    time: AwareDatetime
    key: str
    action: str
    identity_id: int | None
    subject: str | None


class Health(Model):
    """The response of a healthy service."""

    status: str


def _decode_data_url(url: str) -> bytes:
    return b64decode(url.partition(",")[2])
