"""Approximate nearest-neighbor search for large galleries: IVF-PQ fast scan, re-ranked with SQ8 codes."""

import math
from typing import Any, Self

import faiss
import numpy as np

from gallery.index.gpu_replica import GpuIndexReplica, try_create_gpu_index
from gallery.index.vector_index import get_id_view, search_with_filter
from runtime.common.types import FloatArray, IntArray

PROJECTED_DIMENSIONS = 128
WIDE_PROJECTED_DIMENSIONS = 256  # for embeddings with more than WIDE_EMBEDDING_THRESHOLD dimensions
WIDE_EMBEDDING_THRESHOLD = 512
TRAINING_SAMPLE_SIZE = 40_000
PQ_CENTROID_COUNT = 16  # per 4-bit subquantizer, and therefore the minimum number of training rows
SQ8_RANGE_MARGIN = 1.2  # the quantizer's range, relative to that of the training sample
EMBEDDINGS_PER_LIST = 8_000
MAX_LIST_COUNT = 1000
MIN_CANDIDATE_COUNT = 1024
CANDIDATES_PER_RESULT = 3
MAX_EXHAUSTIVE_COUNT = 4_000  # up to this many `include_ids` are re-ranked directly, without a PQ search
PROBE_FRACTION = 1 / 8  # of the inverted lists, for `search_from_id`
MIN_PROBE_COUNT = 16
GPU_UPLOAD_BATCH_SIZE = 100_000


class IvfPqIndex:
    """A VectorIndex in which PQ codes (32 or 64 bytes) select candidates, and SQ8 codes (1 byte a value) rank them.

    `search` probes every inverted list. Person embeddings have too high an intrinsic dimension to cluster well, so
    probing only the nearest lists misses a third of the nearest crops of a person who is not in the gallery.
    """

    def __init__(self, projection: FloatArray, pq_index: Any, sq8_index: Any) -> None:
        """`projection`, shape (dimensions, pq_index.d), is applied to embeddings before product quantization."""
        self.projection = projection
        self.pq_index = pq_index
        self.sq8_index = sq8_index
        self._sq8_storage: Any = faiss.downcast_index(sq8_index.index)
        self._gpu_replica = self._build_gpu_replica()

    @classmethod
    def train_index(cls, sample: FloatArray, expected_size: int) -> Self:
        """Return an empty index for `expected_size` embeddings distributed as `sample`, shape (n, dimensions)."""
        dimensions = sample.shape[1]
        projection = _compute_projection(sample)
        projected_dimensions = projection.shape[1]

        list_count = min(math.ceil(expected_size / EMBEDDINGS_PER_LIST), MAX_LIST_COUNT)
        description = f"IVF{list_count},PQ{projected_dimensions // 2}x4fsr"
        pq_index: Any = faiss.index_factory(projected_dimensions, description, faiss.METRIC_INNER_PRODUCT)
        pq_index.cp.min_points_per_centroid = 1
        pq_index.pq.cp.min_points_per_centroid = 1
        padded_sample = np.resize(sample, (max(len(sample), PQ_CENTROID_COUNT), dimensions))
        pq_index.train(padded_sample @ projection)

        sq8_index = faiss.index_factory(dimensions, "IDMap,SQ8", faiss.METRIC_INNER_PRODUCT)
        max_magnitude = min(1, SQ8_RANGE_MARGIN * np.abs(sample).max())
        value_range = np.array([[-max_magnitude], [max_magnitude]], np.float32)
        sq8_index.train(value_range.repeat(dimensions, axis=1))
        return cls(projection, pq_index, sq8_index)

    def __len__(self) -> int:
        return int(self.sq8_index.ntotal)

    def add_embeddings(self, ids: IntArray, embeddings: FloatArray) -> None:
        self.pq_index.add_with_ids(embeddings @ self.projection, ids)
        self.sq8_index.add_with_ids(embeddings, ids)
        if self._gpu_replica:
            self._gpu_replica.add_embeddings(ids, embeddings)

    def remove_ids(self, ids: IntArray) -> None:
        _remove_pq_codes(self.pq_index, ids)
        self.sq8_index.remove_ids(faiss.IDSelectorBatch(ids))
        if self._gpu_replica and not self._gpu_replica.mark_removed(len(ids)):
            self._gpu_replica = None  # frees the GPU memory before the new replica is allocated
            self._gpu_replica = self._build_gpu_replica()

    def search(
        self, embedding: FloatArray, count: int, include_ids: IntArray | None, exclude_ids: IntArray
    ) -> IntArray:
        candidate_count = max(MIN_CANDIDATE_COUNT, CANDIDATES_PER_RESULT * count)
        candidate_ids = None
        if include_ids is not None and len(include_ids) <= MAX_EXHAUSTIVE_COUNT:
            candidate_ids = np.setdiff1d(include_ids, exclude_ids, assume_unique=True)
        elif include_ids is None and not len(exclude_ids) and self._gpu_replica:
            candidate_ids = self._gpu_replica.search(embedding, candidate_count)
        if candidate_ids is None:
            parameters = self._create_search_parameters(probe_fraction=1)
            candidate_ids = search_with_filter(
                self.pq_index, parameters, embedding @ self.projection, candidate_count, include_ids, exclude_ids
            )
        return self._rerank_candidates(embedding, candidate_ids, count)

    def search_from_id(self, embeddings: FloatArray, count: int, first_id: int) -> IntArray:
        selector = faiss.IDSelectorRange(first_id, np.iinfo(np.int64).max)
        parameters = self._create_search_parameters(PROBE_FRACTION)
        parameters.sel = selector
        _, candidate_rows = self.pq_index.search(embeddings @ self.projection, 2 * count, params=parameters)
        results = [
            self._rerank_candidates(embedding, candidate_ids, count)
            for embedding, candidate_ids in zip(embeddings, candidate_rows, strict=True)
        ]
        return np.concatenate(results)

    def get_sq8_code_view(self) -> IntArray:
        """Return the uint8 codes of a non-empty index in id order, shape (n, dimensions), valid until it changes."""
        code_bytes = faiss.rev_swig_ptr(self._sq8_storage.codes.data(), len(self) * self._sq8_storage.code_size)
        return code_bytes.reshape(len(self), -1)

    def _create_search_parameters(self, probe_fraction: float) -> Any:
        list_count = self.pq_index.nlist
        parameters = faiss.SearchParametersIVF()
        # FAISS's fast scan returns wrong neighbors if nprobe exceeds nlist.
        parameters.nprobe = min(list_count, max(MIN_PROBE_COUNT, math.ceil(probe_fraction * list_count)))
        return parameters

    def _rerank_candidates(self, embedding: FloatArray, candidate_ids: IntArray, count: int) -> IntArray:
        """Return the `count` most similar of `candidate_ids`, ignoring those that are not in the index."""
        if not len(self):
            return np.empty(0, np.int64)
        ids = get_id_view(self.sq8_index)
        sorted_ids = np.sort(candidate_ids)
        rows = np.searchsorted(ids, sorted_ids)
        is_in_range = rows < len(ids)
        rows = rows[is_in_range]
        rows = rows[ids[rows] == sorted_ids[is_in_range]]
        # All dimensions share one scale, so the codes rank as the decoded values do. Decoding is several times slower.
        negative_scores = self.get_sq8_code_view()[rows].astype(np.float32) @ -embedding
        ranking = np.argsort(negative_scores)[:count]
        return ids[rows[ranking]]

    def _build_gpu_replica(self) -> GpuIndexReplica | None:
        gpu_index = try_create_gpu_index(self.sq8_index.d)
        if gpu_index is None:
            return None
        replica = GpuIndexReplica(gpu_index)
        ids = get_id_view(self.sq8_index)
        for offset in range(0, len(ids), GPU_UPLOAD_BATCH_SIZE):
            batch_ids = ids[offset : offset + GPU_UPLOAD_BATCH_SIZE]
            replica.add_embeddings(batch_ids, self._sq8_storage.reconstruct_n(offset, len(batch_ids)))
        return replica


