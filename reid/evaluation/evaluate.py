"""Score an embedder on queries and a gallery."""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from reid.datasets.loaders import Sample
from reid.datasets.provenance import was_trained_on
from reid.evaluation.metrics import score_ranking
from reid.evaluation.reranking import iterate_reranked_rows
from reid.inference import Embedder
from runtime.common.embeddings import iterate_similarity_rows
from runtime.common.images import read_image, resize_image, write_image
from runtime.common.types import FloatArray, Image

log = logging.getLogger(__name__)

DISPLAYED_QUERY_COUNT = 10
DISPLAYED_RESULT_COUNT = 10
WHITE = (255, 255, 255)
GREEN = (0, 170, 0)
RED = (220, 0, 0)


def evaluate_embedder(
    embedder: Embedder,
    queries: list[Sample],
    gallery: list[Sample],
    rerank: bool = False,
    visualization_path: Path | None = None,
) -> dict[str, float]:
    """Return rank-k accuracy and mAP in percent. With `rerank`, the metrics after k-reciprocal re-ranking follow.

    If `visualization_path` is given, an image of the top results of several queries is written there. With `rerank`,
    it shows the re-ranked results.
    """
    if was_trained_on(embedder.weights.card, {sample.path for sample in (*queries, *gallery)}):
        log.warning("%s was trained on images of this test set, so its scores are too high", embedder.weights.name)
    query_embeddings = embedder.embed_files([sample.path for sample in queries])
    gallery_embeddings = embedder.embed_files([sample.path for sample in gallery])
    result_images: dict[int, Image] = {}  # by query index; a later ranking overwrites an earlier one

    def visualize_rows(similarity_rows: Iterable[FloatArray]) -> Iterator[FloatArray]:
        stride = math.ceil(len(queries) / DISPLAYED_QUERY_COUNT)
        for query_index, similarities in enumerate(similarity_rows):
            if visualization_path and query_index % stride == 0:
                result_images[query_index] = _draw_results(queries[query_index], similarities, gallery)
            yield similarities

    cosine_rows = iterate_similarity_rows(query_embeddings, gallery_embeddings)
    metrics = score_ranking(visualize_rows(cosine_rows), queries, gallery)
    if rerank:
        reranked_rows = iterate_reranked_rows(query_embeddings, gallery_embeddings)
        reranked_metrics = score_ranking(visualize_rows(reranked_rows), queries, gallery)
        metrics |= {f"re-ranked {name}": value for name, value in reranked_metrics.items()}
    if visualization_path:
        write_image(visualization_path, np.vstack(list(result_images.values())))
    return metrics


def _draw_results(query: Sample, similarities: FloatArray, gallery: list[Sample]) -> Image:
    """Return a row of the query and its top results. True matches have a green border, false ones a red and a cross."""
    ranking = (gallery[index] for index in np.argsort(-similarities))
    results = [sample for sample in ranking if (sample.person, sample.camera) != (query.person, query.camera)]
    tiles = np.full((DISPLAYED_RESULT_COUNT + 1, 140, 76, 3), WHITE, np.uint8)
    for tile, sample in zip(tiles, [query, *results], strict=False):
        if sample is not query:
            tile[2:-2, 2:-2] = GREEN if sample.person == query.person else RED
        tile[6:-6, 6:-6] = resize_image(read_image(sample.path), 64, 128)
        if sample.person != query.person:
            cv2.drawMarker(tile, (60, 16), RED, cv2.MARKER_TILTED_CROSS, 12, 3)
    return np.hstack(list(tiles))
