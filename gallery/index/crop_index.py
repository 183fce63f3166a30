"""The vector index of all crop embeddings. It is derived from the database, and updated from the change log.

Searches return only crop ids, which callers then read from the database. An index that lags behind therefore never
exposes a deleted crop.
"""

import errno
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from gallery.db.database import Database
from gallery.db.disk_space import DiskSpace
from gallery.db.query_filters import fetch_id_array
from gallery.db.schema import crops
from gallery.index import serialization
from gallery.index.flat import FlatIndex
from gallery.index.ivfpq import TRAINING_SAMPLE_SIZE, IvfPqIndex
from gallery.index.vector_index import VectorIndex, limit_faiss_threads
from gallery.repositories import change_log
from runtime.common.atomic_write import commit_file
from runtime.common.types import FloatArray, IntArray

log = logging.getLogger(__name__)

MAX_FLAT_INDEX_SIZE = 20_000  # crops
CHUNK_SIZE = 10_000  # crops per query, and per chunk of the index file
SAVE_INTERVAL_SECONDS = 600
RESAVE_INTERVAL_SECONDS = 10  # applies while there is no index file, as after an erasure
MAX_PQ_CODE_AND_ID_BYTES = 80  # per crop


@dataclass
class _IndexState:
    """A vector index, with the last change-log position and the last crop id that it includes."""

    index: VectorIndex
    position: int
    last_id: int = 0
    retrain_at_id: int = 0

    def add_embeddings(self, ids: IntArray, embeddings: FloatArray) -> None:
        limit_faiss_threads()
        self.index.add_embeddings(ids, embeddings)
        self.last_id = int(ids[-1])


