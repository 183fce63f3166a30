"""Write confirmed sightings as a re-identification data set: <identity id>/c<camera number>/<crop id>.jpg."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from gallery.db.database import TransactionProvider
from gallery.db.schema import crops, identities, sightings
from gallery.repositories import audit_log
from gallery.repositories.people.references import IS_CONFIRMED_IN_COLOR
from runtime.common.errors import UserError

BATCH_SIZE = 200


@dataclass(frozen=True)
class ExportSummary:
    identity_count: int
    multi_camera_identity_count: int
    image_count: int


def export_dataset(database: TransactionProvider, output_directory: Path, actor: str) -> ExportSummary:
    """Export the confirmed color sightings of named identities. `output_directory` is created atomically.

    Unnamed identities are left out: two of them can be the same person, which would be label noise.
    """
    if output_directory.exists():
        raise UserError(f"{output_directory} exists already; choose a new directory for --out")
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(prefix=f".{output_directory.name}-", dir=output_directory.parent))
    try:
        with database.read_transaction() as connection:
            cameras_by_identity, image_count = _write_crops(connection, temporary_directory)
        if not image_count:
            raise UserError("the gallery has no confirmed sightings of named people; name or confirm some first")
        with database.write_transaction() as connection:
            audit_log.record_action(connection, actor, "export_dataset", cameras_by_identity)
        temporary_directory.rename(output_directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    multi_camera_count = sum(len(cameras) > 1 for cameras in cameras_by_identity.values())
    return ExportSummary(len(cameras_by_identity), multi_camera_count, image_count)


def _write_crops(connection: sa.Connection, directory: Path) -> tuple[dict[int, set[str]], int]:
    """Return the cameras of each identity, and the number of images. Cameras are numbered, as names can be any text."""
    query = (
        sa.select(crops.c.id, crops.c.jpeg, sightings.c.identity_id, sightings.c.camera)
        .join_from(crops, sightings)
        .join(identities, identities.c.id == sightings.c.identity_id)
        .where(IS_CONFIRMED_IN_COLOR, identities.c.name.is_not(None))
    )
    camera_numbers: dict[str, int] = {}
    cameras_by_identity: dict[int, set[str]] = {}
    image_count = 0
    for row in connection.execute(query.execution_options(yield_per=BATCH_SIZE)):
        camera_number = camera_numbers.setdefault(row.camera, len(camera_numbers) + 1)
        path = directory / str(row.identity_id) / f"c{camera_number}" / f"{row.id}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(row.jpeg)
        cameras_by_identity.setdefault(row.identity_id, set()).add(row.camera)
        image_count += 1
    return cameras_by_identity, image_count
