"""A SQLite file or a PostgreSQL database: its transactions, and its migration to the current format."""

import math
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from filelock import FileLock

from gallery.db import postgresql, schema
from gallery.db.disk_space import DiskSpace
from gallery.db.sqlite_secure_erase import SecureEraser
from gallery.encryption.keyring import Keyring
from gallery.repositories.tombstones import TombstoneJournal
from runtime.common.errors import UserError

DATABASE_FILE = "gallery.db"
LOCK_FILE = "gallery.lock"
# The errors of a database that is down, full or overloaded.
UNAVAILABLE_ERRORS = sa.exc.OperationalError, sa.exc.TimeoutError, postgresql.OutcomeUnknownError
# FULL syncs the write-ahead log (WAL) at each commit, and fullfsync makes that reach the medium on macOS.
# secure_delete overwrites deleted content. Checkpoints are left to SecureEraser.
PRAGMAS = ("synchronous=FULL", "fullfsync=ON", "foreign_keys=ON", "secure_delete=ON", "wal_autocheckpoint=0")
MAX_WAL_BYTES = 16 * 2**20
BUSY_TIMEOUT_SECONDS = 30
# How long a checkpoint may block writers while it waits for readers to finish.
CHECKPOINT_TIMEOUT_SECONDS = 1
ERASE_CHECKPOINT_TIMEOUT_SECONDS = 3
CHECKPOINT_RETRY_SECONDS = 3
WRITE_FAILURE_WINDOW_SECONDS = 10  # how long a disk error in a write counts as a storage problem
POSTGRESQL_DISK_FULL = "53100"  # an SQLSTATE


class TransactionProvider(Protocol):
    """A Database or a Gallery."""

    def read_transaction(self) -> AbstractContextManager[sa.Connection]: ...
    def write_transaction(self, erasing: bool = False) -> AbstractContextManager[sa.Connection]: ...


