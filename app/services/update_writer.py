"""Writes live cameras' sighting updates to the gallery, and isolates an update that cannot be stored."""

import logging
import threading
import time
from collections.abc import Iterable, Sequence

from gallery.db.database import UNAVAILABLE_ERRORS
from runtime.common.errors import BusyError
from runtime.common.failure_log import FailureLog
from runtime.common.records import SightingUpdate
from tracking.association.associator import IdentityAssociator
from tracking.engines.base import buffer_updates

log = logging.getLogger(__name__)

TRANSIENT_ERRORS = (*UNAVAILABLE_ERRORS, BusyError, OSError)  # caused by the database's state, not by an update
MAX_RETRIES_PER_FLUSH = 10
RETRY_TIMEOUT_SECONDS = 300  # after which a rejected update is discarded
FAILURE_TIMEOUT_SECONDS = 3  # from a rejection with no later success, until the camera counts as failing


class UpdateWriter:
    """`add_updates` may be called from any thread; calls of the other methods must not overlap."""

    def __init__(self, associator: IdentityAssociator) -> None:
        self._associator = associator
        self._lock = threading.Lock()
        self._pending_updates: dict[str, SightingUpdate] = {}
        self._rejection_times: dict[str, float] = {}  # of the first rejection, by key, in order of the next retry
        self._camera_failures: dict[str, tuple[float, str]] = {}  # start time and exception type, by camera
        self._failure_log = FailureLog(log)

    @property
    def pending_count(self) -> int:
        return len(self._pending_updates)

    def add_updates(self, updates: Iterable[SightingUpdate]) -> None:
        with self._lock:
            buffer_updates(self._pending_updates, updates)

    def flush_updates(self) -> None:
        """Store the pending updates. One of `TRANSIENT_ERRORS` propagates, and leaves the rest for the next call."""
        with self._lock:
            pending = dict(self._pending_updates)
        self._rejection_times = {key: since for key, since in self._rejection_times.items() if key in pending}
        retry_keys = list(self._rejection_times)[:MAX_RETRIES_PER_FLUSH]
        self._store_batch([update for key, update in pending.items() if key not in self._rejection_times])
        for key in retry_keys:
            self._store_batch([pending[key]])
        cameras = {pending[key].camera for key in self._rejection_times}
        self._camera_failures = {name: failure for name, failure in self._camera_failures.items() if name in cameras}

    def get_camera_failures(self) -> dict[str, str]:
        """Return the exception type for each camera that has had an update rejected, and none stored since."""
        now = time.monotonic()
        return {
            camera: error_type
            for camera, (since, error_type) in self._camera_failures.items()
            if now - since >= FAILURE_TIMEOUT_SECONDS
        }

    def _store_batch(self, updates: Sequence[SightingUpdate]) -> None:
        """Store `updates` in a single transaction, and bisect them if it fails."""
        if not updates:
            return
        try:
            self._associator.store_updates(updates)
        except TRANSIENT_ERRORS:
            raise
        except Exception as error:
            if len(updates) == 1:
                self._reject_update(updates[0], error)
                return
        else:
            for update in updates:
                self._remove_update(update)
                self._camera_failures.pop(update.camera, None)
            return
        middle_index = len(updates) // 2
        self._store_batch(updates[:middle_index])
        self._store_batch(updates[middle_index:])

    def _reject_update(self, update: SightingUpdate, error: Exception) -> None:
        now = time.monotonic()
        if update.key not in self._rejection_times:
            # Only the type: a database error's message can hold its statement's parameters.
            self._camera_failures.setdefault(update.camera, (now, type(error).__name__))
        first_time = self._rejection_times.pop(update.key, now)
        self._rejection_times[update.key] = first_time
        self._failure_log.log_exception(
            f"Storing a sighting of camera {update.camera} failed; it is retried for {RETRY_TIMEOUT_SECONDS} s", error
        )
        if now - first_time >= RETRY_TIMEOUT_SECONDS:
            self._remove_update(update)

    def _remove_update(self, update: SightingUpdate) -> None:
        self._rejection_times.pop(update.key, None)
        with self._lock:
            if self._pending_updates.get(update.key) is update:
                del self._pending_updates[update.key]
