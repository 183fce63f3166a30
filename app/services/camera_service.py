"""Lists, adds, updates and removes cameras. `ingest_loop` runs them."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from app.services.ingest_loop import IngestLoop
from app.services.update_writer import TRANSIENT_ERRORS
from gallery.db.versions import check_version, compute_version
from gallery.gallery import Gallery
from gallery.repositories import audit_log, cameras
from runtime.common.errors import BusyError, ConflictError, UserError
from runtime.common.records import Camera
from tracking.association.associator import IdentityAssociator
from tracking.engines.base import Engine, PreviewFrame
from tracking.video.rtsp_source import check_stream
from tracking.video.rtsp_url import normalize_camera_url
from tracking.video.stream_reader import CameraHealth

MAX_CAMERAS = 2000
MAX_CONCURRENT_CHECKS = 16  # of new URLs, each of which can block a thread for seconds


@dataclass(frozen=True)
class CameraStatus:
    camera: Camera
    health: CameraHealth


def compute_areas_version(camera: Camera) -> str:
    """Return the version of the camera's ignore regions, against which a conditional update is checked."""
    return compute_version(camera.ignore_regions)


class CameraService:
    """Runs the stored cameras on `engine` until `close`. `actor` is the key name for the audit log."""

    def __init__(self, gallery: Gallery, associator: IdentityAssociator, engine: Engine) -> None:
        self._gallery = gallery
        self._engine = engine
        self._check_semaphore = threading.Semaphore(MAX_CONCURRENT_CHECKS)
        self._ingest_loop = IngestLoop(gallery, associator, engine)

    def list_statuses(self) -> list[CameraStatus]:
        with self._gallery.read_transaction() as connection:
            return self._build_statuses(connection, cameras.list_cameras(connection))

    def get_status(self, name: str) -> CameraStatus:
        with self._gallery.read_transaction() as connection:
            return self._build_status(connection, cameras.get_camera(connection, name))

    def get_failure(self) -> str | None:
        """Return why no connected camera yields sightings, or None. It neither blocks nor names a camera."""
        health = self._ingest_loop.get_local_health()
        if any(camera_health.state == "live" for camera_health in health.values()):
            return None
        causes = {camera_health.cause for camera_health in health.values()}
        if "analysis" in causes:
            return "the analysis of frames fails on every connected camera"
        if "worker" in causes:
            return "no worker of the cluster is running a camera"
        if "storage" in causes:
            return "storing sightings fails on every connected camera"
        return None

    def get_preview(self, name: str) -> PreviewFrame:
        health = self.get_status(name).health
        if health.state == "live" and not self._ingest_loop.is_leader:
            raise BusyError("live views come from the process that runs the cameras, which is another", "elsewhere")
        if preview := self._engine.get_preview(name):
            return preview
        raise ConflictError(f"the camera '{name}' has no preview image: {health.reason or health.state}", "no_picture")

    def add_camera(self, camera: Camera, actor: str) -> CameraStatus:
        """Store `camera` once its stream has responded. The stream of a paused camera is not checked."""
        with self._gallery.read_transaction() as connection:
            _check_new_camera(connection, camera.name)
        camera = replace(camera, url=self._validate_url(camera.url, camera.paused))
        with self._gallery.write_transaction() as connection:
            _check_new_camera(connection, camera.name)
            cameras.save_camera(connection, camera)
            audit_log.record_action(connection, actor, "add_camera", subject=camera.name)
            status = self._build_status(connection, camera)
        return self._apply_change(status)

    def update_camera(self, name: str, actor: str, expected_version: str | None = None, **fields: Any) -> CameraStatus:
        """Replace `fields` of the `Camera` record. With `expected_version`, refuse if its ignore regions changed."""
        if "url" in fields:
            is_paused = fields.get("paused", self.get_status(name).camera.paused)
            fields["url"] = self._validate_url(fields["url"], is_paused)
        with self._gallery.write_transaction(erasing="url" in fields) as connection:
            camera = cameras.get_camera(connection, name)
            check_version(expected_version, compute_areas_version(camera), f"the list of areas of camera '{name}'")
            updated_camera = replace(camera, **fields)
            cameras.save_camera(connection, updated_camera)
            audit_log.record_action(connection, actor, "change_camera", subject=name)
            status = self._build_status(connection, updated_camera)
        return self._apply_change(status)

    def remove_camera(self, name: str, actor: str) -> None:
        with self._gallery.write_transaction(erasing=True) as connection:
            cameras.delete_camera(connection, cameras.get_camera(connection, name).name)
            audit_log.record_action(connection, actor, "remove_camera", subject=name)
        with suppress(*TRANSIENT_ERRORS):  # the removal is committed, and the loop's next iteration applies it
            self._ingest_loop.sync_engine()

    def close(self) -> None:
        self._ingest_loop.close()

    def _build_statuses(self, connection: sa.Connection, stored_cameras: Sequence[Camera]) -> list[CameraStatus]:
        health = self._ingest_loop.get_leader_health(connection)
        statuses = []
        for camera in stored_cameras:
            reported_health = health.get(camera.name, CameraHealth("connecting"))
            statuses.append(CameraStatus(camera, CameraHealth("paused") if camera.paused else reported_health))
        return statuses

    def _build_status(self, connection: sa.Connection, camera: Camera) -> CameraStatus:
        return self._build_statuses(connection, [camera])[0]

    def _apply_change(self, committed_status: CameraStatus) -> CameraStatus:
        """Pass a committed change to the engine. If the database fails now, the ingest loop applies it later."""
        try:
            self._ingest_loop.sync_engine()
            with self._gallery.read_transaction() as connection:
                return self._build_status(connection, committed_status.camera)
        except TRANSIENT_ERRORS:
            return committed_status

    def _validate_url(self, url: str, is_paused: bool) -> str:
        """Return the normalized `url`, after connecting to it unless `is_paused`."""
        url = normalize_camera_url(url)
        if is_paused:
            return url
        if not self._check_semaphore.acquire(blocking=False):
            raise BusyError(f"{MAX_CONCURRENT_CHECKS} cameras are being tried already; try again in a moment")
        try:
            check_stream(url)
        finally:
            self._check_semaphore.release()
        return url


def _check_new_camera(connection: sa.Connection, name: str) -> None:
    """Raise if `name` is in use, or if the gallery already has MAX_CAMERAS."""
    names = [camera.name for camera in cameras.list_cameras(connection)]
    if name in names:
        raise ConflictError(f"there already is a camera '{name}'")
    if len(names) >= MAX_CAMERAS:
        raise UserError(f"a gallery may have at most {MAX_CAMERAS} cameras", "too_many")
