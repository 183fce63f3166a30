"""The service's periodic work: the audit log, retention, eviction and event dispatchers."""

import logging
import time
from collections.abc import Callable
from functools import partial

from sqlalchemy.exc import OperationalError

from app.notifications.dispatcher import EventDispatcher, EventSink
from app.notifications.mqtt import MqttSink
from app.notifications.webhooks import WebhookSink
from app.settings import Settings
from gallery.db import postgresql
from gallery.gallery import Gallery
from gallery.maintenance import retention
from gallery.maintenance.eviction import Evictor
from gallery.repositories import webhooks
from gallery.repositories.audit_log import AuditBuffer
from gallery.repositories.people import alerts
from runtime.common.periodic_task import PeriodicTask

log = logging.getLogger(__name__)

AUDIT_INTERVAL_SECONDS = 0.5
DISPATCHER_INTERVAL_SECONDS = 0.5
RETENTION_INTERVAL_SECONDS = 30
EVICTION_INTERVAL_SECONDS = 1
WATCH_EXPIRY_INTERVAL_SECONDS = 5
RETENTION_PAUSE_SECONDS = 0.05  # between batches, so that other writers can take the lock
BYTES_PER_GB = 1e9


class BackgroundTasks:
    """Runs until `close`."""

    def __init__(self, gallery: Gallery, audit_buffer: AuditBuffer, settings: Settings) -> None:
        self._gallery = gallery
        self._audit_buffer = audit_buffer
        self._settings = settings
        self._dispatchers: dict[int | None, EventDispatcher] = {}  # by webhook id; None is the key of MQTT

        max_bytes = settings.max_disk_gb and settings.max_disk_gb * BYTES_PER_GB
        min_free_bytes = None if settings.min_free_gb is None else settings.min_free_gb * BYTES_PER_GB
        limits = retention.RetentionLimits(settings.retention_days, settings.audit_days, max_bytes)
        evictor = Evictor(gallery, min_free_bytes)
        association_window_seconds = settings.reach_hours * 3600
        publish_expired_watches = partial(alerts.publish_expired_watches, gallery, association_window_seconds)
        remove_expired = partial(remove_expired_batch, gallery, limits)

        self._sync_dispatchers()
        retention_task = PeriodicTask("retention", remove_expired, RETENTION_INTERVAL_SECONDS)
        self._tasks = [
            PeriodicTask("audit", audit_buffer.flush_entries, AUDIT_INTERVAL_SECONDS),
            PeriodicTask("deliveries", self._sync_dispatchers, DISPATCHER_INTERVAL_SECONDS),
            PeriodicTask("watch_expiry", publish_expired_watches, WATCH_EXPIRY_INTERVAL_SECONDS),
            PeriodicTask("eviction", evictor.evict_batch, EVICTION_INTERVAL_SECONDS),
            retention_task,
        ]
        retention_task.wake()

    def close(self) -> None:
        for task in self._tasks:
            task.stop()
        for dispatcher in self._dispatchers.values():
            dispatcher.close()
        try:
            self._audit_buffer.flush_entries()
        except OperationalError as error:
            log.error("The last rows of the audit log could not be stored: %s", error.orig)

    def _sync_dispatchers(self) -> None:
        """Run a dispatcher for each webhook and for MQTT in the leader process, and none in any other process."""
        sink_factories: dict[int | None, Callable[[], EventSink]] = {}
        if self._gallery.try_acquire_leadership():
            with self._gallery.read_transaction() as connection:
                for webhook in webhooks.list_webhooks(connection):
                    if not webhook.locked:
                        sink_factories[webhook.id] = partial(WebhookSink, webhook)
            if url := self._settings.mqtt_url:
                sink_factories[None] = partial(MqttSink, url.get_secret_value(), self._settings.mqtt_topic)
        for key in self._dispatchers.keys() - sink_factories.keys():
            self._dispatchers.pop(key).close()
        for key in sink_factories.keys() - self._dispatchers.keys():
            self._dispatchers[key] = EventDispatcher(self._gallery, sink_factories[key]())


def remove_expired_batch(gallery: Gallery, limits: retention.RetentionLimits) -> bool:
    """Delete a batch of the data that exceeds `limits`, and return whether there may be more."""
    if not gallery.try_acquire_leadership():
        return False
    with gallery.write_transaction() as connection:
        now = time.time()
        retention.trim_histories(connection, limits, now)
        postgresql.delete_stale_markers(connection, now)
        expired_ids = retention.list_expired_sightings(connection, limits, now, gallery.database.max_wal_bytes)
        retention.delete_sightings(connection, expired_ids)
    if expired_ids:
        gallery.database.checkpoint_wal(erased=True)
        time.sleep(RETENTION_PAUSE_SECONDS)
    return bool(expired_ids)
