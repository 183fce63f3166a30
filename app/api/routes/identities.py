"""Routes for identities: registration, corrections, erasure and exports."""

import hashlib
import json
from dataclasses import replace
from typing import Annotated

import sqlalchemy as sa
from fastapi import File, Query, Response
from fastapi.responses import HTMLResponse

from app.api.auth import ADMIN, OPERATOR, VIEWER
from app.api.dependencies import (
    AppContext,
    AppContextDependency,
    RequestContext,
    RequestContextDependency,
    create_router,
    get_upload_name,
)
from app.api.schemas import requests, responses
from app.api.schemas.requests import IdempotencyHeader, IfMatchHeader, PathId
from app.reports.rendering import render_csv, render_identity_report
from app.services.capture_time import read_capture_time
from gallery.records import Identity, Page, Sighting
from gallery.repositories.idempotency import IdempotencyKey
from gallery.repositories.people import crops, identities, sightings
from runtime.common.errors import UserError
from runtime.common.records import Crop

router = create_router("identities", "/identities")

MAX_EXPORTED_SIGHTINGS = 100_000
HASH_CHUNK_BYTES = 2**20


class CsvResponse(Response):
    media_type = "text/csv"


def _extract_enrollment_crops(form: requests.ImagesForm, context: AppContext) -> list[Crop]:
    if form.box is not None and len(form.images) > 1:
        raise UserError(f"box applies to a single image, got {len(form.images)}; add the others in separate requests")
    enrollment_crops = []
    for upload in form.images:
        with context.decode_upload(upload) as image:
            crop = context.identity_service.extract_enrollment_crop(image, get_upload_name(upload), form.mode, form.box)
        capture_time = read_capture_time(upload.file) if form.taken is None else form.taken
        enrollment_crops.append(crop if capture_time is None else replace(crop, time=capture_time))
    return enrollment_crops


def _build_idempotency_key(
    header: str | None, form: requests.ImagesForm, caller: RequestContext
) -> IdempotencyKey | None:
    """Keys are separate for each API key. The request's digest covers its path, its fields and its images."""
    if header is None:
        return None
    fields = {name: value for name, value in form if name != "images"}
    serialized = json.dumps([header, caller.request.url.path, fields], sort_keys=True, default=str)
    request_digest = hashlib.sha256(serialized.encode())
    for upload in form.images:
        upload.file.seek(0)
        while chunk := upload.file.read(HASH_CHUNK_BYTES):
            request_digest.update(chunk)
    key_digest = hashlib.sha256(json.dumps([caller.actor, header]).encode())
    return IdempotencyKey(key_digest.hexdigest(), request_digest.hexdigest())


def _build_response(identity: Identity, context: AppContext) -> responses.Identity:
    return responses.build_identity(identity, context.identity_service.association_window_seconds)


@router.post("", operation_id="register_identity", status_code=201, openapi_extra=OPERATOR)
def register_identity(
    form: Annotated[requests.RegistrationForm, File()],
    context: AppContextDependency,
    caller: RequestContextDependency,
    idempotency_header: IdempotencyHeader = None,
) -> responses.Identity:
    """Create a named identity from images of a person. Sightings that match them closely take the name."""
    fields = form.model_dump(include={"name", "external_id", "metadata", "watched"}, exclude_none=True)
    enrollment_crops = _extract_enrollment_crops(form, context)
    idempotency_key = _build_idempotency_key(idempotency_header, form, caller)
    identity = context.identity_service.register_identity(
        enrollment_crops, caller.actor, form.allow_duplicate, idempotency_key, **fields
    )
    return _build_response(identity, context)


@router.get("", operation_id="list_identities", openapi_extra=VIEWER)
def list_identities(
    query: Annotated[requests.IdentityListQuery, Query()],
    context: AppContextDependency,
    caller: RequestContextDependency,
) -> responses.IdentityPage:
    """Newest first. `camera`, `since` and `until` select the identities that have such a sighting."""
    with context.gallery.read_transaction() as connection:
        matching_identities = identities.list_identities(
            connection,
            query.build_page(),
            query.build_sighting_filter(),
            named=query.named,
            name=query.name,
            external_id=query.external_id,
            watched=query.watched,
            containing=query.containing,
        )
    items = [_build_response(identity, context) for identity in matching_identities]
    page = responses.IdentityPage.paginate_items(items, query.limit)
    caller.audit_access(identity.id for identity in page.items)
    return page


