"""k-reciprocal re-ranking (Zhong et al., 2017) on sparse matrices, with the parameters and results of torchreid."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from reid.evaluation.knn import build_neighbor_graph
from runtime.common.embeddings import iterate_similarity_rows
from runtime.common.types import FloatArray, IntArray

RECIPROCAL_NEIGHBOR_COUNT = 20  # k1 in the paper
QUERY_EXPANSION_COUNT = 6  # k2
ORIGINAL_DISTANCE_WEIGHT = 0.3  # lambda


def iterate_reranked_rows(queries: FloatArray, gallery: FloatArray) -> Iterator[FloatArray]:
    """Yield for each query 1 minus its re-ranked distance to each gallery embedding. Both inputs are L2-normalized."""
    embeddings = np.concatenate([queries, gallery])
    graph = build_neighbor_graph(embeddings, RECIPROCAL_NEIGHBOR_COUNT + 1)
    max_distances = (1 - graph.min_similarities).clip(1e-6)

    def compute_normalized_distances(row_indices: int | IntArray, similarities: FloatArray) -> FloatArray:
        return np.square((1 - similarities) / max_distances[row_indices])

    # Row i of `features` is the k-reciprocal feature of embedding i: a distribution over its reciprocal neighbors.
    features = _find_expanded_reciprocal_neighbors(graph.indices)
    for row_index, (start, end) in enumerate(pairwise(features.indptr.tolist())):
        features.data[start:end] = embeddings[features.indices[start:end]] @ embeddings[row_index]
    entry_rows = np.repeat(np.arange(len(embeddings)), np.diff(features.indptr))
    features.data = np.exp(-compute_normalized_distances(entry_rows, features.data))
    features.data /= np.bincount(entry_rows, features.data)[entry_rows]
    expansion_matrix = _build_adjacency_matrix(graph.indices[:, :QUERY_EXPANSION_COUNT])
    features = expansion_matrix @ features / min(QUERY_EXPANSION_COUNT, len(embeddings))

    inverted_index = features[len(queries) :].tocsc()
    for query_index, similarities in enumerate(iterate_similarity_rows(queries, gallery)):
        query_entries = slice(features.indptr[query_index], features.indptr[query_index + 1])
        query_columns = features.indices[query_entries]
        starts = inverted_index.indptr[query_columns]
        ends = inverted_index.indptr[query_columns + 1]
        lengths = ends - starts
        # The concatenation of range(start, end) over the query's columns.
        offsets = np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)
        minima = np.minimum(inverted_index.data[offsets], np.repeat(features.data[query_entries], lengths))
        intersections = np.bincount(inverted_index.indices[offsets], minima, len(gallery)).astype(np.float32)
        jaccard_term = (1 - ORIGINAL_DISTANCE_WEIGHT) * intersections / (2 - intersections)
        original_term = ORIGINAL_DISTANCE_WEIGHT * (1 - compute_normalized_distances(query_index, similarities))
        yield jaccard_term + original_term


def _build_adjacency_matrix(neighbor_indices: IntArray) -> csr_array:
    """Return an (n, n) matrix whose row i is 1 at the columns `neighbor_indices[i]`."""
    row_count, neighbor_count = neighbor_indices.shape
    values = np.ones(neighbor_indices.size, np.float32)
    row_offsets = np.arange(row_count + 1) * neighbor_count
    return csr_array((values, neighbor_indices.flatten(), row_offsets), (row_count, row_count))


def _find_reciprocal_neighbors(neighbor_indices: IntArray) -> csr_array:
    adjacency = _build_adjacency_matrix(neighbor_indices)
    return adjacency * adjacency.T


def _find_expanded_reciprocal_neighbors(neighbor_indices: IntArray) -> csr_array:
    """Return a matrix whose row i is nonzero on the expanded k-reciprocal set of embedding i.

    The expansion adds the k/2-reciprocal set of each member, if more than two thirds of that set are members already.
    """
    reciprocal = _find_reciprocal_neighbors(neighbor_indices)
    half_reciprocal = _find_reciprocal_neighbors(neighbor_indices[:, : RECIPROCAL_NEIGHBOR_COUNT // 2 + 1])
    expanding_members = ((reciprocal @ half_reciprocal) * reciprocal).tocsr()
    overlap_sizes = expanding_members.data
    set_sizes = half_reciprocal.sum(1)[expanding_members.indices]
    expanding_members.data = (3 * overlap_sizes > 2 * set_sizes).astype(np.float32)
    return csr_array(reciprocal + expanding_members @ half_reciprocal)
