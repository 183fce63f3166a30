"""Request bodies, query parameters and headers. The models' field names are the public names."""

import json
import re
import time
from typing import Annotated, Any

import numpy as np
from fastapi import Header, Path, UploadFile
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    PlainValidator,
    StringConstraints,
    WithJsonSchema,
)

from app.api.json_limits import MAX_JSON_VALUES, exceeds_value_limit
from app.services.query_images import QueryMode
from app.timestamps import format_time, parse_time
from gallery.records import Page, SightingFilter
from gallery.repositories.api_keys import Role
from gallery.repositories.change_log import EventKind
from runtime.common.types import FloatArray

MAX_ID = 2**53 - 1
MAX_IMAGE_COUNT = 32
MAX_SPLIT_SIGHTING_COUNT = 10_000
MAX_CLOCK_SKEW_SECONDS = 300
MAX_METADATA_BYTES = 16_384
MAX_METADATA_DEPTH = 20


def _parse_box(text: str) -> FloatArray:
    coordinates = str(text).strip("[]() ").replace(",", " ").split()
    try:
        x1, y1, x2, y2 = map(float, coordinates)
    except ValueError:
        raise ValueError(f"must be four numbers, x1,y1,x2,y2, got {text!r:.100}") from None
    if not (x1 < x2 and y1 < y2):
        raise ValueError(f"must be x1,y1,x2,y2, with x1 < x2 and y1 < y2, got {x1:g},{y1:g},{x2:g},{y2:g}")
    return np.array([x1, y1, x2, y2])


def _list_json_children(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return list(node.values())
    return node if isinstance(node, list) else []


def _validate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    nodes: list[Any] = [metadata]
    for _ in range(MAX_METADATA_DEPTH):
        nodes = [child for node in nodes for child in _list_json_children(node)]
    if nodes:
        raise ValueError(f"must be nested less than {MAX_METADATA_DEPTH} levels deep")
    byte_count = len(json.dumps(metadata, allow_nan=False, ensure_ascii=False).encode())
    if byte_count > MAX_METADATA_BYTES:
        raise ValueError(f"must be at most {MAX_METADATA_BYTES} bytes of JSON, got {byte_count}")
    return metadata


def _validate_value_count(document: object) -> object:
    if isinstance(document, str) and exceeds_value_limit(document.encode(errors="replace")):
        raise ValueError(f"must contain at most {MAX_JSON_VALUES:,} JSON values")
    return document


def _validate_single_line(text: str) -> str:
    if control_character := re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError(f"must contain no line breaks or control characters, got {control_character[0]!r}")
    return text


def _validate_path_segment(name: str) -> str:
    if "/" in name or name in (".", ".."):
        raise ValueError("must contain no / and be neither . nor ..")  # The value may be a URL with a password.
    return name


def _parse_entity_tag(header: str | None) -> str | None:
    """Return the version in an If-Match header, or None for `*`, which matches every version."""
    if header is None or header.strip() == "*":
        return None
    return header.strip().removeprefix("W/").strip('"')


def _validate_capture_time(capture_time: float) -> float:
    if not 0 <= capture_time <= time.time() + MAX_CLOCK_SKEW_SECONDS:
        raise ValueError(f"must be between 1970-01-01 and now, got {format_time(capture_time)}; check its time zone")
    return capture_time


def _build_string_schema(description: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "description": description})


def _build_optional_field() -> Any:
    """The empty example keeps Swagger UI from filling the field with the word "string"."""
    return Field(None, examples=[""])


PathId = Annotated[int, Path(alias="id", le=MAX_ID, ge=0)]
IfMatchHeader = Annotated[
    str | None,
    Header(alias="If-Match", description="The `version` that you read. If it has changed, the response is 412"),
    AfterValidator(_parse_entity_tag),
]
IdempotencyHeader = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=200,
        description="Any unique text. A retry with the same text and form stores nothing more",
    ),
]
RecordId = Annotated[int, Field(ge=0, le=MAX_ID)]
SingleLineText = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200), AfterValidator(_validate_single_line)
]
Timestamp = Annotated[
    float, BeforeValidator(lambda text: parse_time(str(text))), _build_string_schema("RFC 3339; UTC if it has no zone")
]
Box = Annotated[FloatArray, PlainValidator(_parse_box), _build_string_schema("x1,y1,x2,y2 in upright pixels")]
NulFreeText = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=2000)]  # PostgreSQL rejects NUL.
CameraName = Annotated[SingleLineText, AfterValidator(_validate_path_segment)]
Metadata = Annotated[dict[str, Any], AfterValidator(_validate_metadata)]
MetadataText = Annotated[Json[Metadata], BeforeValidator(_validate_value_count), _build_string_schema("A JSON object")]


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class SightingFilterQuery(RequestModel):
    camera: NulFreeText | None = _build_optional_field()
    since: Timestamp | None = _build_optional_field()
    until: Timestamp | None = _build_optional_field()

    def build_sighting_filter(self) -> SightingFilter:
        return SightingFilter(self.camera, self.since, self.until)


