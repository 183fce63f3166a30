"""Routes for cameras and their live previews."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import anyio
from fastapi.responses import StreamingResponse

from app.api.auth import ADMIN, VIEWER
from app.api.dependencies import (
    AppContext,
    AppContextDependency,
    RequestContext,
    RequestContextDependency,
    create_router,
)
from app.api.openapi import BINARY_RESPONSES
from app.api.schemas import cameras as schemas
from app.api.schemas.requests import IfMatchHeader
from gallery.db.database import UNAVAILABLE_ERRORS
from gallery.records import Sighting
from gallery.repositories.people import sightings
from runtime.common.errors import ConflictError, NotFoundError
from runtime.common.images import decode_image, encode_jpeg
from runtime.common.records import Camera
from tracking.engines.base import PreviewFrame
from tracking.video.annotation import draw_box

router = create_router("cameras", "/cameras")

PREVIEW_POLL_INTERVAL_SECONDS = 0.1
MJPEG_QUALITY = 80


class MjpegResponse(StreamingResponse):
    media_type = "multipart/x-mixed-replace; boundary=frame"


@router.post("", operation_id="add_camera", status_code=201, openapi_extra=ADMIN)
def add_camera(
    body: schemas.CameraCreate, context: AppContextDependency, caller: RequestContextDependency
) -> schemas.Camera:
    """Start tracking a camera. An unreachable camera is refused, unless it is added as paused."""
    camera = Camera(name=body.name, url=body.url, paused=body.paused, ignore_regions=body.ignore)
    return schemas.build_camera(context.camera_service.add_camera(camera, caller.actor))


@router.get("", operation_id="list_cameras", openapi_extra=VIEWER)
def list_cameras(context: AppContextDependency) -> schemas.CameraPage:
    return schemas.CameraPage(items=[schemas.build_camera(status) for status in context.camera_service.list_statuses()])


@router.get("/{name}", operation_id="get_camera", openapi_extra=VIEWER)
def get_camera(name: str, context: AppContextDependency) -> schemas.Camera:
    return schemas.build_camera(context.camera_service.get_status(name))


@router.patch("/{name}", operation_id="update_camera", openapi_extra=ADMIN)
def update_camera(
    name: str,
    body: schemas.CameraUpdate,
    context: AppContextDependency,
    caller: RequestContextDependency,
    expected_version: IfMatchHeader = None,
) -> schemas.Camera:
    fields: dict[str, Any] = {"url": body.url, "paused": body.paused, "ignore_regions": body.ignore}
    changed_fields = {field_name: value for field_name, value in fields.items() if value is not None}
    status = context.camera_service.update_camera(name, caller.actor, expected_version, **changed_fields)
    return schemas.build_camera(status)


@router.delete("/{name}", operation_id="remove_camera", status_code=204, openapi_extra=ADMIN)
def remove_camera(name: str, context: AppContextDependency, caller: RequestContextDependency) -> None:
    """The camera's sightings are retained."""
    context.camera_service.remove_camera(name, caller.actor)


def _load_preview(name: str, context: AppContext, caller: RequestContext) -> tuple[PreviewFrame, dict[str, Sighting]]:
    """Return the latest frame of camera `name` and its stored sightings by key, and audit the access."""
    preview = context.camera_service.get_preview(name)
    sighting_keys = [observation.key for observation in preview.observations]
    with context.gallery.read_transaction() as connection:
        sightings_by_key = sightings.get_sightings_by_keys(connection, sighting_keys)
    caller.audit_access([], subject=name)
    return preview, sightings_by_key


@router.get("/{name}/view", operation_id="get_camera_view", openapi_extra=VIEWER)
def get_camera_view(name: str, context: AppContextDependency, caller: RequestContextDependency) -> schemas.CameraView:
    """The camera's latest analyzed frame, and the people in it."""
    preview, sightings_by_key = _load_preview(name, context, caller)
    return schemas.build_camera_view(preview, sightings_by_key)


def _render_mjpeg_part(name: str, preview: PreviewFrame, sightings_by_key: Mapping[str, Sighting]) -> bytes:
    image = decode_image(preview.jpeg, name).copy()
    image_width = image.shape[1]
    frame_width = preview.size[0]
    for observation in preview.observations:
        if sighting := sightings_by_key.get(observation.key):
            scaled_box = observation.box[:4] * image_width / frame_width
            x1, y1, x2, y2 = scaled_box.round().astype(int).tolist()
            draw_box(image, [x1, y1, x2 - x1, y2 - y1], sighting.identity_id, sighting.name)
    jpeg = encode_jpeg(image, MJPEG_QUALITY)
    return b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)


@router.get(
    "/{name}/live",
    operation_id="stream_frames",
    response_class=MjpegResponse,
    status_code=200,
    responses=BINARY_RESPONSES,
    openapi_extra=VIEWER,
)
def stream_mjpeg(name: str, context: AppContextDependency, caller: RequestContextDependency) -> MjpegResponse:
    """Motion JPEG with boxes, ids and names drawn. The stream pauses while the camera is offline."""
    with suppress(ConflictError):
        context.camera_service.get_preview(name)  # Raises NotFoundError before the response starts.
    last_frame_time = 0.0

    def render_next_part() -> bytes:
        nonlocal last_frame_time
        preview, sightings_by_key = _load_preview(name, context, caller)
        if preview.time == last_frame_time:
            return b""
        last_frame_time = preview.time
        return _render_mjpeg_part(name, preview, sightings_by_key)

    async def iterate_parts() -> AsyncIterator[bytes]:
        with suppress(NotFoundError, *UNAVAILABLE_ERRORS):
            async for _ in caller.iterate_while_authorized():
                part = b""
                with suppress(ConflictError):
                    part = await anyio.to_thread.run_sync(render_next_part)
                yield part
                await anyio.sleep(PREVIEW_POLL_INTERVAL_SECONDS)

    return MjpegResponse(iterate_parts())
