"""Conversion of arguments to path segments, headers, form fields and uploads."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from urllib.parse import quote

FileSource = str | os.PathLike[str] | bytes | IO[bytes]
Timestamp = datetime | str
Box = Sequence[float] | str
Polygons = Sequence[Sequence[Sequence[float]]]
Upload = tuple[str, Any]  # the file name, and bytes or an object with a read method


def build_camera_path(name: str) -> str:
    """Return the path of camera `name`. Raise ValueError for a name that would address another resource."""
    if "/" in name or name in ("", ".", ".."):
        raise ValueError(f"name must not be empty, '.' or '..', or contain '/', got {name!r}")
    return f"/v1/cameras/{quote(name, safe='')}"


def build_version_header(version: str | None) -> dict[str, str]:
    return {} if version is None else {"If-Match": f'"{version}"'}


def build_idempotency_header(idempotency_key: str | None) -> dict[str, str]:
    return {} if idempotency_key is None else {"Idempotency-Key": idempotency_key}


def encode_box(box: Box | None) -> str | None:
    if box is None or isinstance(box, str):
        return box
    return ",".join(str(coordinate) for coordinate in box)


def encode_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Omit the fields that are None, and format datetimes. Raise ValueError for a naive datetime."""
    encoded = {name: value for name, value in fields.items() if value is not None}
    for name, value in encoded.items():
        if isinstance(value, datetime):
            if value.utcoffset() is None:
                raise ValueError(f"{name} must be a timezone-aware datetime, got {value.isoformat()}")
            encoded[name] = value.isoformat()
    return encoded


@contextmanager
def open_upload(source: FileSource) -> Iterator[Upload]:
    """Yield `source` for streaming. A seekable file is rewound, and the caller's file stays open."""
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file, open_upload(file) as upload:
            yield upload
        return
    stream = BytesIO(source) if isinstance(source, bytes) else source
    path = getattr(stream, "name", None)
    filename = Path(path).name.encode(errors="replace").decode() if isinstance(path, str) else "upload"
    if stream.seekable():
        stream.seek(0)
        yield filename, stream
    else:
        # httpx would send a pipe's st_size, 0, as its length. Without fileno(), it uses chunked encoding.
        yield filename, SimpleNamespace(read=stream.read)


def read_images(field_name: str, images: FileSource | Sequence[FileSource]) -> list[tuple[str, Upload]]:
    """Return one multipart part named `field_name` for each image."""
    is_sequence = isinstance(images, Sequence) and not isinstance(images, str | bytes)
    sources: Any = images if is_sequence else [images]
    parts = []
    for source in sources:
        with open_upload(source) as (filename, stream):
            parts.append((field_name, (filename, stream.read())))
    return parts
