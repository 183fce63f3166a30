"""Keeps each camera's result chunks on disk, from their arrival until all cameras are stored.

A cache file is a sequence of pickled `ResultChunk`s, each preceded by its length.
"""

import heapq
import io
import math
import pickle
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from runtime.common.atomic_write import commit_file
from runtime.common.errors import UserError
from tracking.engines.offline import ResultChunk

FORMAT_VERSION = 2
"""Part of each cache file's name. Increase it whenever a class in `_ALLOWED_CLASSES` moves or changes its fields."""

LENGTH_PREFIX_BYTES = 8
PICKLE_PROTOCOL = 4
MAX_OVERRUN_FRACTION = 0.25  # of the flush interval, by which a chunk may end late, because it ends on a frame
_ALLOWED_CLASSES = {
    "collections": {"defaultdict"},
    "runtime.common.records": {"Crop", "SightingUpdate"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "tracking.engines.offline": {"CameraResults", "ResultChunk"},
    "tracking.single_camera.sighting_builder": {"Observation"},
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not an allowed class")
        return super().find_class(module, name)


class ChunkFileWriter:
    """Appends to a temporary file, which `commit_file` renames to `path`. No file stays open between calls."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._temporary_path = path.with_suffix(".part")
        self._temporary_path.unlink(missing_ok=True)
        self._temporary_path.touch(0o600)

    def append_chunk(self, chunk: ResultChunk) -> None:
        payload = pickle.dumps(chunk, PICKLE_PROTOCOL)
        with self._temporary_path.open("ab") as file:
            file.write(len(payload).to_bytes(LENGTH_PREFIX_BYTES) + payload)

    def commit_file(self) -> None:
        commit_file(self._temporary_path, self._path)


def read_chunk_file(path: Path) -> Iterator[ResultChunk]:
    """Yield the chunks in `path`. If the file is damaged, delete it and raise UserError.

    The file is reopened for each chunk, because the number of cameras can exceed the limit on open files.
    """
    file_size = path.stat().st_size
    offset = 0
    while offset < file_size:
        with path.open("rb") as file:
            file.seek(offset)
            payload_size = int.from_bytes(file.read(LENGTH_PREFIX_BYTES))
            payload = file.read(min(payload_size, file_size))
            offset = file.tell()
        try:
            chunk = _RestrictedUnpickler(io.BytesIO(payload)).load()
            if not isinstance(chunk, ResultChunk):
                raise TypeError(f"expected a ResultChunk, got {type(chunk).__name__}")
        except Exception as error:  # damaged input can make pickle raise almost any exception
            path.unlink()
            raise UserError(f"{path} was damaged ({error}) and is removed; run the same command again") from None
        yield chunk


def merge_chunks(
    camera_chunks: Iterable[Iterable[ResultChunk]], start_time: float, flush_interval_seconds: float
) -> Iterator[ResultChunk]:
    """Merge the chunks of all cameras into a chunk per flush interval from `start_time`, as a single process yields."""

    def compute_interval_index(chunk: ResultChunk) -> int:
        elapsed_seconds = max(chunk.end, start_time) - start_time
        return math.ceil(elapsed_seconds / flush_interval_seconds - MAX_OVERRUN_FRACTION)

    ordered_chunks = heapq.merge(*camera_chunks, key=compute_interval_index)
    for _, interval_chunks in groupby(ordered_chunks, compute_interval_index):
        merged_chunk = ResultChunk()
        for chunk in interval_chunks:
            merged_chunk.end = max(merged_chunk.end, chunk.end)
            merged_chunk.updates += chunk.updates
            merged_chunk.warnings += chunk.warnings
            for camera, results in chunk.camera_results.items():
                merged_chunk.camera_results[camera].extend(results)
        yield merged_chunk
