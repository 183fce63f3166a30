"""Deliver events to a sink in order and at least once. Each sink has a thread and a position in the change log."""

import logging
import time
from collections.abc import Collection
from typing import Protocol

import sqlalchemy as sa

from app.notifications.events import GAP_KIND, read_events
from gallery.gallery import Gallery
from gallery.records import Event
from runtime.common.periodic_task import PeriodicTask

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.25
DELIVERY_TIMEOUT_SECONDS = 10
STOP_TIMEOUT_SECONDS = 0.2
MIN_RETRY_DELAY_SECONDS = 1
MAX_RETRY_DELAY_SECONDS = 60
MAX_BACKOFF_EXPONENT = 9
MAX_REJECTIONS = 3  # After this many, the event is skipped.
MAX_BATCH_AGE_SECONDS = 1  # An older batch is read again, since a name in it may have been erased.
MAX_UNSAVED_POSITIONS = 1000  # The position is saved at least this often, even if no event matches the sink's kinds.


class DeliveryError(Exception):
    def __init__(self, cause: str, is_rejection: bool = False) -> None:
        """`is_rejection` means that the receiver rejects this event only, and might accept the next."""
        super().__init__(cause)
        self.is_rejection = is_rejection


class EventSink(Protocol):
    """A destination for events, with its stored delivery state. Empty `kinds` means all kinds."""

    label: str
    kinds: Collection[str]

    def get_position(self, connection: sa.Connection) -> int:
        """Return the id of the last event that was delivered or skipped."""

    def get_failure(self, connection: sa.Connection) -> str | None:
        """Return the cause of the last failed delivery, or None if a later delivery succeeded."""

    def save_state(self, connection: sa.Connection, position: int, failure: str | None, skipped_count: int) -> None:
        """`skipped_count` counts the events that were skipped since the previous call."""

    def send_event(self, event: Event) -> None:
        """Raise DeliveryError unless the receiver has acknowledged `event`."""

    def close(self) -> None: ...


class EventDispatcher:
    """Polls the change log and sends its events to `sink`, with exponential backoff after a failure."""

    def __init__(self, gallery: Gallery, sink: EventSink) -> None:
        self._gallery = gallery
        self._sink = sink
        self._is_closed = False
        self._failure_count = 0
        self._rejection_count = 0
        self._next_attempt_time = 0.0
        self._unsaved_skip_count = 0
        with gallery.read_transaction() as connection:
            self._position = sink.get_position(connection)
            self._failure = sink.get_failure(connection)  # Only a successful delivery clears it.
        self._saved_position = self._position
        self._task = PeriodicTask(sink.label, self._deliver_batch, POLL_INTERVAL_SECONDS)

    def close(self) -> None:
        self._is_closed = True
        self._task.stop(STOP_TIMEOUT_SECONDS)
        self._sink.close()

    def _deliver_batch(self) -> bool:
        """Return whether more events may be pending."""
        if time.monotonic() < self._next_attempt_time:
            return False
        read_time = time.monotonic()
        events, end_position = read_events(self._gallery, self._position, self._sink.kinds)
        for event in events:
            if self._is_closed or time.monotonic() - read_time > MAX_BATCH_AGE_SECONDS:
                break
            if not self._attempt_delivery(event):
                break
            self._position = event.id
        else:
            self._position = end_position
        has_progress = (
            events or self._unsaved_skip_count or self._position - self._saved_position > MAX_UNSAVED_POSITIONS
        )
        if has_progress and not self._is_closed:
            with self._gallery.write_transaction() as connection:
                self._sink.save_state(connection, self._position, self._failure, self._unsaved_skip_count)
            self._saved_position = self._position
            self._unsaved_skip_count = 0
        return bool(events)

    def _attempt_delivery(self, event: Event) -> bool:
        """Return True if `event` was delivered or skipped, and False if a retry has been scheduled."""
        try:
            self._sink.send_event(event)
        except DeliveryError as error:
            self._failure = str(error)
            self._rejection_count += error.is_rejection
            if self._rejection_count < MAX_REJECTIONS:
                if not self._failure_count:
                    log.warning("Delivery to %s failed and will be retried: %s", self._sink.label, error)
                self._schedule_retry()
                return False
            log.warning("Event %d is skipped for %s: %s", event.id, self._sink.label, error)
            self._unsaved_skip_count += 1
        else:
            self._failure = None
            if event.kind == GAP_KIND:
                log.error("Events up to %d were trimmed before delivery to %s", event.id, self._sink.label)
                self._unsaved_skip_count += 1
        self._failure_count = 0
        self._rejection_count = 0
        return True

    def _schedule_retry(self) -> None:
        backoff_factor = 2 ** min(self._failure_count, MAX_BACKOFF_EXPONENT)
        delay_seconds = min(MIN_RETRY_DELAY_SECONDS * backoff_factor, MAX_RETRY_DELAY_SECONDS)
        self._next_attempt_time = time.monotonic() + delay_seconds
        self._failure_count += 1
