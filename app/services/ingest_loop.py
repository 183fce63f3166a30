"""The loop that passes the stored cameras to an engine, stores its updates, and publishes the cameras' health."""

import json
import logging
import threading
import time
from collections.abc import Mapping

import sqlalchemy as sa

from app.services.update_writer import TRANSIENT_ERRORS, UpdateWriter
from gallery.gallery import Gallery
from gallery.repositories import cameras, change_log
from gallery.repositories.metadata import get_metadata_value, set_metadata_value
from gallery.repositories.people import sightings
from runtime.common.periodic_task import PeriodicTask
from tracking.association.associator import IdentityAssociator
from tracking.engines.base import Engine
from tracking.video.frame_clock import FRAME_CLOCK
from tracking.video.stream_reader import CameraHealth, FailureCause

log = logging.getLogger(__name__)

FLUSH_INTERVAL_SECONDS = 1
STALE_TIMEOUT_SECONDS = 30  # without an update, after which a sighting is closed and published health is ignored
HEARTBEAT_TIMEOUT_SECONDS = 15  # without progress, after which the loop's thread counts as hung
HEALTH_METADATA_KEY = "camera_health"  # under which the leader process publishes health to the other processes


class IngestLoop:
    """Runs until `close`. Only the leader process runs cameras. Any thread may call the public methods."""

    def __init__(self, gallery: Gallery, associator: IdentityAssociator, engine: Engine) -> None:
        self.is_leader = False
        self._gallery = gallery
        self._engine = engine
        self._engine_lock = threading.Lock()
        self._writer = UpdateWriter(associator)
        self._engine_health: dict[str, CameraHealth] = {}

        # Only the loop's thread writes these.
        self._storage_failures: dict[str, str] = {}  # the exception type, by camera
        self._published_causes: dict[str, set[FailureCause | None]] = {}  # of each offline camera's current outage
        self._heartbeat_time = time.monotonic()
        self._last_sweep_time = time.monotonic()

        self.sync_engine()
        self._task = PeriodicTask("cameras", self._run_iteration, FLUSH_INTERVAL_SECONDS)

    def sync_engine(self) -> None:
        """Pass the stored cameras to the engine, and fetch its updates and its health."""
        with self._engine_lock:
            with self._gallery.read_transaction() as connection:
                enabled_cameras = [camera for camera in cameras.list_cameras(connection) if not camera.paused]
                locked_names = cameras.list_locked_names(connection) & {camera.name for camera in enabled_cameras}
            usable_cameras = [camera for camera in enabled_cameras if camera.name not in locked_names]
            self.is_leader = self._gallery.try_acquire_leadership()
            self._engine.set_cameras(usable_cameras if self.is_leader else [])
            self._writer.add_updates(self._engine.drain_updates())
            locked_health = CameraHealth("offline", cameras.LOCKED_REASON, cause="stream")
            self._engine_health = self._engine.get_health() | dict.fromkeys(locked_names, locked_health)

    def get_local_health(self) -> dict[str, CameraHealth]:
        """Return the health of this process's cameras, without blocking.

        A camera whose sightings cannot be stored is offline, even if the engine reports it as live.
        """
        reasons = {name: f"storing its sightings fails with {error}" for name, error in self._storage_failures.items()}
        health = dict(self._engine_health)
        if time.monotonic() - self._heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS:
            reason = f"storing its sightings has not responded for over {HEARTBEAT_TIMEOUT_SECONDS} s"
            reasons = dict.fromkeys(health, reason)
        for name, camera_health in health.items():
            if camera_health.state == "live" and name in reasons:
                health[name] = CameraHealth("offline", reasons[name], cause="storage")
        return health

    def get_leader_health(self, connection: sa.Connection) -> dict[str, CameraHealth]:
        """Return the cameras' health as the leader process knows it, whichever process that is."""
        if self.is_leader:
            return self.get_local_health()
        publish_time, fields_by_camera = json.loads(get_metadata_value(connection, HEALTH_METADATA_KEY) or "[0, {}]")
        if time.time() - publish_time >= STALE_TIMEOUT_SECONDS:
            return {}
        return {name: CameraHealth(**fields) for name, fields in fields_by_camera.items()}

    def close(self) -> None:
        """Stop the loop and the engine, and store the remaining updates."""
        self._task.stop()
        self._writer.add_updates(self._engine.close())
        try:
            self._writer.flush_updates()
        except TRANSIENT_ERRORS as error:
            log.error("The store failed: %s", getattr(error, "orig", error))
        if self._writer.pending_count:
            log.error("The last %d sightings could not be stored", self._writer.pending_count)

    def _run_iteration(self) -> None:
        """A step that fails is retried by the next iteration."""
        self.sync_engine()
        self._heartbeat_time = time.monotonic()
        self._writer.flush_updates()
        self._heartbeat_time = time.monotonic()
        self._storage_failures = self._writer.get_camera_failures()
        if self.is_leader:
            self._publish_health(self.get_local_health())

    def _publish_health(self, health: Mapping[str, CameraHealth]) -> None:
        """Publish an event for each new cause of an outage and for the end of an outage, and close stale sightings."""
        published_causes = {name: causes for name, causes in self._published_causes.items() if name in health}
        new_outages = {
            name: camera_health
            for name, camera_health in health.items()
            if camera_health.state == "offline" and camera_health.cause not in published_causes.get(name, ())
        }
        recovered_names = [name for name in published_causes if health[name].state == "live"]
        is_sweep_due = time.monotonic() - self._last_sweep_time > STALE_TIMEOUT_SECONDS / 3
        if new_outages or recovered_names or is_sweep_due or self._gallery.is_postgresql:
            with self._gallery.write_transaction() as connection:
                outage_events = [_describe_outage(name, camera_health) for name, camera_health in new_outages.items()]
                change_log.publish_events(connection, "camera_offline", outage_events)
                change_log.publish_events(connection, "camera_online", [{"camera": name} for name in recovered_names])
                if self._gallery.is_postgresql:
                    set_metadata_value(connection, HEALTH_METADATA_KEY, json.dumps([time.time(), health], default=vars))
                if is_sweep_due:
                    sightings.close_open_sightings(connection, FRAME_CLOCK.get_time() - STALE_TIMEOUT_SECONDS)
                    self._last_sweep_time = time.monotonic()
        for name, camera_health in new_outages.items():
            published_causes.setdefault(name, set()).add(camera_health.cause)
            if camera_health.cause in ("analysis", "storage"):  # readers and the cluster engine log the other causes
                log.warning("Camera %s is offline: %s", name, camera_health.reason)
        for name in recovered_names:
            del published_causes[name]
        self._published_causes = published_causes


def _describe_outage(name: str, health: CameraHealth) -> change_log.EventDetails:
    return {"camera": name, "cause": health.cause or "", "reason": health.reason or ""}
