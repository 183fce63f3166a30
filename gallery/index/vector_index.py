"""The interface of an in-memory inner-product index, and the FAISS helpers that its implementations share."""

from typing import Any, Protocol

import faiss
import numpy as np

from runtime.common.types import FloatArray, IntArray


class VectorIndex(Protocol):
    """Embeddings are L2-normalized float32, and ids are int64. Implementations are not thread-safe."""

    def __len__(self) -> int: ...

    def add_embeddings(self, ids: IntArray, embeddings: FloatArray) -> None:
        """Add `embeddings`, shape (n, dimensions). `ids`, shape (n,), must ascend, also from one call to the next."""

    def remove_ids(self, ids: IntArray) -> None:
        """Remove those of `ids` that are in the index."""

    def search(
        self, embedding: FloatArray, count: int, include_ids: IntArray | None, exclude_ids: IntArray
    ) -> IntArray:
        """Return up to `count` ids in descending order of similarity to `embedding`, shape (dimensions,).

        The result is limited to `include_ids`, unless that is None. Neither id array may contain duplicates.
        """

    def search_from_id(self, embeddings: FloatArray, count: int, first_id: int) -> IntArray:
        """Return up to `count` nearest ids >= `first_id` for each row of `embeddings`, in an array of any shape.

        Neighbors with a low similarity may be missed.
        """


def limit_faiss_threads() -> None:
    """Keep FAISS's OpenMP threads from spinning on the cores that inference needs. Applies to the calling thread."""
    faiss.omp_set_num_threads(1)


def get_id_view(id_map_index: Any) -> IntArray:
    """Return the ids of a faiss.IndexIDMap without copying them. The view is valid until the index changes."""
    if not id_map_index.ntotal:
        return np.empty(0, np.int64)
    return faiss.rev_swig_ptr(id_map_index.id_map.data(), id_map_index.ntotal)


def search_with_filter(
    faiss_index: Any,
    parameters: Any,
    embedding: FloatArray,
    count: int,
    include_ids: IntArray | None,
    exclude_ids: IntArray,
) -> IntArray:
    """Implement `VectorIndex.search` on `faiss_index`. Sets the selector of `parameters`, a faiss.SearchParameters."""
    # FAISS holds raw pointers to selectors, so each needs a Python reference until the search returns.
    listed_ids = exclude_ids if include_ids is None else np.setdiff1d(include_ids, exclude_ids, assume_unique=True)
    batch_selector = faiss.IDSelectorBatch(listed_ids)
    selector = faiss.IDSelectorNot(batch_selector) if include_ids is None else batch_selector
    if include_ids is not None or len(exclude_ids):
        parameters.sel = selector
    _, ids = faiss_index.search(embedding[None], count, params=parameters)
    return ids[ids >= 0]
