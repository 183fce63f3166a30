"""The queue of uploaded video files, and the sightings that each of them produced."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from gallery.db.query_filters import apply_pagination
from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import crops, erased_sightings, job_sightings, jobs, sightings
from gallery.records import Page
from gallery.repositories import change_log
from gallery.repositories.people.crops import CROP_MAPPER
from runtime.common.errors import NotFoundError
from runtime.common.records import Crop

JobState = Literal["queued", "running", "done", "failed", "cancelled"]
ACTIVE_STATES = ("queued", "running")
RESUMABLE_STATES = ("failed", "cancelled")
# A removed job is hidden but keeps its row. The process that holds its file learns from the row to delete the
# file, and a new upload of that file reuses `analysis_start`, so that erased sightings stay erased.
REMOVED = "removed"
MAX_FINISHED_JOBS = 1000  # older jobs are deleted, unless they are unfinished or can be retried

_IS_UNFINISHED = jobs.c.state.in_(ACTIVE_STATES)
_IS_RESUMABLE = jobs.c.state.in_(RESUMABLE_STATES) & (jobs.c.file != "") & jobs.c.digest.is_not(None)


@dataclass(frozen=True)
class Job:
    id: int
    file: str  # its name among the uploads of the receiving process; empty if it is lost or has expired
    camera: str
    start: float
    state: JobState
    frames: int
    total_frames: int | None
    message: str | None
    digest: str | None = None  # SHA-256 of the file; None for a job that ended before gallery format 4
    analysis_start: float | None = None  # the start that sighting keys derive from, which re-timing leaves unchanged
    checkpoint: dict[str, Any] | None = None

    @property
    def is_retryable(self) -> bool:
        return self.state in RESUMABLE_STATES and bool(self.file) and self.digest is not None

    @property
    def time_origin(self) -> float:
        """The time that the pipeline assigns to the first frame."""
        return self.start if self.analysis_start is None else self.analysis_start


_MAPPER = RecordMapper(Job, jobs)
_VISIBLE_JOBS_QUERY = _MAPPER.query.where(jobs.c.state != REMOVED)


def create_job(
    connection: sa.Connection, file: str, camera: str, start: float, total_frames: int | None, digest: str
) -> Job:
    """Queue the uploaded `file`, whose first frame is at the time `start`. `digest` is its SHA-256."""
    earlier_upload = sa.select(jobs.c.analysis_start).where(jobs.c.digest == digest, jobs.c.camera == camera)
    analysis_start = connection.scalar(earlier_upload.limit(1))
    row = {
        "file": file,
        "camera": camera,
        "start": start,
        "state": "queued",
        "frames": 0,
        "total_frames": total_frames,
        "digest": digest,
        "analysis_start": start if analysis_start is None else analysis_start,
    }
    job = _MAPPER.build_record(connection.execute(jobs.insert().returning(*_MAPPER.columns), row).one())
    # Rows are counted, because ids have a large gap after a restore.
    cutoff_id = sa.select(jobs.c.id).order_by(jobs.c.id.desc()).offset(MAX_FINISHED_JOBS).limit(1).scalar_subquery()
    connection.execute(jobs.delete().where(jobs.c.id <= cutoff_id.correlate(None), ~_IS_UNFINISHED, ~_IS_RESUMABLE))
    return job


def get_job(connection: sa.Connection, job_id: int) -> Job:
    if row := connection.execute(_VISIBLE_JOBS_QUERY.where(jobs.c.id == job_id)).first():
        return _MAPPER.build_record(row)
    raise NotFoundError(f"there is no job {job_id}")


def find_upload(connection: sa.Connection, camera: str, digest: str) -> Job | None:
    """Return the job of the file with this `digest` on `camera`."""
    row = connection.execute(_VISIBLE_JOBS_QUERY.where(jobs.c.digest == digest, jobs.c.camera == camera)).first()
    return _MAPPER.build_record(row) if row else None


def list_jobs(connection: sa.Connection, page: Page) -> list[Job]:
    return _MAPPER.build_records(connection.execute(apply_pagination(_VISIBLE_JOBS_QUERY, jobs.c.id, page)))


def list_unfinished_jobs(connection: sa.Connection) -> list[Job]:
    return _MAPPER.build_records(connection.execute(_MAPPER.query.where(_IS_UNFINISHED).order_by(jobs.c.id)))


def list_retryable_jobs(connection: sa.Connection) -> list[Job]:
    return _MAPPER.build_records(connection.execute(_MAPPER.query.where(_IS_RESUMABLE)))


def list_obsolete_files(connection: sa.Connection, file_names: Collection[str]) -> list[str]:
    """Return those of `file_names` whose job is done or removed."""
    query = sa.select(jobs.c.file).where(jobs.c.file.in_(file_names), ~_IS_UNFINISHED, ~_IS_RESUMABLE)
    return list(connection.scalars(query))


def update_job(connection: sa.Connection, job_id: int, **fields: Any) -> None:
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(fields))


def mark_removed(connection: sa.Connection, job_id: int) -> None:
    update_job(connection, job_id, state=REMOVED, checkpoint=None, message=None)
    connection.execute(job_sightings.delete().where(job_sightings.c.job_id == job_id))


def add_sighting_keys(connection: sa.Connection, job_id: int, keys: Collection[str]) -> None:
    """Record that the job produced the sightings with these `keys`."""
    known_keys = connection.scalars(_select_keys(job_id).where(job_sightings.c.key.in_(keys)))
    if rows := [{"job_id": job_id, "key": key} for key in set(keys) - set(known_keys)]:
        connection.execute(job_sightings.insert(), rows)


def list_sighting_ids(connection: sa.Connection, job_id: int) -> list[int]:
    """Return the ids of the job's sightings, ordered by start time."""
    query = sa.select(sightings.c.id).where(_belongs_to_job(job_id)).order_by(sightings.c.start)
    return list(connection.scalars(query))


