"""Atomic, durable file replacement: after a crash, a path holds either its old content or all of its new content."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".part"


@contextmanager
def write_atomically(path: Path, temporary_path: Path | None = None, permissions: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends. If the block raises, `path` is unchanged.

    Args:
        path: The destination. Its directory must exist.
        temporary_path: The file to write, on the same file system. By default, `path` with ".part" appended.
            Concurrent writers of the same `path` need distinct temporary paths.
        permissions: The mode bits of the new file, before the umask.
    """
    temporary_path = temporary_path or path.with_name(path.name + TEMPORARY_SUFFIX)
    temporary_path.unlink(missing_ok=True)  # A file left by a crash would keep its old permissions.
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    sync_directory(path.parent)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Flush the complete file at `temporary_path` to disk, and rename it to `path` on the same file system."""
    with temporary_path.open("r+b") as file:
        os.fsync(file.fileno())
    temporary_path.replace(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make the creations, renames and deletions in `directory` durable."""
    if sys.platform == "win32":  # Windows cannot open a directory as a file.
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