@router.get("/{id}", operation_id="get_identity", openapi_extra=VIEWER)
def get_identity(
    identity_id: PathId, context: AppContextDependency, caller: RequestContextDependency, response: Response
) -> responses.Identity:
    """The id of a merged identity returns the identity that it was merged into."""
    with context.gallery.read_transaction() as connection:
        identity = identities.get_identity(connection, identity_id)
    caller.audit_access([identity.id])
    response.headers["ETag"] = f'"{identity.version}"'
    return _build_response(identity, context)


@router.get("/{id}/candidates", operation_id="list_candidates", openapi_extra=VIEWER)
def list_candidates(
    identity_id: PathId,
    query: Annotated[requests.CandidateListQuery, Query()],
    context: AppContextDependency,
    caller: RequestContextDependency,
) -> responses.CandidatePage:
    """The `k` other identities that are most similar to its registered images and sightings, best first."""
    if context.gallery.is_postgresql:
        context.gallery.index.sync_index()
    association_window_seconds = context.identity_service.association_window_seconds
    with context.gallery.read_transaction() as connection:
        identity = identities.get_identity(connection, identity_id)
        matches = context.search_service.find_candidates(connection, identity, query.k)
        candidates = responses.build_candidates(connection, matches, association_window_seconds)
    caller.audit_access([identity.id], "search_for", "candidates")
    caller.audit_access((candidate.identity.id for candidate in candidates), "search")
    return responses.CandidatePage(items=candidates)


@router.patch("/{id}", operation_id="update_identity", openapi_extra=OPERATOR)
def update_identity(
    identity_id: PathId,
    body: requests.IdentityUpdate,
    context: AppContextDependency,
    caller: RequestContextDependency,
    expected_version: IfMatchHeader = None,
) -> responses.Identity:
    """Naming an unnamed identity confirms all of its current sightings as that person."""
    changed_fields = body.model_dump(exclude_unset=True)
    identity = context.identity_service.update_identity(identity_id, caller.actor, expected_version, **changed_fields)
    return _build_response(identity, context)


@router.delete("/{id}", operation_id="erase_identity", status_code=204, openapi_extra=ADMIN)
def erase_identity(
    identity_id: PathId,
    query: Annotated[requests.ErasureQuery, Query()],
    context: AppContextDependency,
    caller: RequestContextDependency,
    expected_version: IfMatchHeader = None,
) -> None:
    """Erase an identity with its registered images, sightings, crops and frames, including those on hold.

    A person can have several identities. Read the `candidates` first, and `include` those that are the same person.
    """
    context.identity_service.erase_identity(
        identity_id, caller.actor, expected_version, query.parse_included_versions()
    )
    context.video_job_service.delete_erased_files()


@router.post("/{id}/unregister", operation_id="unregister_identity", status_code=204, openapi_extra=OPERATOR)
def unregister_identity(
    identity_id: PathId,
    context: AppContextDependency,
    caller: RequestContextDependency,
    expected_version: IfMatchHeader = None,
) -> None:
    """Erase the name, the details and the registered images, and keep the sightings."""
    context.identity_service.unregister_identity(identity_id, caller.actor, expected_version)


@router.post("/{id}/hold", operation_id="set_identity_hold", status_code=204, openapi_extra=OPERATOR)
def set_identity_hold(
    identity_id: PathId,
    body: requests.HoldUpdate,
    context: AppContextDependency,
    caller: RequestContextDependency,
    expected_version: IfMatchHeader = None,
) -> None:
    """Put all of the identity's current sightings on hold, or release them."""
    context.identity_service.set_identity_hold(identity_id, body.held, caller.actor, expected_version)


@router.post("/{id}/merge", operation_id="merge_identities", openapi_extra=OPERATOR)
def merge_identities(
    identity_id: PathId,
    body: requests.IdentityMerge,
    context: AppContextDependency,
    caller: RequestContextDependency,
    expected_version: IfMatchHeader = None,
) -> responses.Identity:
    """Permanently merge `identity_id` into this identity. If only `identity_id` has a name, that id remains."""
    identity = context.identity_service.merge_identities(
        identity_id, body.identity_id, caller.actor, expected_version, body.version
    )
    return _build_response(identity, context)


