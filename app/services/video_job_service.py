"""The queue of uploaded recordings and their files.

A file is kept until its job is done or removed. That of a failed or cancelled job is also deleted when it expires,
or when a person who was seen in it is erased.
"""

import hashlib
import logging
import os
import secrets
import shutil
import threading
import time
from pathlib import Path
from typing import BinaryIO

import sqlalchemy as sa

from app.services.video_job_runner import VideoJobRunner
from gallery.db.database import UNAVAILABLE_ERRORS
from gallery.gallery import Gallery
from gallery.maintenance import retention
from gallery.repositories import audit_log, change_log, jobs
from gallery.repositories.jobs import Job
from gallery.repositories.people.references import invalidate_references
from runtime.common.errors import BusyError, ConflictError, UserError
from runtime.common.periodic_task import PeriodicTask
from tracking.association.associator import IdentityAssociator
from tracking.pipeline.model_bundle import ModelBundle
from tracking.video.file_source import check_video_file

log = logging.getLogger(__name__)

MAX_QUEUED_FILES = 100  # including those of failed and cancelled jobs
POLL_INTERVAL_SECONDS = 5
COPY_BUFFER_BYTES = 2**20
ERASED_FILE_MESSAGE = "its file was deleted, because it shows a person who was erased"


class VideoJobService:
    """Runs the queued jobs in a background thread until `close`. `actor` is the key name for the audit log."""

    def __init__(
        self,
        gallery: Gallery,
        associator: IdentityAssociator,
        models: ModelBundle,
        max_fps: float,
        retention_days: float = 0,
    ) -> None:
        """The file of a failed or cancelled job expires `retention_days` after its upload, or never if that is 0."""
        self._gallery = gallery
        self._associator = associator
        self._retention_days = retention_days
        self._upload_directory = gallery.data_directory / "uploads"
        self._files_lock = threading.Lock()  # keeps the cleanup from deleting a file that an upload has just replaced
        self._stop_event = threading.Event()
        self._runner = VideoJobRunner(gallery, associator, models, max_fps, self._stop_event)
        self._recover_uploads()
        self._queue_task = PeriodicTask("recordings", self._run_next_job, POLL_INTERVAL_SECONDS)
        self._queue_task.wake()

    def add_job(self, video: BinaryIO, name: str, camera: str, start: float, actor: str) -> Job:
        """Queue `video`, whose first frame is at `start`, in UTC seconds. `name` identifies it in error messages.

        If `camera` already has a job for the same file, that job is moved to `start` and returned.
        """
        if len(self._list_file_names()) >= MAX_QUEUED_FILES:
            raise BusyError(f"{MAX_QUEUED_FILES} recordings are unfinished; wait for them, or remove those that failed")
        video_size = video.seek(0, os.SEEK_END)
        self._gallery.disk.check_space(video_size)
        video.seek(0)
        self._upload_directory.mkdir(0o700, exist_ok=True)
        path = self._upload_directory / f"{secrets.token_hex(16)}.part"
        try:
            with path.open("wb") as file:
                shutil.copyfileobj(video, file, COPY_BUFFER_BYTES)
                file.flush()
                os.fsync(file.fileno())
            total_frames = _check_upload(path, name)
            digest = _compute_digest(path)
            with self._files_lock:
                with self._gallery.write_transaction() as connection:
                    audit_log.record_action(connection, actor, "upload", subject=camera)
                    if existing_job := jobs.find_upload(connection, camera, digest):
                        job = self._reuse_job(connection, existing_job, path.stem, start, actor)
                    else:
                        job = jobs.create_job(connection, path.stem, camera, start, total_frames, digest)
                if job.state != "done" and not self._has_file(job):
                    path.replace(self._upload_directory / job.file)
        finally:
            path.unlink(missing_ok=True)
        self._queue_task.wake()
        return job

    def cancel_job(self, job_id: int, actor: str) -> Job:
        """Stop the analysis. The file and the sightings so far are kept."""
        with self._gallery.write_transaction() as connection:
            job = jobs.get_job(connection, job_id)
            if job.state not in (*jobs.ACTIVE_STATES, "cancelled"):
                raise ConflictError(f"job {job_id} cannot be cancelled, since its state is '{job.state}'")
            jobs.update_job(connection, job_id, state="cancelled")
            jobs.close_sightings(connection, job_id)
            audit_log.record_action(connection, actor, "cancel_recording", subject=job.camera)
            return jobs.get_job(connection, job_id)

    def retry_job(self, job_id: int, actor: str) -> Job:
        """Queue a failed or cancelled job, which resumes from its checkpoint."""
        with self._gallery.write_transaction() as connection:
            job = jobs.get_job(connection, job_id)
            if job.state == "done":
                raise ConflictError(f"job {job_id} cannot be retried, since its state is 'done'")
            if job.state in jobs.RESUMABLE_STATES:
                if not job.is_retryable or not (self._gallery.is_postgresql or self._has_file(job)):
                    raise ConflictError(f"the file of job {job_id} is no longer stored; upload it again", "no_file")
                if jobs.has_erased_sightings(connection, job_id):
                    raise ConflictError(f"job {job_id} cannot be retried: {ERASED_FILE_MESSAGE}", "no_file")
                jobs.update_job(connection, job_id, state="queued", message=None)
                audit_log.record_action(connection, actor, "retry_recording", subject=job.camera)
            job = jobs.get_job(connection, job_id)
        self._queue_task.wake()
        return job

    def retime_job(self, job_id: int, start: float, actor: str) -> Job:
        """Move the recording and its sightings, so that its first frame is at `start`."""
        with self._gallery.write_transaction() as connection:
            job = jobs.get_job(connection, job_id)
            _check_sightings_known(job)
            self._set_start(connection, job, start, actor)
            return jobs.get_job(connection, job_id)

    def remove_job(self, job_id: int, actor: str) -> None:
        """Delete the job with its file and its sightings."""
        with self._gallery.write_transaction(erasing=True) as connection:
            job = jobs.get_job(connection, job_id)
            _check_sightings_known(job)
            if held_count := jobs.count_held_sightings(connection, job_id):
                raise ConflictError(f"job {job_id} has sightings on hold ({held_count}); release them first", "held")
            sighting_ids = jobs.list_sighting_ids(connection, job_id)
            for offset in range(0, len(sighting_ids), retention.BATCH_SIZE):
                retention.delete_sightings(connection, sighting_ids[offset : offset + retention.BATCH_SIZE])
            invalidate_references(connection)
            jobs.mark_removed(connection, job_id)
            change_log.append_change(connection, "recording_removed", [job_id])
            audit_log.record_action(connection, actor, "remove_recording", subject=job.camera)
            self._associator.invalidate_site_model()
        try:
            if self._has_file(job):
                (self._upload_directory / job.file).unlink()
        except OSError:  # such as while it is being decoded on Windows; the cleanup deletes it afterwards
            self._queue_task.wake()

    def delete_erased_files(self) -> None:
        """Call after an erasure. If the deletion fails, the background thread retries it."""
        try:
            self._delete_obsolete_files()
        except (*UNAVAILABLE_ERRORS, OSError):
            self._queue_task.wake()

    def close(self) -> None:
        self._stop_event.set()
        self._queue_task.stop()

    def _reuse_job(self, connection: sa.Connection, job: Job, file_name: str, start: float, actor: str) -> Job:
        """Apply a repeated upload to `job`, and queue the job unless all its results are stored."""
        self._set_start(connection, job, start, actor)
        if job.state in jobs.RESUMABLE_STATES:
            jobs.update_job(connection, job.id, state="queued", message=None, file=job.file or file_name)
        elif job.state == "done" and not jobs.has_complete_results(connection, job.id):
            jobs.update_job(connection, job.id, state="queued", message=None, frames=0)
        return jobs.get_job(connection, job.id)

    def _set_start(self, connection: sa.Connection, job: Job, start: float, actor: str) -> None:
        if start == job.start:
            return
        jobs.update_job(connection, job.id, start=start, analysis_start=job.time_origin)
        jobs.shift_sightings(connection, job.id, start - job.start)
        invalidate_references(connection)
        self._associator.reassociate_sightings(connection, jobs.list_sighting_ids(connection, job.id))
        audit_log.record_action(connection, actor, "retime_recording", subject=job.camera)

    def _has_file(self, job: Job) -> bool:
        return (self._upload_directory / job.file).is_file()

    def _list_file_names(self) -> list[str]:
        """Return the names of all complete uploads, including those that may belong to another database's jobs."""
        return [path.name for path in self._upload_directory.glob("*") if not path.suffix]

    def _recover_uploads(self) -> None:
        """Complete or delete interrupted uploads, and add the digest to jobs that an earlier version queued."""
        with self._gallery.read_transaction() as connection:
            incomplete_jobs = jobs.list_unfinished_jobs(connection) + jobs.list_retryable_jobs(connection)
        expected_names = {job.file for job in incomplete_jobs}
        for path in self._upload_directory.glob("*.part"):
            if path.stem in expected_names:
                path.replace(path.with_suffix(""))
            else:
                path.unlink()
        for job in incomplete_jobs:
            if self._has_file(job) and job.digest is None:
                self._update_job(job, digest=_compute_digest(self._upload_directory / job.file))
            elif not self._has_file(job) and not self._gallery.is_postgresql:
                self._update_job(
                    job, state="failed", file="", message="the uploaded file is missing, as after a restore"
                )

    def _delete_obsolete_files(self) -> None:
        with self._files_lock:
            with self._gallery.read_transaction() as connection:
                obsolete_names = jobs.list_obsolete_files(connection, self._list_file_names())
                retryable_jobs = list(filter(self._has_file, jobs.list_retryable_jobs(connection)))
                erased_job_ids = {job.id for job in retryable_jobs if jobs.has_erased_sightings(connection, job.id)}
            for name in obsolete_names:
                (self._upload_directory / name).unlink(missing_ok=True)
            for job in retryable_jobs:
                if job.id not in erased_job_ids and not self._has_expired(job):
                    continue
                message = ERASED_FILE_MESSAGE if job.id in erased_job_ids else job.message
                with self._gallery.write_transaction() as connection:
                    if job in jobs.list_retryable_jobs(connection):
                        (self._upload_directory / job.file).unlink(missing_ok=True)
                        jobs.update_job(connection, job.id, file="", message=message)

    def _has_expired(self, job: Job) -> bool:
        if not self._retention_days or not self._has_file(job):
            return False
        age_seconds = time.time() - (self._upload_directory / job.file).stat().st_mtime
        return age_seconds > self._retention_days * retention.SECONDS_PER_DAY

    def _run_next_job(self) -> bool:
        """Return whether there was a job to run."""
        self._delete_obsolete_files()
        with self._gallery.read_transaction() as connection:
            job = next(filter(self._has_file, jobs.list_unfinished_jobs(connection)), None)
        if job is None:
            return False
        path = self._upload_directory / job.file
        try:
            self._runner.run_job(job.id, path)
        except (*UNAVAILABLE_ERRORS, BusyError):
            raise  # the job stays queued until the database is available again
        except UserError as error:
            self._runner.fail_job(job.id, str(error).replace(str(path), "the upload"))
        except Exception:
            log.exception("Job %d failed", job.id)
            self._runner.fail_job(job.id, "an internal error; see the log")
        self._delete_obsolete_files()
        return True

    def _update_job(self, job: Job, **fields: object) -> None:
        with self._gallery.write_transaction() as connection:
            jobs.update_job(connection, job.id, **fields)


def _check_upload(path: Path, upload_name: str) -> int | None:
    """Return the frame count in the header of the video file at `path`, if any. Raise UserError if it is invalid."""
    try:
        return check_video_file(path) or None
    except UserError as error:
        raise UserError(str(error).replace(str(path), upload_name), "not_a_video") from None


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_sightings_known(job: Job) -> None:
    if job.digest is None and job.frames:
        raise ConflictError(
            f"job {job.id} ran in an earlier version, which did not record which sightings it produced; "
            "upload its file again with the same camera and start, and use the new job"
        )