def count_held_sightings(connection: sa.Connection, job_id: int) -> int:
    return connection.scalar(sa.select(sa.func.count()).where(_belongs_to_job(job_id), sightings.c.held)) or 0


def has_complete_results(connection: sa.Connection, job_id: int) -> bool:
    """Return whether the job produced sightings, and none has expired: each is still stored or was erased."""
    keys = _select_keys(job_id)
    is_stored = sa.exists().where(sightings.c.key == job_sightings.c.key)
    is_erased = sa.exists().where(erased_sightings.c.key == job_sightings.c.key)
    has_keys = connection.scalar(keys.limit(1)) is not None
    return has_keys and connection.scalar(keys.where(~is_stored, ~is_erased).limit(1)) is None


def has_erased_sightings(connection: sa.Connection, job_id: int) -> bool:
    """Return whether the job produced a sighting of an identity that has since been erased."""
    query = _select_keys(job_id).join(erased_sightings, erased_sightings.c.key == job_sightings.c.key)
    return connection.scalar(query.limit(1)) is not None


def list_crops(connection: sa.Connection, sighting_id: int) -> tuple[Crop, ...]:
    query = CROP_MAPPER.query.where(crops.c.sighting_id == sighting_id)
    return tuple(CROP_MAPPER.build_records(connection.execute(query.order_by(crops.c.id))))


def close_sightings(connection: sa.Connection, job_id: int) -> None:
    connection.execute(sightings.update().where(_belongs_to_job(job_id), sightings.c.open).values(open=False))


def shift_sightings(connection: sa.Connection, job_id: int, offset_seconds: float) -> None:
    """Add `offset_seconds` to the times of the job's sightings and of their crops."""
    sighting_ids = sa.select(sightings.c.id).where(_belongs_to_job(job_id))
    shifted_crops = crops.update().where(crops.c.sighting_id.in_(sighting_ids))
    connection.execute(shifted_crops.values(time=crops.c.time + offset_seconds))
    times = {"start": sightings.c.start + offset_seconds, "end": sightings.c.end + offset_seconds}
    row_count = connection.execute(sightings.update().where(_belongs_to_job(job_id)).values(times)).rowcount
    change_log.append_change(connection, "sightings_stored", [row_count])


def _select_keys(job_id: int) -> sa.Select[str]:
    return sa.select(job_sightings.c.key).where(job_sightings.c.job_id == job_id)


def _belongs_to_job(job_id: int) -> sa.ColumnElement[bool]:
    return sightings.c.key.in_(_select_keys(job_id))