@router.post("/{id}/split", operation_id="split_identity", status_code=201, openapi_extra=OPERATOR)
def split_identity(
    identity_id: PathId,
    body: requests.IdentitySplit,
    context: AppContextDependency,
    caller: RequestContextDependency,
    expected_version: IfMatchHeader = None,
) -> responses.Identity:
    """Permanently move `sighting_ids` to a new, unnamed identity. The other sightings keep the id and the name."""
    identity = context.identity_service.split_identity(identity_id, body.sighting_ids, caller.actor, expected_version)
    return _build_response(identity, context)


@router.get("/{id}/images", operation_id="list_images", openapi_extra=VIEWER)
def list_images(identity_id: PathId, context: AppContextDependency) -> responses.RegisteredImagePage:
    with context.gallery.read_transaction() as connection:
        identity = identities.get_identity(connection, identity_id)
        enrollment_images = crops.list_enrollment_images(connection, identity.id)
    items = [
        responses.RegisteredImage(
            id=crop_id, created=upload_time, taken=capture_time, url=responses.build_crop_url(crop_id)
        )
        for crop_id, capture_time, upload_time in enrollment_images
    ]
    return responses.RegisteredImagePage(items=items)


@router.post("/{id}/images", operation_id="add_images", status_code=201, openapi_extra=OPERATOR)
def add_images(
    identity_id: PathId,
    form: Annotated[requests.ImagesForm, File()],
    context: AppContextDependency,
    caller: RequestContextDependency,
    idempotency_header: IdempotencyHeader = None,
) -> responses.Identity:
    """Register more images of a named person, such as in today's clothes."""
    enrollment_crops = _extract_enrollment_crops(form, context)
    idempotency_key = _build_idempotency_key(idempotency_header, form, caller)
    identity = context.identity_service.add_enrollment_crops(
        identity_id, enrollment_crops, caller.actor, idempotency_key
    )
    return _build_response(identity, context)


@router.get("/{id}/sightings", operation_id="list_identity_sightings", openapi_extra=VIEWER)
def list_identity_sightings(
    identity_id: PathId,
    query: Annotated[requests.SightingListQuery, Query()],
    context: AppContextDependency,
    caller: RequestContextDependency,
) -> responses.SightingPage:
    with context.gallery.read_transaction() as connection:
        identity = identities.get_identity(connection, identity_id)
        caller.audit_access([identity.id])
        records = sightings.list_sightings(connection, query.build_page(), query.build_sighting_filter(), identity.id)
        items = responses.build_sightings(connection, records)
    return responses.SightingPage.paginate_items(items, query.limit)


def _list_exported_sightings(
    connection: sa.Connection, identity: Identity, query: requests.SightingFilterQuery
) -> list[Sighting]:
    """Return the sightings of `identity` that match `query`, in chronological order."""
    page = Page(MAX_EXPORTED_SIGHTINGS + 1)
    records = sightings.list_sightings(connection, page, query.build_sighting_filter(), identity.id)
    if len(records) > MAX_EXPORTED_SIGHTINGS:
        raise UserError(
            f"an export contains at most {MAX_EXPORTED_SIGHTINGS:,} sightings; narrow it with since and until"
        )
    return sorted(records, key=lambda sighting: sighting.start)


def _build_attachment_headers(identity: Identity, suffix: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="identity-{identity.id}.{suffix}"'}


@router.get("/{id}/export.csv", operation_id="export_csv", response_class=CsvResponse, openapi_extra=OPERATOR)
def export_csv(
    identity_id: PathId,
    query: Annotated[requests.SightingFilterQuery, Query()],
    context: AppContextDependency,
    caller: RequestContextDependency,
) -> Response:
    """The identity's sightings, in chronological order."""
    with context.gallery.read_transaction() as connection:
        identity = identities.get_identity(connection, identity_id)
        content = render_csv(identity, _list_exported_sightings(connection, identity, query))
    caller.audit_access([identity.id], "export")
    return CsvResponse(content, headers=_build_attachment_headers(identity, "csv"))


@router.get("/{id}/report.html", operation_id="export_report", response_class=HTMLResponse, openapi_extra=OPERATOR)
def export_report(
    identity_id: PathId,
    query: Annotated[requests.SightingFilterQuery, Query()],
    context: AppContextDependency,
    caller: RequestContextDependency,
) -> Response:
    """The identity's images and timeline, as a self-contained HTML file."""
    with context.gallery.read_transaction() as connection:
        identity = identities.get_identity(connection, identity_id)
        content = render_identity_report(connection, identity, _list_exported_sightings(connection, identity, query))
    caller.audit_access([identity.id], "export")
    return HTMLResponse(content, headers=_build_attachment_headers(identity, "html"))
