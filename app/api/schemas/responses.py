"""Pages, errors, and the response bodies of the identity, sighting and search routes."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Annotated, Any, Generic, Self, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel, Field, PlainSerializer, WithJsonSchema

from app.services import search_service
from app.timestamps import format_time
from gallery import records
from gallery.repositories.people import crops
from runtime.common.types import FloatArray

Timestamp = Annotated[float, PlainSerializer(format_time), WithJsonSchema({"type": "string", "format": "date-time"})]
ItemT = TypeVar("ItemT")


class Page(BaseModel, Generic[ItemT]):
    """Each item type has a subclass, which gives its schema a readable name."""

    items: list[ItemT]
    next: str | None = Field(default=None, description="Pass as `cursor` for the next page")

    @classmethod
    def paginate_items(cls, items: list[ItemT], limit: int) -> Self:
        """Return the first `limit` items. If there are more, `next` is the `id` of the last returned item."""
        page_items: list[Any] = items[:limit]
        has_next_page = len(items) > limit
        return cls(items=page_items, next=str(page_items[-1].id) if has_next_page else None)


class IdentityReference(BaseModel):
    id: int
    name: str | None


class Identity(IdentityReference):
    external_id: str | None
    metadata: dict[str, Any]
    created: Timestamp
    watched: bool
    image_url: str | None = Field(serialization_alias="picture_url")
    sighting_count: int
    first_sighting_time: Timestamp | None = Field(serialization_alias="first_seen")
    last_sighting_time: Timestamp | None = Field(serialization_alias="last_seen")
    matching_expires: Timestamp | None = Field(
        description="A sighting that starts later neither takes the name nor raises an alert. "
        "A newer registered image or a confirmed sighting renews it. Null if there is neither"
    )
    version: str = Field(description="Send it as If-Match, so that a write fails if the identity has changed")


class IdentityPage(Page[Identity]):
    pass


class Sighting(BaseModel):
    id: int
    camera: str
    start: Timestamp
    end: Timestamp
    open: bool = Field(description="Whether the person is still being tracked")
    identity: IdentityReference
    score: float | None = Field(description="The similarity to the identity; null for its only sighting")
    origin: records.Origin
    monochrome: bool = Field(description="Whether the frames had no color, as in infrared")
    held: bool = Field(description="Whether the sighting is exempt from expiry")
    crop_urls: list[str]
    frame_url: str


class SightingPage(Page[Sighting]):
    pass


class Alert(BaseModel):
    id: int = Field(description="The id of the alert's event")
    time: Timestamp
    sighting: Sighting = Field(description="In its current state")


class AlertPage(Page[Alert]):
    pass


class RegisteredImage(BaseModel):
    id: int
    created: Timestamp
    taken: Timestamp
    url: str


class RegisteredImagePage(Page[RegisteredImage]):
    pass


class Match(BaseModel):
    identity: IdentityReference
    score: float
    confident: bool
    sightings: list[Sighting] = Field(description="The latest on each camera, newest first")


class Candidate(Match):
    """Another identity that may be the same person."""

    identity: Identity
    confident: bool = Field(description="Whether it reaches the association threshold and never co-occurred")


class CandidatePage(Page[Candidate]):
    pass


class PersonResult(BaseModel):
    box: list[float] | None = Field(description="x1, y1, x2, y2; null in a search by sighting")
    matches: list[Match]
    crop: str | None = Field(default=None, description="A data URL, if `crops` was requested")


class SearchResult(BaseModel):
    people: list[PersonResult]


class Health(BaseModel):
    status: str


class ErrorResponse(BaseModel, extra="allow"):
    code: str
    message: str


def build_identity(identity: records.Identity, association_window_seconds: float) -> Identity:
    """`association_window_seconds` is the time after a reference within which it names sightings."""
    return Identity(
        id=identity.id,
        name=identity.name,
        external_id=identity.external_id,
        metadata=identity.metadata,
        created=identity.created,
        watched=identity.watched,
        image_url=build_crop_url(identity.portrait_crop_id) if identity.portrait_crop_id else None,
        sighting_count=identity.sighting_count,
        first_sighting_time=identity.first_sighting_time,
        last_sighting_time=identity.last_sighting_time,
        matching_expires=identity.compute_matching_expiry(association_window_seconds),
        version=identity.version,
    )


def build_candidates(
    connection: sa.Connection, matches: Sequence[search_service.Match], association_window_seconds: float
) -> list[Candidate]:
    return [
        Candidate(
            identity=build_identity(match.identity, association_window_seconds),
            score=response.score,
            confident=response.confident,
            sightings=response.sightings,
        )
        for match, response in zip(matches, build_matches(connection, matches), strict=True)
    ]


def build_matches(connection: sa.Connection, matches: Sequence[search_service.Match]) -> list[Match]:
    sighting_ids = [sighting.id for match in matches for sighting in match.sightings]
    crop_ids = crops.get_crop_ids_by_sighting(connection, sighting_ids)
    return [
        Match(
            identity=IdentityReference(id=match.identity.id, name=match.identity.name),
            score=round(match.score, 4),
            confident=match.confident,
            sightings=[build_sighting(sighting, crop_ids[sighting.id]) for sighting in match.sightings],
        )
        for match in matches
    ]


def build_sightings(connection: sa.Connection, sightings: Sequence[records.Sighting]) -> list[Sighting]:
    crop_ids = crops.get_crop_ids_by_sighting(connection, [sighting.id for sighting in sightings])
    return [build_sighting(sighting, crop_ids[sighting.id]) for sighting in sightings]


def build_sighting(sighting: records.Sighting, crop_ids: Sequence[int]) -> Sighting:
    return Sighting(
        id=sighting.id,
        camera=sighting.camera,
        start=sighting.start,
        end=sighting.end,
        open=sighting.open,
        identity=IdentityReference(id=sighting.identity_id, name=sighting.name),
        score=sighting.score,
        # A user linked the members of a user group to each other, but not to the name that the group has taken.
        origin=sighting.origin if sighting.user_group_id is None else "automatic",
        monochrome=sighting.monochrome,
        held=sighting.held,
        crop_urls=[build_crop_url(crop_id) for crop_id in crop_ids],
        frame_url=f"/v1/sightings/{sighting.id}/frame",
    )


def build_crop_url(crop_id: int) -> str:
    return f"/v1/crops/{crop_id}"


def encode_data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + b64encode(jpeg).decode()


def round_box(box: FloatArray) -> list[float]:
    """Return x1, y1, x2, y2 of `box`, shape (4,) or (5,), rounded to 0.1 pixels."""
    return box[:4].astype(float).round(1).tolist()
