"""Analyzes an uploaded video file, starting from its checkpoint."""

import threading
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import sqlalchemy as sa

from gallery.gallery import Gallery
from gallery.repositories import cameras, jobs
from gallery.repositories.jobs import Job
from gallery.repositories.people import sightings
from runtime.common.errors import NotFoundError
from runtime.common.records import SightingUpdate
from tracking.association.associator import IdentityAssociator
from tracking.engines.checkpoints import WARM_UP_SECONDS, Checkpoint, StoredSighting, TrackStitcher
from tracking.engines.offline import process_sources
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.pipeline import Pipeline
from tracking.video.file_source import check_video_file
from tracking.video.source_discovery import Source

FLUSH_INTERVAL_SECONDS = 5  # of video


class VideoJobRunner:
    """Each chunk's sightings and its checkpoint are stored in a single transaction, which first reads the job again.

    A cancellation, removal or new start time therefore applies from the next chunk on, whichever process made it.
    """

    def __init__(
        self,
        gallery: Gallery,
        associator: IdentityAssociator,
        models: ModelBundle,
        max_fps: float,
        stop_event: threading.Event,
    ) -> None:
        self._gallery = gallery
        self._associator = associator
        self._models = models
        self._max_fps = max_fps
        self._stop_event = stop_event

    def run_job(self, job_id: int, path: Path) -> None:
        """Analyze the file at `path` until the job is done or no longer running, or until `stop_event` is set."""
        with self._gallery.write_transaction() as connection:
            job = _find_job(connection, job_id)
            if job is None or job.state not in jobs.ACTIVE_STATES:
                return
            stored_frame_count = job.frames if job.checkpoint else 0
            jobs.update_job(connection, job.id, state="running", frames=stored_frame_count, message=None)
            ignore_regions = {camera.name: camera.ignore_regions for camera in cameras.list_cameras(connection)}
            checkpoint = Checkpoint(**job.checkpoint or {})
            stitcher = TrackStitcher(checkpoint, _load_sightings(connection, checkpoint))

        check_video_file(path)
        pipeline = Pipeline(self._models)
        pipeline.ignore_regions = {job.camera: ignore_regions.get(job.camera, [])}
        sources = [Source(job.camera, (path,))]
        start_times = {job.camera: job.time_origin}
        resume_time = checkpoint.time - WARM_UP_SECONDS
        frame_count = 0
        warnings = []
        chunks = process_sources(
            pipeline, sources, start_times, self._max_fps, self._stop_event, FLUSH_INTERVAL_SECONDS, resume_time
        )
        with closing(chunks):
            for chunk in chunks:
                if self._stop_event.is_set():
                    return
                frame_count += chunk.frame_count
                warnings = chunk.warnings
                stitcher.add_observations(chunk.camera_results[job.camera].observations)
                has_new_frames = chunk.end > checkpoint.time
                transaction = self._gallery.write_transaction() if has_new_frames else self._gallery.read_transaction()
                with transaction as connection:
                    if not (current_job := _find_running_job(connection, job.id, stored_frame_count)):
                        return
                    if has_new_frames:
                        self._store_updates(connection, current_job, stitcher.translate_updates(chunk.updates))
                        next_checkpoint = asdict(stitcher.create_checkpoint(chunk.end))
                        jobs.update_job(connection, job.id, frames=frame_count, checkpoint=next_checkpoint)
                        stored_frame_count = frame_count

        with self._gallery.write_transaction() as connection:
            if _find_running_job(connection, job.id, stored_frame_count):
                message = "; ".join(warnings).replace(str(path), "the upload") or None
                jobs.close_sightings(connection, job.id)
                jobs.update_job(connection, job.id, state="done", message=message, checkpoint=None)

    def fail_job(self, job_id: int, message: str) -> None:
        """Mark the job as failed with `message`. It keeps its file and its checkpoint."""
        with self._gallery.write_transaction() as connection:
            job = _find_job(connection, job_id)
            if job and job.state in jobs.ACTIVE_STATES:
                jobs.close_sightings(connection, job_id)
                jobs.update_job(connection, job_id, state="failed", message=message)

    def _store_updates(self, connection: sa.Connection, job: Job, updates: list[SightingUpdate]) -> None:
        offset_seconds = job.start - job.time_origin
        jobs.add_sighting_keys(connection, job.id, [update.key for update in updates])
        self._associator.ingest_updates(connection, [_shift_update(update, offset_seconds) for update in updates])


def _find_job(connection: sa.Connection, job_id: int) -> Job | None:
    try:
        return jobs.get_job(connection, job_id)
    except NotFoundError:
        return None


def _find_running_job(connection: sa.Connection, job_id: int, expected_frame_count: int) -> Job | None:
    """Return None also if another process, which received the same file, has advanced the job."""
    job = _find_job(connection, job_id)
    return job if job and job.state == "running" and job.frames == expected_frame_count else None


def _load_sightings(connection: sa.Connection, checkpoint: Checkpoint) -> dict[str, StoredSighting]:
    return {
        key: StoredSighting(sighting, jobs.list_crops(connection, sighting.id))
        for key, sighting in sightings.get_sightings_by_keys(connection, list(checkpoint.tracks)).items()
    }


def _shift_update(update: SightingUpdate, offset_seconds: float) -> SightingUpdate:
    crops = tuple(replace(crop, time=crop.time + offset_seconds) for crop in update.crops)
    return replace(update, start=update.start + offset_seconds, end=update.end + offset_seconds, crops=crops)
