"""Exact nearest-neighbor search, for small galleries."""

from typing import Any

import faiss
import numpy as np

from gallery.index.vector_index import get_id_view, search_with_filter
from runtime.common.types import FloatArray, IntArray


class FlatIndex:
    """A VectorIndex that stores float32 embeddings and scans all of them."""

    def __init__(self, dimensions: int) -> None:
        self._flat_index: Any = faiss.IndexFlatIP(dimensions)
        self._id_map_index = faiss.IndexIDMap(self._flat_index)

    def __len__(self) -> int:
        return int(self._id_map_index.ntotal)

    def add_embeddings(self, ids: IntArray, embeddings: FloatArray) -> None:
        self._id_map_index.add_with_ids(embeddings, ids)

    def remove_ids(self, ids: IntArray) -> None:
        self._id_map_index.remove_ids(faiss.IDSelectorBatch(ids))

    def search(
        self, embedding: FloatArray, count: int, include_ids: IntArray | None, exclude_ids: IntArray
    ) -> IntArray:
        parameters = faiss.SearchParameters()
        return search_with_filter(self._id_map_index, parameters, embedding, count, include_ids, exclude_ids)

    def search_from_id(self, embeddings: FloatArray, count: int, first_id: int) -> IntArray:
        ids = get_id_view(self._id_map_index)
        first_row = int(np.searchsorted(ids, first_id))
        if first_row == len(ids):
            return np.empty(0, np.int64)
        stored_values = faiss.rev_swig_ptr(self._flat_index.get_xb(), len(ids) * self._flat_index.d)
        candidates = stored_values.reshape(len(ids), -1)[first_row:]
        _, neighbor_rows = faiss.knn(embeddings, candidates, min(count, len(candidates)), faiss.METRIC_INNER_PRODUCT)
        return ids[first_row + neighbor_rows]
