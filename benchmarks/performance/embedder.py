"""Compare the embedder's latency with a baseline's, and re-ranking with torchreid's, on Market-1501.

BASELINE is an ONNX embedder with an input of 256x128 pixels. torchreid's re-ranking needs about 8 GB of memory.
"""

import argparse
import importlib.util
import runpy
import time
import tracemalloc
from pathlib import Path

import cv2
import numpy as np

from app.settings import Settings
from benchmarks.timing import create_onnxruntime_session, measure_interleaved
from reid.datasets.loaders import ReidDatasetConfig, read_test_splits
from reid.evaluation.metrics import score_ranking
from reid.evaluation.reranking import iterate_reranked_rows
from reid.inference import Embedder
from reid.spec import REID_SPEC
from runtime.common.embeddings import l2_normalize
from runtime.common.images import read_image
from runtime.common.types import FloatArray, Image
from runtime.process_setup import configure_environment

TIMED_CROP_COUNT = 256
SYNTHETIC_QUERY_COUNT = 10_000
SYNTHETIC_GALLERY_COUNT = 80_000


def report_latency(embedder: Embedder, baseline_path: Path, crops: list[Image]) -> None:
    session = create_onnxruntime_session(baseline_path)

    def embed_with_baseline(batch: list[Image]) -> object:
        images = np.stack([cv2.resize(crop, (128, 256)) for crop in batch])
        return session.run(None, {"images": REID_SPEC.normalize_images(images)})

    for batch_size in (1, 8, 32):
        batches = [crops[start : start + batch_size] for start in range(0, len(crops), batch_size)]
        batch_ms, baseline_batch_ms = measure_interleaved([embedder.embed, embed_with_baseline], batches)
        crop_ms = batch_ms / batch_size
        baseline_crop_ms = baseline_batch_ms / batch_size
        print(f"Batch size {batch_size}: {crop_ms:.2f} ms per crop, baseline {baseline_crop_ms:.2f} ms")


def report_reranking_memory(queries: FloatArray, gallery: FloatArray) -> None:
    tracemalloc.start()
    query_count = sum(1 for _ in iterate_reranked_rows(queries, gallery))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"{query_count} queries, gallery of {len(gallery)}: {peak_bytes / 1e9:.2f} GB, excluding the embeddings")


def main() -> None:
    configure_environment()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", type=Path)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--reid", default=Settings().reid)
    options = parser.parse_args()
    embedder = Embedder(options.reid)
    query_samples, gallery_samples = read_test_splits(ReidDatasetConfig(layout="market1501", directory=options.market))
    report_latency(embedder, options.baseline, [read_image(sample.path) for sample in query_samples[:TIMED_CROP_COUNT]])

    queries = embedder.embed_files([sample.path for sample in query_samples])
    gallery = embedder.embed_files([sample.path for sample in gallery_samples])
    package_spec = importlib.util.find_spec("torchreid")
    assert package_spec
    reference_path = Path(str(package_spec.origin)).parent / "reid/utils/rerank.py"
    rerank_with_torchreid = runpy.run_path(str(reference_path))["re_ranking"]
    pairs = ((queries, gallery), (queries, queries), (gallery, gallery))
    rerankers = {
        "crosscam": lambda: list(iterate_reranked_rows(queries, gallery)),
        "torchreid": lambda: -rerank_with_torchreid(*(1 - left @ right.T for left, right in pairs)),
    }
    for name, rerank in rerankers.items():
        start_time = time.perf_counter()
        similarity_rows = rerank()
        elapsed_seconds = time.perf_counter() - start_time
        metrics = score_ranking(similarity_rows, query_samples, gallery_samples)
        print(f"{name} re-ranks in {elapsed_seconds:.1f} s: {metrics}")

    report_reranking_memory(queries, gallery)
    generator = np.random.default_rng(0)
    synthetic_count = SYNTHETIC_QUERY_COUNT + SYNTHETIC_GALLERY_COUNT
    source_embeddings = gallery[generator.integers(len(gallery), size=synthetic_count)]
    synthetic_embeddings = l2_normalize(source_embeddings + generator.normal(0, 0.02, source_embeddings.shape))
    report_reranking_memory(synthetic_embeddings[:SYNTHETIC_QUERY_COUNT], synthetic_embeddings[SYNTHETIC_QUERY_COUNT:])


if __name__ == "__main__":
    main()
