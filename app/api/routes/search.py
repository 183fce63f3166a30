"""The route that searches by image or by sighting."""

from typing import Annotated

from fastapi import File, UploadFile

from app.api.auth import VIEWER
from app.api.dependencies import (
    AppContext,
    AppContextDependency,
    RequestContext,
    RequestContextDependency,
    create_router,
)
from app.api.schemas import requests, responses
from app.services.search_service import ImageQuery
from gallery.records import Sighting
from gallery.repositories.people import sightings
from runtime.common.errors import UserError
from runtime.common.images import crop_image, encode_jpeg, resize_to_max_side

router = create_router("search")

THUMBNAIL_MAX_SIDE = 256

# A query, and its result, whose `matches` are still empty.
PendingSearch = tuple[ImageQuery | Sighting, responses.PersonResult]


@router.post("/search", operation_id="search", openapi_extra=VIEWER, response_model_exclude_unset=True)
def search_identities(
    form: Annotated[requests.SearchForm, File()], context: AppContextDependency, caller: RequestContextDependency
) -> responses.SearchResult:
    """The best `k` identities, best first, for each person in `image` or for the person of `sighting_id`."""
    searches: list[PendingSearch]
    if form.image is not None and form.sighting_id is None:
        searches = _prepare_image_searches(form.image, form, context)
    elif form.sighting_id is not None and form.image is None:
        with context.gallery.read_transaction() as connection:
            sighting = sightings.get_sighting(connection, form.sighting_id)
        searches = [(sighting, responses.PersonResult(box=None, matches=[]))]
    else:
        raise UserError("send either an image or a sighting_id, as a multipart form")

    if context.gallery.is_postgresql:
        context.gallery.index.sync_index()
    sighting_filter = form.build_sighting_filter()
    with context.gallery.read_transaction() as connection:
        for query, person in searches:
            matches = context.search_service.search_identities(
                connection, query, form.k, form.min_score, sighting_filter
            )
            person.matches = responses.build_matches(connection, matches)
    for query, person in searches:
        _audit_query(caller, query, person.matches)
    people = [person for _, person in searches]
    caller.audit_access((match.identity.id for person in people for match in person.matches), "search")
    return responses.SearchResult(people=people)


def _prepare_image_searches(upload: UploadFile, form: requests.SearchForm, context: AppContext) -> list[PendingSearch]:
    searches: list[PendingSearch] = []
    with context.decode_upload(upload) as image:
        for box, query in context.search_service.extract_queries(image, form.mode, form.box):
            person = responses.PersonResult(box=responses.round_box(box), matches=[])
            if form.crops:
                thumbnail = resize_to_max_side(crop_image(image, box), THUMBNAIL_MAX_SIDE)
                person.crop = responses.encode_data_url(encode_jpeg(thumbnail))
            searches.append((query, person))
    return searches


def _audit_query(caller: RequestContext, query: ImageQuery | Sighting, matches: list[responses.Match]) -> None:
    """Record the target of the search: the identity of a sighting, or the confident matches of an image."""
    if isinstance(query, Sighting):
        caller.audit_access([query.identity_id], "search_for", f"sighting {query.id}")
    else:
        caller.audit_access((match.identity.id for match in matches if match.confident), "search_for", "photo")
