"""Leader election among the processes that share a PostgreSQL database, with session-level advisory locks."""

import threading

import sqlalchemy as sa

from gallery.db import postgresql
from gallery.db.database import Database


class LeaderElection:
    """Keeps a session that holds the shared presence lock and, in at most one process, the leader lock.

    The server releases both when the session ends. With SQLite, the only process is always the leader.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._session: sa.Connection | None = None
        self._is_leader = False
        self._lock = threading.Lock()

    def register_process(self) -> None:
        """Acquire the presence lock, which tells other processes that this process uses the database."""
        with self._lock:
            self._ensure_session()

    def is_only_process(self) -> bool:
        """Return whether no other process is registered."""
        with self._lock:
            return postgresql.try_exclude_other_processes(self._ensure_session())

    def try_acquire_leadership(self) -> bool:
        """Return whether this process is the leader, acquiring the leader lock if it is free."""
        if not self._database.is_postgresql:
            return True
        with self._lock:
            try:
                if self._is_leader:
                    self._ensure_session().execute(sa.select(1))
                else:
                    self._is_leader = postgresql.try_acquire_leader_lock(self._ensure_session())
            except sa.exc.DBAPIError:
                self.close()
            return self._is_leader

    def send_heartbeat(self) -> None:
        """Keep the server from ending a leader's idle session. Does nothing in other processes."""
        if self._is_leader:
            self.try_acquire_leadership()

    def close(self) -> None:
        """End the session, which releases its locks."""
        if self._session:
            self._session.close()
        self._session = None
        self._is_leader = False

    def _ensure_session(self) -> sa.Connection:
        if self._session is None:
            self._session = self._database.open_session()
            postgresql.acquire_presence_lock(self._session)
        return self._session
