"""Embeddings are L2-normalized float32 rows, so that their dot product is their cosine similarity."""

from collections.abc import Iterator

import numpy as np

from runtime.common.types import FloatArray

QUERY_BLOCK_SIZE = 256
MIN_NORM = 1e-12


def l2_normalize(embeddings: FloatArray) -> FloatArray:
    """Return `embeddings` as float32 with unit norm along the last axis. A row of zeros stays zero."""
    norms = np.linalg.norm(embeddings, axis=-1, keepdims=True)
    return np.asarray(embeddings / norms.clip(MIN_NORM), np.float32)


def iterate_similarity_rows(queries: FloatArray, gallery: FloatArray) -> Iterator[FloatArray]:
    """Yield each query's cosine similarities, with shape (len(gallery),), without allocating the full matrix."""
    for start in range(0, len(queries), QUERY_BLOCK_SIZE):
        yield from queries[start : start + QUERY_BLOCK_SIZE] @ gallery.T
