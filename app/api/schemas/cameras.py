"""Request and response bodies of the camera routes."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from app.api.schemas.requests import CameraName, RequestModel
from app.api.schemas.responses import IdentityReference, Page, Timestamp, encode_data_url, round_box
from app.services.camera_service import CameraStatus, compute_areas_version
from gallery.records import Sighting
from runtime.common.records import IgnoreRegion
from runtime.common.redaction import redact_url
from tracking.engines.base import PreviewFrame
from tracking.video.stream_reader import CameraState, FailureCause

Vertex = Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=2)]
Polygon = Annotated[list[Vertex], Field(min_length=3, max_length=100)]
IgnoreRegions = Annotated[
    list[Polygon],
    Field(max_length=50, description="Polygons of [x, y] fractions of the frame. A person centered in one is ignored"),
]


class CameraUpdate(RequestModel):
    url: Annotated[str, StringConstraints(max_length=2000)] | None = None
    paused: bool | None = None
    ignore: IgnoreRegions | None = None


class CameraCreate(RequestModel):
    name: CameraName
    url: str = Field(max_length=2000, examples=["rtsp://user:password@192.0.2.10/stream"])
    paused: bool = False
    ignore: IgnoreRegions = Field(default=[])


class Camera(BaseModel):
    name: str
    url: str = Field(description="With its password redacted")
    state: CameraState
    reason: str | None = Field(description="Why the camera is offline")
    cause: FailureCause | None = Field(description="The stage that failed, while the camera is offline")
    fps: float | None = Field(description="Frames analyzed per second")
    delay: float | None = Field(description="Seconds from a frame's timestamp to the end of its analysis")
    ignore: list[IgnoreRegion]
    version: str = Field(description="The version of `ignore`. Send it as If-Match with an update")


class CameraPage(Page[Camera]):
    pass


class TrackedPerson(BaseModel):
    box: list[float]
    sighting_id: int | None = Field(description="Null until the sighting is stored, after about a second")
    identity: IdentityReference | None


class CameraView(BaseModel):
    time: Timestamp
    width: int = Field(description="The width of the frame, to which the boxes refer; `image` may be smaller")
    height: int
    image: str = Field(description="A data URL")
    people: list[TrackedPerson]


def build_camera(status: CameraStatus) -> Camera:
    return Camera(
        name=status.camera.name,
        url=redact_url(status.camera.url),
        state=status.health.state,
        reason=status.health.reason,
        cause=status.health.cause,
        fps=status.health.fps,
        delay=status.health.delay,
        ignore=status.camera.ignore_regions,
        version=compute_areas_version(status.camera),
    )


def build_camera_view(preview: PreviewFrame, sightings_by_key: Mapping[str, Sighting]) -> CameraView:
    people = []
    for observation in preview.observations:
        sighting = sightings_by_key.get(observation.key)
        person = TrackedPerson(
            box=round_box(observation.box),
            sighting_id=sighting.id if sighting else None,
            identity=IdentityReference(id=sighting.identity_id, name=sighting.name) if sighting else None,
        )
        people.append(person)
    width, height = preview.size
    return CameraView(time=preview.time, width=width, height=height, image=encode_data_url(preview.jpeg), people=people)