class Database:
    """Any number of threads and processes may read concurrently. Write transactions are serialized."""

    def __init__(
        self, location: Path | str, upgrade: bool = True, bulk_load: bool = False, data_directory: Path | None = None
    ) -> None:
        """Open or create the database at `location`, the path of a SQLite file or a PostgreSQL URL.

        Only the process that holds the directory lock may pass `upgrade`, which enables migrations and secure
        erasure. `bulk_load` disables the WAL, which would double the disk space needed to fill a new file.
        `data_directory` holds the encryption keys and the tombstone journal; without it, no journal is written and
        the keys are those beside the SQLite file.
        """
        self.is_postgresql = isinstance(location, str)
        self._path = None if isinstance(location, str) else location.absolute()
        self._eraser = SecureEraser(self._path) if self._path and upgrade else None
        self.sqlite_disk = DiskSpace(self._path.parent) if self._path else None
        self.keyring = Keyring(data_directory or (self._path and self._path.parent))
        self._journal = TombstoneJournal(data_directory.absolute()) if data_directory else None
        if isinstance(location, str):
            self._engine = postgresql.create_engine(location)
        else:
            self._engine = _create_sqlite_engine(location, "DELETE" if bulk_load else "WAL")
        self._engine.update_execution_options(keyring=self.keyring)
        self._committer = postgresql.Committer(self._engine)
        self.name = self._engine.url.set(query={}).render_as_string() if self.is_postgresql else str(location)
        self.max_wal_bytes = MAX_WAL_BYTES
        if self.sqlite_disk:
            self.max_wal_bytes = min(MAX_WAL_BYTES, self.sqlite_disk.full_threshold_bytes // 2)
        self._write_lock = threading.RLock()
        self._checkpoint_retry_time = 0.0
        self._write_failure_time = -math.inf
        self._wal_has_erased_data = True  # the previous process may have crashed between an erasure and its checkpoint
        try:
            self._ensure_current_format(upgrade)
        except CommandError:
            raise UserError(f"{self.name} was written by a newer crosscam; upgrade to open it") from None
        except sa.exc.DatabaseError as error:
            raise UserError(f"cannot open the gallery {self.name}: {error.orig}") from None

    @contextmanager
    def read_transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection that reads a consistent snapshot."""
        with self._engine.connect() as connection:
            yield connection

    @contextmanager
    def write_transaction(self, erasing: bool = False) -> Iterator[sa.Connection]:
        """Yield a connection whose changes are durable when the block ends, and rolled back if it raises.

        After OutcomeUnknownError they may be either. `erasing` also removes the deleted content from SQLite's files.
        On a full disk, the only writes that fail are those that add crops and grow the file.
        """
        with self._write_lock, self._borrow_ballast(erasing) as is_short_of_space:
            with self._report_failures(), self._engine.connect() as connection:
                connection.execution_options(is_write=True)
                if self.is_postgresql:
                    postgresql.acquire_write_lock(connection)
                    yield connection
                    self._committer.commit_transaction(connection)
                else:
                    with self._refuse_growth(connection) if is_short_of_space else nullcontext():
                        yield connection
                    connection.commit()
            if erasing:
                self.update_journal()
            self._checkpoint_if_needed(erasing, is_short_of_space)

    def checkpoint_wal(self, erased: bool = False) -> None:
        """Checkpoint SQLite's WAL if it is large or may hold erased data. Pass `erased` right after a deletion.

        A long read transaction defers the checkpoint to a later call.
        """
        with self._write_lock:
            if erased or self._wal_has_erased_data or self._get_wal_bytes():
                with self._borrow_ballast() as is_short_of_space:
                    self._checkpoint_if_needed(erased, is_short_of_space)

    def grow_ballast(self) -> None:
        """Grow the ballast file to match the size of the SQLite file and its WAL."""
        if self._path and self.sqlite_disk:
            with self._write_lock:
                self.sqlite_disk.grow_ballast(self._path.stat().st_size + self._get_wal_bytes())

    def update_journal(self) -> None:
        """Append new tombstones to the journal. After a failure, the next call appends them."""
        if self._journal:
            with suppress(OSError, sa.exc.DBAPIError, sa.exc.TimeoutError), self.read_transaction() as connection:
                self._journal.append_new_tombstones(connection)

    def ping(self) -> None:
        """Raise one of UNAVAILABLE_ERRORS if the database does not respond."""
        with self.read_transaction() as connection:
            connection.execute(sa.select(1))

    def open_session(self) -> sa.Connection:
        """Return an autocommit connection outside the pool, for session-level locks. The caller closes it."""
        connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        connection.detach()
        return connection

    def close(self) -> None:
        # SQLite checkpoints when its last connection closes, without secure erasure, so checkpoint before it does.
        with self._write_lock, ExitStack() as resources:
            self.update_journal()
            if self._path and self._eraser is None and self._get_wal_bytes():
                # If the directory lock is free, this is the WAL of a crashed service.
                with suppress(OSError):  # includes the lock's Timeout
                    resources.enter_context(FileLock(self._path.with_name(LOCK_FILE), timeout=0))
                    self._eraser = SecureEraser(self._path)
            self._wal_has_erased_data = True
            self._checkpoint_retry_time = 0
            if self._eraser:
                self.checkpoint_wal()
            self._engine.dispose()
            if self._eraser:
                self._eraser.close()
                self._eraser = None

    def has_recent_write_failure(self) -> bool:
        """Return whether a write failed with a disk error in the last WRITE_FAILURE_WINDOW_SECONDS."""
        return time.monotonic() - self._write_failure_time < WRITE_FAILURE_WINDOW_SECONDS

    def _ensure_current_format(self, upgrade: bool) -> None:
        # Opening a SQLite file creates its WAL and shared-memory files, which need disk space.
        with self._borrow_ballast(), self.read_transaction() as connection:
            stored_revision = MigrationContext.configure(connection).get_current_revision()
        if stored_revision and _is_head_revision(stored_revision):
            if self._eraser:
                self.checkpoint_wal()
            return
        with self.write_transaction(erasing=True) as connection:
            _migrate_schema(connection, self.name, upgrade)

    def _borrow_ballast(self, erasing: bool = False) -> AbstractContextManager[bool]:
        return self.sqlite_disk.borrow_ballast(erasing) if self.sqlite_disk else nullcontext(False)

    def _get_wal_bytes(self) -> int:
        try:
            return Path(f"{self._path}-wal").stat().st_size if self._path else 0
        except FileNotFoundError:
            return 0

    def _checkpoint_if_needed(self, erased: bool, is_short_of_space: bool) -> None:
        self._wal_has_erased_data |= erased
        if not self._eraser or (not erased and time.monotonic() < self._checkpoint_retry_time):
            return
        wal_limit_bytes = 0 if is_short_of_space else self.max_wal_bytes
        if not self._wal_has_erased_data and self._get_wal_bytes() <= wal_limit_bytes:
            return
        timeout_seconds = ERASE_CHECKPOINT_TIMEOUT_SECONDS if erased else CHECKPOINT_TIMEOUT_SECONDS
        try:
            is_complete = self._eraser.checkpoint_wal(timeout_seconds)
        except (sqlite3.OperationalError, OSError):  # for example on a full disk; committed data is unaffected
            is_complete = False
        if is_complete:
            self._wal_has_erased_data = False
            self._checkpoint_retry_time = 0
        else:
            self._checkpoint_retry_time = time.monotonic() + CHECKPOINT_RETRY_SECONDS

    @contextmanager
    def _refuse_growth(self, connection: sa.Connection) -> Iterator[None]:
        """Raise if the block stores crops in newly allocated pages, which would use up the ballast."""
        if not sa.inspect(connection).has_table(schema.crops.name):
            yield
            return
        last_crop_query = sa.select(sa.func.coalesce(sa.func.max(schema.crops.c.id), 0))
        last_crop_id = connection.execute(last_crop_query).scalar_one()
        page_count = _get_pragma(connection, "page_count")
        yield
        has_grown = _get_pragma(connection, "page_count") > page_count or self._get_wal_bytes() > self.max_wal_bytes
        if has_grown and connection.execute(last_crop_query).scalar_one() > last_crop_id:
            raise sa.exc.OperationalError(None, None, sqlite3.OperationalError("the disk is full"))

    @contextmanager
    def _report_failures(self) -> Iterator[None]:
        """Record the time of a disk error, and raise every lost connection as one of UNAVAILABLE_ERRORS."""
        try:
            yield
        except sa.exc.DBAPIError as error:
            sqlite_code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
            sqlstate = getattr(error.orig, "sqlstate", None)
            if sqlite_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) or sqlstate == POSTGRESQL_DISK_FULL:
                self._write_failure_time = time.monotonic()
            if error.connection_invalidated and error.orig and not isinstance(error, sa.exc.OperationalError):
                raise sa.exc.OperationalError(None, None, error.orig) from error
            raise


def get_used_bytes(connection: sa.Connection) -> int:
    """Return the size of the SQLite file's pages that hold data."""
    used_page_count = _get_pragma(connection, "page_count") - _get_pragma(connection, "freelist_count")
    return used_page_count * _get_pragma(connection, "page_size")


def get_existing_location(data_directory: Path, url: str | None) -> Path | str:
    """Return `url`, or else the path of the SQLite file in `data_directory`, which must exist."""
    if url is None and not (data_directory / DATABASE_FILE).is_file():
        raise UserError(f"{data_directory} holds no gallery")
    return url or data_directory / DATABASE_FILE


def check_backup(path: Path, display_path: Path) -> None:
    """Raise a UserError that names `display_path` unless the file at `path` is an intact gallery."""
    try:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("SELECT 1 FROM alembic_version, sightings LIMIT 1")
            check_result = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
            if check_result != "ok":
                raise sqlite3.DatabaseError(check_result)
    except sqlite3.DatabaseError as error:
        raise UserError(f"{display_path} is not a whole backup of a gallery: {error}") from None


def _get_pragma(connection: sa.Connection, name: str) -> int:
    return int(connection.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _create_sqlite_engine(path: Path, journal_mode: str) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(path))
    connect_args = {"timeout": BUSY_TIMEOUT_SECONDS}
    engine = sa.create_engine(url, hide_parameters=True, max_overflow=-1, connect_args=connect_args)

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: Any) -> None:
        # The driver's implicit transactions exclude reads and DDL, so `begin_transaction` replaces them.
        connection.isolation_level = None
        # SQLite's built-in lower() handles only ASCII.
        connection.create_function("lower", 1, lambda text: text and text.lower(), deterministic=True)
        for pragma in (f"journal_mode={journal_mode}", *PRAGMAS):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin_transaction(connection: sa.Connection) -> None:
        is_write = connection.get_execution_options().get("is_write")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_write else "BEGIN")

    return engine


def _create_alembic_config(connection: sa.Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "gallery.db:migrations")
    return config


def _is_head_revision(revision: str) -> bool:
    """Raise CommandError if `revision` is unknown."""
    return ScriptDirectory.from_config(_create_alembic_config()).get_revision(revision).is_head


def _migrate_schema(connection: sa.Connection, database_name: str, upgrade: bool) -> None:
    config = _create_alembic_config(connection)
    stored_revision = MigrationContext.configure(connection).get_current_revision()
    if stored_revision is None:
        schema.tables.create_all(connection, checkfirst=False)
        command.stamp(config, "head")
    elif upgrade or _is_head_revision(stored_revision):
        command.upgrade(config, "head")
    else:
        raise UserError(
            f"{database_name} is in an earlier format; stop its service, copy it, and start `crosscam serve` once"
        )
