"""The lock that gives a single process exclusive use of a data directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gallery.db.database import LOCK_FILE
from gallery.db.disk_space import DiskSpace
from runtime.common.errors import UserError

SCRATCH_DIRECTORY = "scratch"  # a subdirectory for the temporary files of the process that holds the lock


@contextmanager
def lock_data_directory(data_directory: Path) -> Iterator[None]:
    """Create and lock `data_directory`, and provide an empty SCRATCH_DIRECTORY in it for the duration of the block.

    Raise UserError if another process holds the lock.
    """
    if data_directory.is_file():
        raise UserError(f"the data directory {data_directory} is a file")
    data_directory.mkdir(0o700, parents=True, exist_ok=True)
    try:
        lock = FileLock(data_directory / LOCK_FILE, timeout=0, thread_local=False).acquire()
    except Timeout:
        raise UserError(f"another crosscam is using {data_directory}; stop it or choose another directory") from None
    scratch_directory = data_directory / SCRATCH_DIRECTORY
    with lock:
        shutil.rmtree(scratch_directory, ignore_errors=True)  # erasure would miss the files of a killed process
        with DiskSpace(data_directory).borrow_ballast():
            scratch_directory.mkdir(0o700)
        try:
            yield
        finally:
            shutil.rmtree(scratch_directory, ignore_errors=True)