class PageQuery(RequestModel):
    limit: int = Field(100, ge=1, le=1000)
    cursor: int | None = Field(None, ge=0, le=MAX_ID, description="The `next` of the previous page")

    def build_page(self) -> Page:
        """Request `limit` + 1 rows: the additional row shows whether there is a next page."""
        return Page(self.limit + 1, self.cursor)


class SightingListQuery(SightingFilterQuery, PageQuery):
    pass


class IdentityListQuery(SightingListQuery):
    named: bool | None = None
    watched: bool | None = None
    name: NulFreeText | None = None
    containing: NulFreeText | None = Field(None, description="A substring of the name")
    external_id: NulFreeText | None = None


class AuditListQuery(PageQuery):
    key: NulFreeText | None = None
    action: NulFreeText | None = None
    identity_id: RecordId | None = None
    since: Timestamp | None = None
    until: Timestamp | None = None


class PersonSelectionForm(RequestModel):
    box: Box | None = _build_optional_field()
    mode: QueryMode = Field("auto", description="Whether an image is a whole scene or a crop of a single person")


class SearchForm(PersonSelectionForm, SightingFilterQuery):
    image: UploadFile | None = None
    sighting_id: RecordId | None = _build_optional_field()
    k: int = Field(5, ge=1, le=100)
    min_score: float = Field(-1, ge=-1, le=1)
    crops: bool = Field(False, description="Whether to return a thumbnail of each person")


class ImagesForm(PersonSelectionForm):
    images: list[UploadFile] = Field(min_length=1, max_length=MAX_IMAGE_COUNT)
    taken: Annotated[Timestamp, AfterValidator(_validate_capture_time)] | None = Field(
        None, examples=[""], description="The capture time. The default is each image's EXIF time, or else now"
    )


class RegistrationForm(ImagesForm):
    name: SingleLineText
    external_id: SingleLineText | None = _build_optional_field()
    metadata: MetadataText | None = _build_optional_field()
    watched: bool = False
    allow_duplicate: bool = Field(
        False, description="Whether this is a different person of the same name or appearance"
    )


class IdentityUpdate(RequestModel):
    name: SingleLineText = ""
    external_id: SingleLineText | None = None
    metadata: Metadata = {}
    watched: bool = Field(False, description="Whether the person raises alerts")
    allow_duplicate: bool = Field(False, description="Whether another identity may have the same `name`")


class ErasureQuery(RequestModel):
    include: list[Annotated[str, StringConstraints(pattern=r"^[0-9]{1,15}(:[0-9a-z.]{1,64})?$")]] = Field(
        [], max_length=100, description="Other identities to erase with it, each as `id` or `id:version`"
    )

    def parse_included_versions(self) -> dict[int, str | None]:
        """Return the expected versions by identity id."""
        entries = (entry.partition(":") for entry in self.include)
        return {int(identity_id): version or None for identity_id, _, version in entries}


class CandidateListQuery(RequestModel):
    k: int = Field(10, ge=1, le=100)


class HoldUpdate(RequestModel):
    held: bool


class SightingConfirmation(RequestModel):
    identity_id: RecordId


class IdentityMerge(RequestModel):
    identity_id: RecordId
    version: NulFreeText | None = Field(None, description="The `version` of `identity_id` that you read")


class IdentitySplit(RequestModel):
    sighting_ids: list[RecordId] = Field(min_length=1, max_length=MAX_SPLIT_SIGHTING_COUNT)


class KeyCreate(RequestModel):
    name: SingleLineText
    role: Role


class WebhookCreate(RequestModel):
    url: NulFreeText = Field(examples=["https://192.0.2.20/crosscam"])
    events: list[EventKind] = Field([], max_length=50, description="The kinds to send; all by default")