def _compute_projection(sample: FloatArray) -> FloatArray:
    """Return the principal axes of `sample`, randomly rotated so that all PQ subspaces have equal variance."""
    dimensions = sample.shape[1]
    max_dimensions = PROJECTED_DIMENSIONS if dimensions <= WIDE_EMBEDDING_THRESHOLD else WIDE_PROJECTED_DIMENSIONS
    projected_dimensions = min(dimensions - dimensions % 2, max_dimensions)  # each subquantizer takes two
    random_matrix = np.random.default_rng(0).normal(size=(projected_dimensions, projected_dimensions))
    rotation, _ = np.linalg.qr(random_matrix)
    _, eigenvectors = np.linalg.eigh(sample.T @ sample)  # in ascending order of eigenvalue
    principal_axes = eigenvectors[:, -projected_dimensions:]
    return (principal_axes @ rotation).astype(np.float32)


def _remove_pq_codes(pq_index: Any, ids: IntArray) -> None:
    """Remove `ids`, and zero the freed slots in the last block of each inverted list.

    FAISS leaves the old codes in those slots, and combines the next codes with them by bitwise OR.
    """
    inverted_lists: Any = faiss.downcast_InvertedLists(pq_index.invlists)
    previous_sizes = [inverted_lists.list_size(list_index) for list_index in range(inverted_lists.nlist)]
    zero_code = np.zeros(pq_index.code_size, np.uint8)
    pq_index.remove_ids(faiss.IDSelectorBatch(ids))
    for list_index, previous_size in enumerate(previous_sizes):
        size = inverted_lists.list_size(list_index)
        full_block_count, used_slot_count = divmod(size, inverted_lists.n_per_block)
        if used_slot_count and size < previous_size:
            block_count = full_block_count + 1
            codes = faiss.rev_swig_ptr(inverted_lists.get_codes(list_index), block_count * inverted_lists.block_size)
            last_block = codes.reshape(block_count, -1)[full_block_count:]
            for slot in range(used_slot_count, inverted_lists.n_per_block):
                inverted_lists.packer.pack_1(zero_code, slot, last_block)
