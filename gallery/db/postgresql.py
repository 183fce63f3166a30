"""Connections to PostgreSQL: timeouts that detect a dead peer, the write lock, and commits with a known outcome."""

import secrets
import time
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from gallery.db.schema import commit_markers
from runtime.common.errors import BusyError, MissingExtraError, UserError

# The keys of the advisory locks.
WRITE_LOCK_ID = 0x63726F7373
LEADER_LOCK_ID = 0x63726F7374
PRESENCE_LOCK_ID = 0x63726F7375  # held in shared mode by every process that has the gallery open
# The server ends a leader's session, or a write transaction, that is silent for this long, which releases its lock.
SILENCE_TIMEOUT_SECONDS = 30.0
LOCK_TIMEOUT_SECONDS = 60
POOL_TIMEOUT_SECONDS = 30
OUTCOME_TIMEOUT_SECONDS = 30.0
OUTCOME_POLL_INTERVAL_SECONDS = 0.2
MARKER_LIFETIME_SECONDS = 86_400
# With these, each side drops a connection about 25 s after the other's host stops answering. The default is 2 hours.
CLIENT_OPTIONS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
SERVER_OPTIONS = {
    "tcp_keepalives_idle": "10s",
    "tcp_keepalives_interval": "5s",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "25s",
    "lock_timeout": f"{LOCK_TIMEOUT_SECONDS}s",
}

_UPSERT_MARKER = sa.text(
    """INSERT INTO commit_markers SELECT :writer_id, :sequence, :time WHERE txid_current_if_assigned() IS NOT NULL
    ON CONFLICT (writer_id) DO UPDATE SET sequence = excluded.sequence, time = excluded.time"""
)


def create_engine(url_text: str) -> sa.Engine:
    """Return an engine for a user-supplied URL. Error messages never contain its password."""
    format_error = UserError("the store must be a URL of the form postgresql://user:password@host/database")
    try:
        url = sa.make_url(url_text)
    except (sa.exc.ArgumentError, ValueError):
        raise format_error from None
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise format_error
    if "@" in f"{url.host}{url.database}":  # otherwise errors would show a part of the password as the host
        raise UserError("write an @ in the store's password as %40")
    client_options = {name: value for name, value in CLIENT_OPTIONS.items() if name not in url.query}
    try:
        engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            hide_parameters=True,
            isolation_level="REPEATABLE READ",
            pool_pre_ping=True,
            pool_timeout=POOL_TIMEOUT_SECONDS,
            connect_args={**client_options, "client_encoding": "utf8"},
        )
    except ImportError:
        raise MissingExtraError("a PostgreSQL store", "postgres") from None

    @sa.event.listens_for(engine, "connect")
    def set_server_options(connection: Any, _: Any) -> None:
        connection.execute(";".join(f"SET {name} = '{value}'" for name, value in SERVER_OPTIONS.items()))
        connection.commit()

    return engine


def acquire_write_lock(connection: sa.Connection) -> None:
    """Begin a write transaction. Other writers wait here, so ids and the change log increase in commit order."""
    connection.execution_options(isolation_level="READ COMMITTED")
    timeout = sa.func.set_config("idle_in_transaction_session_timeout", _format_silence_timeout(), True)
    connection.execute(sa.select(timeout, sa.func.pg_advisory_xact_lock(WRITE_LOCK_ID)))


def allow_long_transaction(connection: sa.Connection) -> None:
    """Lift the silence timeout for a write transaction that computes between statements. Keepalives still apply."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")


def try_acquire_leader_lock(session: sa.Connection) -> bool:
    """Return whether it was acquired. If so, `session` must run a statement at least every SILENCE_TIMEOUT_SECONDS."""
    if not session.scalar(sa.select(sa.func.pg_try_advisory_lock(LEADER_LOCK_ID))):
        return False
    # Servers before version 14 lack the setting, and rely on keepalives alone.
    statement = "SELECT set_config(name, :timeout, false) FROM pg_settings WHERE name = 'idle_session_timeout'"
    session.execute(sa.text(statement), {"timeout": _format_silence_timeout()})
    return True


def acquire_presence_lock(session: sa.Connection) -> None:
    """Mark the database as in use until `session` ends."""
    session.execute(sa.select(sa.func.pg_advisory_lock_shared(PRESENCE_LOCK_ID)))


def try_exclude_other_processes(connection: sa.Connection) -> bool:
    """Return whether no other session holds the presence lock. If so, none gets it until the transaction ends."""
    return bool(connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(PRESENCE_LOCK_ID))))


def _format_silence_timeout() -> str:
    return f"{round(SILENCE_TIMEOUT_SECONDS * 1000)}ms"


class Committer:
    """Commits one process's write transactions, one at a time.

    If the connection fails during COMMIT, the transaction may or may not be stored. Each one therefore writes its
    sequence number to `commit_markers`, and that row shows the outcome after reconnecting.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._writer_id = secrets.token_hex(16)
        self._sequence = 0

    def commit_transaction(self, connection: sa.Connection) -> None:
        """Return if the transaction is stored. Otherwise raise a database error, or OutcomeUnknownError."""
        self._sequence += 1
        marker = {"writer_id": self._writer_id, "sequence": self._sequence, "time": time.time()}
        has_changes = connection.execute(_UPSERT_MARKER, marker).rowcount > 0
        try:
            connection.commit()
        except sa.exc.DBAPIError:
            if not has_changes or not self._wait_for_outcome():
                raise

    def _wait_for_outcome(self) -> bool:
        query = sa.select(commit_markers.c.sequence).where(commit_markers.c.writer_id == self._writer_id)
        deadline = time.monotonic() + OUTCOME_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(sa.exc.DBAPIError, sa.exc.TimeoutError), self._engine.connect() as connection:
                acquire_write_lock(connection)  # waits until the interrupted transaction has ended
                return bool(connection.scalar(query) == self._sequence)
            time.sleep(OUTCOME_POLL_INTERVAL_SECONDS)
        raise OutcomeUnknownError


class OutcomeUnknownError(BusyError):
    code = "outcome_unknown"

    def __init__(self) -> None:
        super().__init__("the store went down during the commit, so the change may be stored; check before retrying")


def delete_stale_markers(connection: sa.Connection, now: float) -> None:
    connection.execute(commit_markers.delete().where(commit_markers.c.time < now - MARKER_LIFETIME_SECONDS))
