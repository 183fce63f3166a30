"""The exact k-nearest-neighbor graph of a set of embeddings, in bounded memory.

FAISS would compute each similarity twice, and again to find the minimum. Here each tile of the symmetric similarity
matrix is computed once, and updates both its rows and its columns.
"""

from dataclasses import dataclass

import numpy as np

from runtime.common.types import FloatArray, IntArray

TILE_SIZE = 1024
# Both lie outside the range of a cosine similarity.
SELF_SIMILARITY = 2
PADDING_SIMILARITY = -2


@dataclass(frozen=True)
class NeighborGraph:
    indices: IntArray  # (n, k), by descending similarity; each embedding is its first neighbor
    min_similarities: FloatArray  # (n,), the similarity to the farthest embedding


class _TopNeighbors:
    """The k most similar neighbors so far of each embedding, by descending similarity."""

    def __init__(self, embedding_count: int, neighbor_count: int) -> None:
        self.indices = np.zeros((embedding_count, neighbor_count), int)
        self.similarities = np.full((embedding_count, neighbor_count), -np.inf, np.float32)

    def merge_candidates(self, rows: IntArray, candidate_indices: IntArray, similarities: FloatArray) -> None:
        """Add a candidate neighbor for each element of `rows`, which must be sorted and may repeat."""
        neighbor_count = self.indices.shape[1]
        unique_rows, first_offsets, candidate_counts = np.unique(rows, return_index=True, return_counts=True)
        padding = ((0, 0), (0, candidate_counts.max(initial=0)))
        merged_indices = np.pad(self.indices[unique_rows], padding)
        merged_similarities = np.pad(self.similarities[unique_rows], padding, constant_values=PADDING_SIMILARITY)

        merged_rows = np.repeat(np.arange(len(unique_rows)), candidate_counts)
        merged_columns = neighbor_count + np.arange(len(rows)) - np.repeat(first_offsets, candidate_counts)
        merged_indices[merged_rows, merged_columns] = candidate_indices
        merged_similarities[merged_rows, merged_columns] = similarities

        top_columns = np.argsort(-merged_similarities)[:, :neighbor_count]
        self.indices[unique_rows] = np.take_along_axis(merged_indices, top_columns, 1)
        self.similarities[unique_rows] = np.take_along_axis(merged_similarities, top_columns, 1)


def build_neighbor_graph(embeddings: FloatArray, neighbor_count: int) -> NeighborGraph:
    """Return the `neighbor_count` nearest neighbors, or all if there are fewer, of L2-normalized `embeddings`."""
    embedding_count = len(embeddings)
    neighbor_count = min(neighbor_count, embedding_count)
    neighbors = _TopNeighbors(embedding_count, neighbor_count)
    min_similarities = np.ones(embedding_count, np.float32)
    blocks = [slice(start, start + TILE_SIZE) for start in range(0, embedding_count, TILE_SIZE)]

    # The diagonal tiles come first. They give each row a threshold that rejects most entries of the other tiles.
    for block in blocks:
        tile = embeddings[block] @ embeddings[block].T
        min_similarities[block] = tile.min(1)
        np.fill_diagonal(tile, SELF_SIMILARITY)
        threshold_rank = max(0, len(tile) - neighbor_count)
        thresholds = np.partition(tile, threshold_rank)[:, threshold_rank, None]
        rows, columns = np.divmod(np.flatnonzero(tile >= thresholds), len(tile))
        neighbors.merge_candidates(rows + block.start, columns + block.start, tile[rows, columns])

    for block_index, row_block in enumerate(blocks):
        for column_block in blocks[block_index + 1 :]:
            tile = embeddings[row_block] @ embeddings[column_block].T
            min_similarities[row_block] = np.minimum(min_similarities[row_block], tile.min(1))
            min_similarities[column_block] = np.minimum(min_similarities[column_block], tile.min(0))

            row_thresholds = neighbors.similarities[row_block, -1:]
            rows, columns = np.divmod(np.flatnonzero(tile > row_thresholds), tile.shape[1])
            neighbors.merge_candidates(rows + row_block.start, columns + column_block.start, tile[rows, columns])

            column_thresholds = neighbors.similarities[column_block, -1].copy()  # contiguous, for a faster comparison
            rows, columns = np.divmod(np.flatnonzero(tile > column_thresholds), tile.shape[1])
            order = columns.argsort()
            rows = rows[order]
            columns = columns[order]
            neighbors.merge_candidates(columns + column_block.start, rows + row_block.start, tile[rows, columns])
    return NeighborGraph(neighbors.indices, min_similarities)
