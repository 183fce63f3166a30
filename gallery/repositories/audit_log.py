"""The audit log. Entries hold ids, never a person's name or image, so erasure can leave them unchanged."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

import sqlalchemy as sa

from gallery.db.database import TransactionProvider
from gallery.db.query_filters import apply_pagination
from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import audit
from gallery.records import Page, SightingFilter
from gallery.repositories.people.merge_history import select_equivalent_ids
from runtime.common.errors import BusyError

MAX_PENDING_ENTRIES = 100_000
DEDUPLICATION_WINDOW_SECONDS = 60  # repeated views of a resource by the same actor in this window make one entry


@dataclass(frozen=True)
class AuditEntry:
    id: int
    time: float
    key: str  # the actor: the name of an API key or of a command
    action: str
    identity_id: int | None
    subject: str | None  # a camera, key or webhook


_MAPPER = RecordMapper(AuditEntry, audit)


def record_action(
    connection: sa.Connection, actor: str, action: str, identity_ids: Iterable[int] = (), subject: str | None = None
) -> None:
    """Store an entry per identity, or a single entry if there is none. Call it in the transaction of the change."""
    connection.execute(audit.insert(), _build_rows(actor, action, identity_ids, subject))


class AuditBuffer:
    """Buffers the entries of read requests until `flush_entries`, so that no read waits for a write. Thread-safe."""

    def __init__(self, database: TransactionProvider) -> None:
        self._database = database
        self._buffer_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._pending_rows: list[dict[str, object]] = []
        self._recent_views: set[tuple[object, ...]] = set()
        self._window_start_time = time.monotonic()

    def record_access(
        self, actor: str, action: str, identity_ids: Iterable[int] = (), subject: str | None = None
    ) -> None:
        """Buffer the entries that `record_action` would store. Raise BusyError if the buffer is full."""
        with self._buffer_lock:
            if len(self._pending_rows) > MAX_PENDING_ENTRIES:
                raise BusyError("the audit log cannot be written, so nothing is shown", "store_unavailable")
            if time.monotonic() - self._window_start_time > DEDUPLICATION_WINDOW_SECONDS:
                self._recent_views = set()
                self._window_start_time = time.monotonic()
            for row in _build_rows(actor, action, identity_ids, subject):
                if action == "view":
                    view = actor, row["identity_id"], subject
                    if view in self._recent_views:
                        continue
                    self._recent_views.add(view)
                self._pending_rows.append(row)

    def flush_entries(self) -> None:
        """Store the buffered entries. If that fails, they remain in the buffer."""
        with self._flush_lock:
            if rows := self._pending_rows.copy():
                with self._database.write_transaction() as connection:
                    connection.execute(audit.insert(), rows)
                with self._buffer_lock:
                    del self._pending_rows[: len(rows)]


def list_entries(
    connection: sa.Connection,
    page: Page,
    time_filter: SightingFilter,
    identity_id: int | None = None,
    **column_values: object,
) -> list[AuditEntry]:
    """Return the entries in the time range of `time_filter`, newest first.

    `identity_id` also selects the entries of the ids that were merged with it. Each of `column_values` that is not
    None must equal the column of that name.
    """
    query = _MAPPER.query.filter_by(**{column: value for column, value in column_values.items() if value is not None})
    if identity_id is not None:
        query = query.where(audit.c.identity_id.in_(select_equivalent_ids(connection, identity_id)))
    if time_filter.since is not None:
        query = query.where(audit.c.time >= time_filter.since)
    if time_filter.until is not None:
        query = query.where(audit.c.time <= time_filter.until)
    return _MAPPER.build_records(connection.execute(apply_pagination(query, audit.c.id, page)))


def _build_rows(actor: str, action: str, identity_ids: Iterable[int], subject: str | None) -> list[dict[str, object]]:
    common_values = {"time": time.time(), "key": actor, "action": action, "subject": subject}
    unique_ids = dict.fromkeys(identity_ids)
    return [common_values | {"identity_id": identity_id} for identity_id in unique_ids or [None]]
