"""The file format of an IvfPqIndex.

In order: a JSON header line; the projection (.npy); the PQ index and the SQ8 index (FAISS's format); any number of
chunks, each the ids and the SQ8 codes (.npy) to add to the SQ8 index; and a CRC-32 of all preceding bytes.
"""

import io
import json
import logging
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import faiss
import numpy as np

from gallery.index.ivfpq import IvfPqIndex
from gallery.index.vector_index import get_id_view
from runtime.common.types import IntArray

log = logging.getLogger(__name__)
untyped_faiss: Any = faiss  # the stubs lack the callback reader and writer

CHECKSUM_BYTES = 4
READ_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class IndexHeader:
    token: str  # the gallery's index token
    position: int  # the last change-log entry that the index includes
    last_id: int  # the last crop id that the index includes
    retrain_at_id: int  # the crop id from which the index is retrained


def serialize_head(index: IvfPqIndex) -> bytes:
    """Serialize all of `index` except its SQ8 codes, which are nine tenths of its size."""
    sq8_storage: Any = faiss.downcast_index(index.sq8_index.index)
    empty_storage: Any = faiss.IndexScalarQuantizer(sq8_storage.d, sq8_storage.sq.qtype, sq8_storage.metric_type)
    empty_storage.sq = sq8_storage.sq
    empty_storage.is_trained = True
    buffer = io.BytesIO()
    np.save(buffer, index.projection)
    for faiss_index in (index.pq_index, faiss.IndexIDMap(empty_storage)):
        faiss.write_index(faiss_index, untyped_faiss.PyCallbackIOWriter(buffer.write))
    return buffer.getvalue()


def copy_codes(index: IvfPqIndex, after_id: int, last_id: int, count: int) -> tuple[IntArray, IntArray]:
    """Return copies of the first `count` ids in (`after_id`, `last_id`], shape (n,), and their codes, shape (n, d)."""
    if not len(index):
        return np.empty(0, np.int64), np.empty((0, index.sq8_index.d), np.uint8)
    ids = get_id_view(index.sq8_index)
    start, stop = np.searchsorted(ids, [after_id, last_id], side="right")
    rows = slice(start, min(stop, start + count))
    return ids[rows].copy(), index.get_sq8_code_view()[rows].copy()


def get_temporary_path(path: Path) -> Path:
    return path.with_suffix(".part")


def write_temporary_file(
    header: IndexHeader, head: bytes, chunks: Iterable[tuple[IntArray, IntArray]], path: Path
) -> None:
    """Write and sync `get_temporary_path(path)`, from the results of `serialize_head` and `copy_codes`."""
    with open(get_temporary_path(path), "w+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(_serialize_header(header))
        file.write(head)
        for ids, codes in chunks:
            np.save(file, ids)
            np.save(file, codes)
        file.write(_compute_checksum(file, file.tell()))
        file.flush()
        os.fsync(file.fileno())  # here, because the caller renames the file under a lock that blocks writers


def load_index(path: Path) -> tuple[IvfPqIndex, IndexHeader] | None:
    """Return None if the file is missing, corrupt or in an unknown format. Deletes a leftover temporary file."""
    get_temporary_path(path).unlink(missing_ok=True)
    if not path.exists():
        return None
    with path.open("rb") as file:
        content_bytes = path.stat().st_size - CHECKSUM_BYTES
        if _compute_checksum(file, content_bytes) == file.read():
            file.seek(0)
            try:
                return _read_index(file, content_bytes)
            except (RuntimeError, ValueError, TypeError, KeyError):  # written by another version
                pass
    log.warning("%s cannot be read, so the index is rebuilt from the store", path)
    return None


def _read_index(file: BinaryIO, content_bytes: int) -> tuple[IvfPqIndex, IndexHeader]:
    header = _parse_header(file.readline())
    projection = np.load(file)
    pq_index = untyped_faiss.read_index(untyped_faiss.PyCallbackIOReader(file.read))
    sq8_index = untyped_faiss.read_index(untyped_faiss.PyCallbackIOReader(file.read))
    while file.tell() < content_bytes:
        ids = np.load(file)
        codes = np.load(file)
        sq8_index.add_sa_codes(codes, ids)
    return IvfPqIndex(projection, pq_index, sq8_index), header


def _serialize_header(header: IndexHeader) -> bytes:
    values = {
        "token": header.token,
        "position": header.position,
        "last_id": header.last_id,
        "retrain_at": header.retrain_at_id,
    }
    return json.dumps(values).encode() + b"\n"


def _parse_header(line: bytes) -> IndexHeader:
    values = json.loads(line)
    return IndexHeader(
        token=values["token"],
        position=values["position"],
        last_id=values["last_id"],
        retrain_at_id=values["retrain_at"],
    )


def _compute_checksum(file: BinaryIO, byte_count: int) -> bytes:
    """Return the CRC-32 of the first `byte_count` bytes, and leave the file position after them."""
    file.seek(0)
    checksum = 0
    while file.tell() < byte_count:
        checksum = zlib.crc32(file.read(min(READ_CHUNK_BYTES, byte_count - file.tell())), checksum)
    return checksum.to_bytes(CHECKSUM_BYTES)
