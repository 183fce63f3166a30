"""Free space on the data directory's disk, and the ballast file that keeps erasure possible when there is none.

SQLite needs free space even to delete, because every change goes to the write-ahead log first. The ballast file holds
that space. It is released for the duration of one write and allocated again, so no other program can take it.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtime.common.errors import BusyError

BALLAST_FILE = "ballast"
# Each limit is the smaller of a byte count and a fraction of the disk's size.
FULL_BYTES = 64 * 2**20
FULL_FRACTION = 0.05
MAX_BALLAST_BYTES = 2**30
MAX_BALLAST_FRACTION = 0.1
DEFAULT_RESERVE_BYTES = 2 * 10**9
DEFAULT_RESERVE_FRACTION = 0.2
BALLAST_STEP_BYTES = 2**21
WRITE_CHUNK_BYTES = 2**20


class DiskSpace:
    """The caller serializes `borrow_ballast` and `grow_ballast`. The other methods are safe in any thread."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._ballast_path = self._directory / BALLAST_FILE
        self._borrowed_bytes = 0
        total_bytes = shutil.disk_usage(directory).total
        self.full_threshold_bytes = int(min(FULL_BYTES, FULL_FRACTION * total_bytes))
        self.default_reserve_bytes = int(min(DEFAULT_RESERVE_BYTES, DEFAULT_RESERVE_FRACTION * total_bytes))
        self._max_ballast_bytes = int(min(MAX_BALLAST_BYTES, MAX_BALLAST_FRACTION * total_bytes))

    def get_free_bytes(self) -> int:
        """Return the free space, not counting ballast that a write has borrowed."""
        borrowed_bytes = self._borrowed_bytes
        free_bytes = shutil.disk_usage(self._directory).free
        return max(0, free_bytes - max(borrowed_bytes, self._borrowed_bytes))

    def is_full(self) -> bool:
        return self.get_free_bytes() < self.full_threshold_bytes

    def has_space(self, byte_count: int) -> bool:
        """Return whether a file of `byte_count` bytes can be written and leave twice the full threshold free."""
        return self.get_free_bytes() - byte_count >= 2 * self.full_threshold_bytes

    def check_space(self, byte_count: int) -> None:
        """Raise a BusyError unless `has_space(byte_count)`."""
        if not self.has_space(byte_count):
            message = f"the disk has no space for {byte_count / 1e6:.1f} MB; free some space and try again"
            raise BusyError(message, "store_unavailable")

    def grow_ballast(self, database_bytes: int) -> None:
        """Grow the ballast to fit the WAL of erasing `database_bytes`, as far as its limit and the disk allow."""
        step_count = database_bytes // BALLAST_STEP_BYTES + 2
        target_bytes = min(step_count * BALLAST_STEP_BYTES, self._max_ballast_bytes)
        current_bytes = self._get_ballast_bytes()
        if target_bytes > current_bytes and self.has_space(target_bytes - current_bytes):
            self._allocate_ballast(target_bytes)

    @contextmanager
    def borrow_ballast(self, erasing: bool = False) -> Iterator[bool]:
        """Release ballast for the block if the disk is short of space, and yield whether it is short.

        A write that is `erasing` gets the whole ballast, since SQLite logs every page that it overwrites.
        """
        ballast_bytes = self._get_ballast_bytes()
        required_bytes = max(self.full_threshold_bytes, ballast_bytes if erasing else 0)
        is_short = self.get_free_bytes() < required_bytes
        if not is_short or not ballast_bytes or self._borrowed_bytes:
            yield is_short
            return
        self._borrowed_bytes = min(ballast_bytes, required_bytes)
        try:
            with suppress(OSError):  # the write then fails with its own error
                os.truncate(self._ballast_path, ballast_bytes - self._borrowed_bytes)
            yield True
        finally:
            available_bytes = self._get_ballast_bytes() + shutil.disk_usage(self._directory).free
            self._allocate_ballast(min(ballast_bytes, available_bytes))
            self._borrowed_bytes = 0

    def _get_ballast_bytes(self) -> int:
        try:
            return self._ballast_path.stat().st_size
        except FileNotFoundError:
            return 0

    def _allocate_ballast(self, size_bytes: int) -> None:
        """Extend the file to `size_bytes` with allocated blocks. If space runs out, `grow_ballast` tries again."""
        with suppress(OSError):
            self._ballast_path.touch(0o600)
            with self._ballast_path.open("ab", buffering=0) as file:
                start = file.tell()
                if hasattr(os, "posix_fallocate"):
                    with suppress(OSError):  # not supported, or short by a few blocks of metadata
                        os.posix_fallocate(file.fileno(), start, size_bytes - start)
                        return
                while (missing_bytes := size_bytes - file.seek(0, os.SEEK_END)) > 0:
                    file.write(os.urandom(min(missing_bytes, WRITE_CHUNK_BYTES)))  # zeros could be compressed away
