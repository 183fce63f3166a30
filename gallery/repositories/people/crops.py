"""Stored images: the crops of sightings, enrollment images, and context frames."""

import time
from collections.abc import Iterable, Sequence
from typing import Literal

import sqlalchemy as sa

from gallery.db.query_filters import build_conditions
from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import crops, frames, identities, sightings
from gallery.records import SightingFilter
from gallery.repositories import change_log
from gallery.repositories.people.references import invalidate_references
from runtime.common.errors import NotFoundError
from runtime.common.records import Crop
from runtime.common.types import FloatArray

OwnerColumn = Literal["sighting_id", "identity_id"]
"""A crop belongs to a sighting or, as an enrollment image, to an identity."""

CROP_MAPPER = RecordMapper(Crop, crops)


def add_crops(connection: sa.Connection, owned_crops: Iterable[tuple[int, Crop]], owner_column: OwnerColumn) -> None:
    """Store each (owner id, crop) of `owned_crops`."""
    rows = [CROP_MAPPER.get_column_values(crop) | {owner_column: owner_id} for owner_id, crop in owned_crops]
    if not rows:
        return
    is_enrollment = owner_column == "identity_id"
    connection.execute(crops.insert().values(uploaded=time.time() if is_enrollment else None), rows)
    if is_enrollment:
        invalidate_references(connection)
    change_log.append_change(connection, "crops_added", [len(rows)])


def get_crop_ids_by_sighting(connection: sa.Connection, sighting_ids: Sequence[int]) -> dict[int, list[int]]:
    """Return the ascending crop ids of each of `sighting_ids`."""
    crop_ids: dict[int, list[int]] = {sighting_id: [] for sighting_id in sighting_ids}
    query = sa.select(crops.c.sighting_id, crops.c.id).where(crops.c.sighting_id.in_(sighting_ids))
    for sighting_id, crop_id in connection.execute(query.order_by(crops.c.id)):
        crop_ids[sighting_id].append(crop_id)
    return crop_ids


def get_first_crop_id(connection: sa.Connection, sighting_filter: SightingFilter) -> int:
    """Return a lower bound on the crop ids of the sightings that match `sighting_filter`."""
    # `+ 0` makes SQLite use the time index instead of scanning the primary key from the oldest row.
    first_sighting = sa.select(sa.func.min(sightings.c.id + 0)).where(*build_conditions(sighting_filter))
    query = sa.select(sa.func.min(crops.c.id)).where(crops.c.sighting_id == first_sighting.scalar_subquery())
    return connection.scalar(query) or 0


def list_enrollment_images(connection: sa.Connection, identity_id: int) -> list[tuple[int, float, float]]:
    """Return the (crop id, capture time, upload time) of each enrollment image, oldest first."""
    upload_time = sa.func.coalesce(crops.c.uploaded, crops.c.time).label("upload_time")
    query = sa.select(crops.c.id, crops.c.time, upload_time).where(crops.c.identity_id == identity_id)
    return [(row.id, row.time, row.upload_time) for row in connection.execute(query.order_by(crops.c.id))]


def list_enrollment_embeddings(connection: sa.Connection, identity_id: int, limit: int) -> list[FloatArray]:
    """Return the embeddings of the identity's last `limit` enrollment images."""
    query = sa.select(crops.c.embedding).where(crops.c.identity_id == identity_id)
    return list(connection.scalars(query.order_by(crops.c.id.desc()).limit(limit)))


def sample_jpegs(connection: sa.Connection, owner_column: OwnerColumn, owner_id: int, limit: int) -> list[bytes]:
    """Return up to `limit` crops of a sighting or an identity, evenly spaced in order of storage."""
    query = sa.select(crops.c.id).where(crops.c[owner_column] == owner_id).order_by(crops.c.id)
    crop_ids = connection.scalars(query).all()
    if not crop_ids:
        return []
    interval_midpoints = [(2 * index + 1) * len(crop_ids) // (2 * limit) for index in range(limit)]
    sample_ids = {crop_ids[midpoint] for midpoint in interval_midpoints}
    return list(connection.scalars(sa.select(crops.c.jpeg).where(crops.c.id.in_(sample_ids))))


def select_portrait_id() -> sa.ColumnElement[int]:
    """Return a column for queries on identities: the last enrollment image, or else a crop of the last sighting."""
    enrollment_image = sa.select(sa.func.max(crops.c.id)).where(crops.c.identity_id == identities.c.id)
    last_sighting = (
        sa.select(sightings.c.id)
        .where(sightings.c.identity_id == identities.c.id)
        .correlate(identities)
        .order_by(sightings.c.start.desc())
        .limit(1)
    )
    sighting_crops = sa.select(crops.c.id).where(crops.c.sighting_id == last_sighting.scalar_subquery())
    second_crop = sighting_crops.order_by(crops.c.time).offset(1).limit(1)
    any_crop = sighting_crops.limit(1)
    return sa.func.coalesce(*(query.scalar_subquery() for query in (enrollment_image, second_crop, any_crop)))


def get_crop_identity_id(connection: sa.Connection, crop_id: int) -> int:
    """Return the id of the identity that an existing crop belongs to, directly or through its sighting."""
    identity_id = sa.func.coalesce(sightings.c.identity_id, crops.c.identity_id)
    query = sa.select(identity_id).outerjoin_from(crops, sightings).where(crops.c.id == crop_id)
    return connection.execute(query).scalar_one()


def get_crop_jpeg(connection: sa.Connection, crop_id: int) -> bytes:
    return _get_jpeg(connection, crops.c.id, crop_id, "crop")


def get_frame_jpeg(connection: sa.Connection, sighting_id: int) -> bytes:
    return _get_jpeg(connection, frames.c.sighting_id, sighting_id, "sighting")


def _get_jpeg(connection: sa.Connection, id_column: sa.ColumnElement[int], row_id: int, resource_name: str) -> bytes:
    jpeg: bytes | None = connection.scalar(sa.select(id_column.table.c.jpeg).where(id_column == row_id))
    if jpeg is None:
        raise NotFoundError(f"there is no {resource_name} {row_id}")
    return jpeg
