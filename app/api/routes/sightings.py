"""Routes for sightings and their images."""

from typing import Annotated

from fastapi import Query, Response

from app.api.auth import OPERATOR, VIEWER
from app.api.dependencies import AppContextDependency, RequestContextDependency, create_router
from app.api.openapi import BINARY_RESPONSES
from app.api.schemas import requests, responses
from app.api.schemas.requests import PathId
from gallery.repositories.people import crops, sightings

router = create_router("sightings")


class JpegResponse(Response):
    media_type = "image/jpeg"


@router.get("/sightings", operation_id="list_sightings", openapi_extra=VIEWER)
def list_sightings(
    query: Annotated[requests.SightingListQuery, Query()],
    context: AppContextDependency,
    caller: RequestContextDependency,
) -> responses.SightingPage:
    """Last stored first. `since` and `until` select the sightings that overlap that interval."""
    with context.gallery.read_transaction() as connection:
        records = sightings.list_sightings(connection, query.build_page(), query.build_sighting_filter())
        items = responses.build_sightings(connection, records)
    page = responses.SightingPage.paginate_items(items, query.limit)
    caller.audit_access(sighting.identity.id for sighting in page.items)
    return page


@router.get("/sightings/{id}", operation_id="get_sighting", openapi_extra=VIEWER)
def get_sighting(
    sighting_id: PathId, context: AppContextDependency, caller: RequestContextDependency
) -> responses.Sighting:
    with context.gallery.read_transaction() as connection:
        record = sightings.get_sighting(connection, sighting_id)
        (sighting,) = responses.build_sightings(connection, [record])
    caller.audit_access([sighting.identity.id])
    return sighting


@router.patch("/sightings/{id}", operation_id="set_sighting_hold", openapi_extra=OPERATOR)
def set_sighting_hold(
    sighting_id: PathId, body: requests.HoldUpdate, context: AppContextDependency, caller: RequestContextDependency
) -> responses.Sighting:
    """A sighting on hold neither expires nor is evicted."""
    result = context.identity_service.set_sighting_hold(sighting_id, body.held, caller.actor)
    return responses.build_sighting(result.sighting, result.crop_ids)


@router.post("/sightings/{id}/confirm", operation_id="confirm_sighting", openapi_extra=OPERATOR)
def confirm_sighting(
    sighting_id: PathId,
    body: requests.SightingConfirmation,
    context: AppContextDependency,
    caller: RequestContextDependency,
) -> responses.Sighting:
    """Confirm that the sighting shows `identity_id`, which must be its current identity. To reject it, split it off."""
    result = context.identity_service.confirm_sighting(sighting_id, body.identity_id, caller.actor)
    return responses.build_sighting(result.sighting, result.crop_ids)


@router.get(
    "/sightings/{id}/frame",
    operation_id="get_frame",
    response_class=JpegResponse,
    responses=BINARY_RESPONSES,
    openapi_extra=VIEWER,
)
def get_frame(sighting_id: PathId, context: AppContextDependency, caller: RequestContextDependency) -> JpegResponse:
    """A downscaled frame from the start of the sighting, as JPEG."""
    with context.gallery.read_transaction() as connection:
        caller.audit_access([sightings.get_sighting(connection, sighting_id).identity_id])
        return JpegResponse(crops.get_frame_jpeg(connection, sighting_id))


@router.get(
    "/crops/{id}",
    operation_id="get_crop",
    response_class=JpegResponse,
    responses=BINARY_RESPONSES,
    openapi_extra=VIEWER,
)
def get_crop(crop_id: PathId, context: AppContextDependency, caller: RequestContextDependency) -> JpegResponse:
    """A crop or a registered image, as JPEG."""
    with context.gallery.read_transaction() as connection:
        jpeg = crops.get_crop_jpeg(connection, crop_id)
        caller.audit_access([crops.get_crop_identity_id(connection, crop_id)])
    return JpegResponse(jpeg)