class CropIndex:
    """A thread-safe FlatIndex, which `run_maintenance` replaces with a saved IvfPqIndex at MAX_FLAT_INDEX_SIZE."""

    def __init__(self, database: Database, dimensions: int, path: Path, token: str) -> None:
        """Load the index file at `path` if it was saved with `token`, and otherwise build the index from `database`."""
        self._database = database
        self._dimensions = dimensions
        self._path = path
        self._token = token
        # The locks are acquired in this order.
        self._save_lock = threading.Lock()
        self._update_lock = threading.RLock()
        self._search_lock = threading.Lock()
        self._erasure_count = 0  # a save that began before an erasure is discarded
        self._is_closed = False
        self._last_save_time = time.monotonic()
        self._saved_position = -1
        if not self._try_load_index():
            self._swap_index(None)

    def __len__(self) -> int:
        return len(self._state.index)

    @property
    def position(self) -> int:
        """The last change-log entry that the index includes."""
        return self._state.position

    @property
    def is_compressed(self) -> bool:
        return isinstance(self._state.index, IvfPqIndex)

    def sync_index(self) -> None:
        """Apply all committed changes to the index."""
        with self._update_lock:
            self._swap_index(self._state)

    def search(
        self, embedding: FloatArray, count: int, include_ids: IntArray | None, exclude_ids: IntArray
    ) -> list[int]:
        """Return the ids of the `count` nearest crops. See `VectorIndex.search`."""
        limit_faiss_threads()
        with self._search_lock:
            return list(self._state.index.search(embedding, count, include_ids, exclude_ids).tolist())

    def search_from_id(self, embeddings: FloatArray, count: int, first_id: int) -> list[int]:
        """Return the sorted union of up to `count` near crop ids >= `first_id` for each row of `embeddings`."""
        limit_faiss_threads()
        with self._search_lock:
            return list(np.unique(self._state.index.search_from_id(embeddings, count, first_id)).tolist())

    def run_maintenance(self) -> None:
        """Retrain and save the index when due. Runs in a background thread, while the old index serves searches."""
        if len(self) >= MAX_FLAT_INDEX_SIZE and self._state.last_id >= self._state.retrain_at_id:
            self._build_compressed_index()
        interval_seconds = SAVE_INTERVAL_SECONDS if self._path.exists() else RESAVE_INTERVAL_SECONDS
        if time.monotonic() - self._last_save_time > interval_seconds:
            self._save_index()

    def estimate_required_bytes(self) -> int:
        """Return the additional disk space that the index file and its next temporary file will take."""
        file_bytes = self._estimate_file_bytes()
        try:
            return max(file_bytes, 2 * file_bytes - self._path.stat().st_size)
        except FileNotFoundError:
            return 2 * file_bytes

    def close(self) -> None:
        try:
            self._save_index()
        except (OSError, RuntimeError) as error:
            log.warning("The index was not saved, so the next start is slower: %s", error)
        with self._save_lock, self._update_lock:
            self._is_closed = True

    def _estimate_file_bytes(self) -> int:
        return len(self) * (self._dimensions + MAX_PQ_CODE_AND_ID_BYTES) if self.is_compressed else 0

    def _delete_files(self) -> None:
        self._erasure_count += 1
        self._saved_position = -1
        self._path.unlink(missing_ok=True)
        with suppress(OSError):  # Windows cannot delete an open file; the save then deletes it at its next chunk
            serialization.get_temporary_path(self._path).unlink()

    def _try_load_index(self) -> bool:
        """Return whether the index file was loaded, and is consistent with the database."""
        loaded = serialization.load_index(self._path)
        if loaded is None:
            return False
        index, header = loaded
        with self._database.read_transaction() as connection:
            if header.token != self._token or header.position > change_log.get_last_position(connection):
                return False
        self._saved_position = header.position
        self._swap_index(_IndexState(index, header.position, header.last_id, header.retrain_at_id))
        with self._database.read_transaction() as connection:
            crop_count = connection.scalar(sa.select(sa.func.count()).select_from(crops))
            # The counts are comparable only if no other process has written since the swap.
            return crop_count == len(self) or change_log.get_last_position(connection) != self.position

    def _swap_index(self, state: _IndexState | None) -> None:
        """Bring `state` up to date, and only then serve searches from it. None builds a new FlatIndex."""
        with self._update_lock, self._database.read_transaction() as connection:
            last_position = change_log.get_last_position(connection)
            if state is None or state.position != last_position or not len(state.index):
                # Changes that were trimmed from the log cannot be replayed.
                if state is None or state.position < change_log.get_first_position(connection) - 1:
                    self._delete_files()
                    state = _IndexState(FlatIndex(self._dimensions), last_position)
                self._apply_changes(connection, state)
                state.position = last_position
            self._state = state

    def _apply_changes(self, connection: sa.Connection, state: _IndexState) -> None:
        removed_ids = fetch_id_array(connection, change_log.select_subjects("crop_removed", state.position))
        if len(removed_ids):
            if change_log.has_erasure_after(connection, state.position):
                self._delete_files()
                self._last_save_time = time.monotonic()
            with self._search_lock:
                state.index.remove_ids(removed_ids)
        while chunk := _read_embeddings(connection, crops.c.id > state.last_id):
            with self._search_lock:
                state.add_embeddings(*chunk)

    def _build_compressed_index(self) -> None:
        limit_faiss_threads()
        with self._database.read_transaction() as connection:
            position = change_log.get_last_position(connection)
            ids = np.sort(fetch_id_array(connection, sa.select(crops.c.id)))
        log.info("Building a compressed index of %d crops", len(ids))
        sample_ids = np.sort(np.random.default_rng(0).permutation(ids)[:TRAINING_SAMPLE_SIZE])
        sample_chunks = [embeddings for _, embeddings in self._iterate_embedding_chunks(sample_ids)]
        if self._is_closed or not sample_chunks:
            return
        index = IvfPqIndex.train_index(np.concatenate(sample_chunks), len(ids))
        # The index is retrained after twice as many crops have been added as it holds now.
        state = _IndexState(index, position, retrain_at_id=int(ids[-1]) + 2 * len(ids))
        for chunk in self._iterate_embedding_chunks(ids):
            state.add_embeddings(*chunk)
        with self._update_lock:
            if not self._is_closed:
                self._swap_index(state)
                self._saved_position = -1
        self._save_index()

    def _iterate_embedding_chunks(self, ids: IntArray) -> Iterator[tuple[IntArray, FloatArray]]:
        """Read each chunk in a separate transaction, because a long transaction would delay secure erasure."""
        for offset in range(0, len(ids), CHUNK_SIZE):
            if self._is_closed:
                return
            chunk_ids = ids[offset : offset + CHUNK_SIZE].tolist()
            with self._database.read_transaction() as connection:
                chunk = _read_embeddings(connection, crops.c.id.in_(chunk_ids))
            if chunk:
                yield chunk

    def _save_index(self) -> None:
        """Save an IvfPqIndex. Writes continue meanwhile: `_update_lock` is not held while the content is written."""
        with self._save_lock:
            with self._update_lock:
                state = self._state
                index = state.index
                self._last_save_time = time.monotonic()
                if not isinstance(index, IvfPqIndex) or state.position == self._saved_position or self._is_closed:
                    return
                header = serialization.IndexHeader(self._token, state.position, state.last_id, state.retrain_at_id)
                head = serialization.serialize_head(index)
                erasure_count = self._erasure_count
            if not DiskSpace(self._path.parent).has_space(self._estimate_file_bytes()):
                raise OSError(errno.ENOSPC, "the disk has no space for the index")
            temporary_path = serialization.get_temporary_path(self._path)
            try:
                chunks = self._copy_code_chunks(index, header.last_id, erasure_count)
                serialization.write_temporary_file(header, head, chunks, self._path)
                with self._update_lock:
                    if erasure_count == self._erasure_count:
                        commit_file(temporary_path, self._path)
                        self._saved_position = header.position
            finally:
                temporary_path.unlink(missing_ok=True)

    def _copy_code_chunks(
        self, index: IvfPqIndex, last_id: int, erasure_count: int
    ) -> Iterator[tuple[IntArray, IntArray]]:
        """Crops that are removed meanwhile are omitted. Loading replays their removal from the change log."""
        after_id = 0
        while True:
            with self._update_lock:
                ids, codes = serialization.copy_codes(index, after_id, last_id, CHUNK_SIZE)
                if not len(ids) or erasure_count != self._erasure_count:
                    return
            yield ids, codes
            after_id = int(ids[-1])


def _read_embeddings(
    connection: sa.Connection, condition: sa.ColumnElement[bool]
) -> tuple[IntArray, FloatArray] | None:
    """Return the ids and embeddings of the first CHUNK_SIZE crops that satisfy `condition`, or None if none does."""
    raw_embedding = sa.type_coerce(crops.c.embedding, sa.LargeBinary)
    query = sa.select(crops.c.id, raw_embedding).where(condition).order_by(crops.c.id).limit(CHUNK_SIZE)
    rows = connection.execute(query).all()
    if not rows:
        return None
    ids, blobs = zip(*rows, strict=True)
    embeddings = np.frombuffer(b"".join(blobs), "<f4").reshape(len(ids), -1)
    return np.array(ids, np.int64), embeddings
