"""Checkpoint SQLite's write-ahead log (WAL) so that no deleted bytes remain in it or in the database file.

secure_delete overwrites a row at its current location. But when SQLite rebalances a b-tree, it can leave copies of
rows in a page's unallocated region, where they survive deletion: this affects a few rows in a thousand. The
unallocated region of every page that was in the WAL is therefore zeroed. SQLite never reads those bytes. The layouts
are documented at https://www.sqlite.org/fileformat2.html.
"""

import os
import sqlite3
import struct
import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

WAL_HEADER_BYTES = 32
FRAME_HEADER_BYTES = 24
PAGE_NUMBER_BYTES = 4
INTERIOR_PAGE_HEADER_BYTES = 12
LEAF_PAGE_HEADER_BYTES = 8
CELL_POINTER_BYTES = 2
# The page types, stored in a page's first byte, that hold user data.
INTERIOR_INDEX_PAGE = 2
LEAF_INDEX_PAGE = 10
LEAF_TABLE_PAGE = 13
DATA_PAGE_TYPES = INTERIOR_INDEX_PAGE, LEAF_INDEX_PAGE, LEAF_TABLE_PAGE
# Overflow and freelist pages start with a page number, whose first byte is at most the page count divided by this.
PAGES_PER_FIRST_BYTE = 2**24
ZEROED_USER_VERSION = 1  # the file's user_version once all of its pages have been processed


class SecureEraser:
    """Close it after the last connection: closing any descriptor of the file releases the process's POSIX locks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._wal_path = Path(f"{path}-wal")
        # The WAL and shared-memory files inherit this file's mode. Unlike os.open, open() passes O_BINARY on Windows.
        self._file = open(  # noqa: SIM115
            path, "r+b", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600)
        )
        self._pending_pages: set[int] = set()

    def checkpoint_wal(self, timeout_seconds: float) -> bool:
        """Checkpoint, zero and truncate. Return False if another connection blocked that for `timeout_seconds`.

        The WAL is truncated last, because after a crash it identifies the pages that remain to be zeroed.
        """
        with closing(sqlite3.connect(self._path, timeout_seconds, isolation_level=None)) as connection:
            connection.execute("PRAGMA fullfsync = ON")
            page_size = _run_pragma(connection, "page_size")
            self._collect_wal_pages(page_size)
            is_blocked = _run_pragma(connection, "wal_checkpoint(FULL)")
            if is_blocked:
                return False
            if self._pending_pages or _run_pragma(connection, "user_version") != ZEROED_USER_VERSION:
                self._zero_pending_pages(connection, page_size)
            is_blocked = _run_pragma(connection, "wal_checkpoint(TRUNCATE)")
            return not is_blocked

    def close(self) -> None:
        self._file.close()

    def _collect_wal_pages(self, page_size: int) -> None:
        """Add the numbers of the data pages in the WAL to `_pending_pages`."""
        wal_bytes = self._wal_path.stat().st_size if self._wal_path.exists() else 0
        frame_offsets = range(WAL_HEADER_BYTES, wal_bytes - page_size, FRAME_HEADER_BYTES + page_size)
        if not frame_offsets:
            return
        with self._wal_path.open("rb", buffering=0) as wal_file:
            for frame_offset in frame_offsets:
                wal_file.seek(frame_offset)
                frame_start = wal_file.read(FRAME_HEADER_BYTES + 1)
                page_type = frame_start[-1:]
                if page_type in bytes(DATA_PAGE_TYPES):
                    self._pending_pages.add(int.from_bytes(frame_start[:PAGE_NUMBER_BYTES]))

    def _zero_pending_pages(self, connection: sqlite3.Connection, page_size: int) -> None:
        """Process `_pending_pages`, or every page of a file that has never been processed."""
        connection.execute("BEGIN IMMEDIATE")  # blocks the checkpoints of other processes
        page_count = _run_pragma(connection, "page_count")
        max_first_byte = page_count // PAGES_PER_FIRST_BYTE
        page_types = {page_type for page_type in DATA_PAGE_TYPES if page_type > max_first_byte}
        if _run_pragma(connection, "auto_vacuum"):  # a pointer-map page can start with the same byte
            page_types.discard(INTERIOR_INDEX_PAGE)
        was_zeroed = _run_pragma(connection, "user_version") == ZEROED_USER_VERSION
        page_numbers = sorted(self._pending_pages) if was_zeroed else range(page_count + 1)
        valid_page_numbers = (number for number in page_numbers if 1 < number <= page_count)
        self._zero_unallocated_regions(valid_page_numbers, page_size, page_types)
        # This write also invalidates the page caches of other connections.
        connection.execute(f"PRAGMA user_version = {ZEROED_USER_VERSION}")
        connection.execute("COMMIT")
        self._pending_pages = set()

    def _zero_unallocated_regions(self, page_numbers: Iterable[int], page_size: int, page_types: set[int]) -> None:
        for page_number in page_numbers:
            page_offset = self._file.seek((page_number - 1) * page_size)
            page = self._file.read(page_size)
            page_type, _, cell_count, region_end = struct.unpack_from(">BHHH", page)
            header_bytes = INTERIOR_PAGE_HEADER_BYTES if page_type == INTERIOR_INDEX_PAGE else LEAF_PAGE_HEADER_BYTES
            region_start = header_bytes + CELL_POINTER_BYTES * cell_count
            region = page[region_start:region_end]
            if page_type in page_types and region != bytes(len(region)):
                self._file.seek(page_offset + region_start)
                self._file.write(bytes(len(region)))
        _flush_to_disk(self._file.fileno())


def _run_pragma(connection: sqlite3.Connection, pragma: str) -> int:
    return int(connection.execute(f"PRAGMA {pragma}").fetchone()[0])


def _flush_to_disk(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):  # not every file system supports F_FULLFSYNC
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
