"""CMC, mAP, re-ranking and threshold calibration. The metrics are compared with torchreid's."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.demo_data import load_person_crop
from reid.datasets.loaders import Sample
from reid.evaluation import knn
from reid.evaluation.metrics import score_ranking
from reid.evaluation.reranking import iterate_reranked_rows
from reid.inference import Embedder
from reid.spec import REID_SPEC
from runtime.common.embeddings import l2_normalize
from runtime.common.errors import UserError
from runtime.common.images import read_image, resize_image, write_image
from runtime.training.augmentation import apply_color_jitter
from runtime.verified_export import export_onnx
from tests.support.in_process import invoke_cli
from tests.support.reference_models import load_torchreid_module
from tracking.association.thresholds import resolve_thresholds


def test_cmc_and_map_match_worked_example():
    queries = [Sample(Path(), person, "0") for person in "129"]
    gallery = [Sample(Path(), person, camera) for person, camera in ("10", "21", "11", "31", "12")]
    # Person 1 matches at ranks 2 and 4, ignoring the query's camera. Person 2 matches at rank 2. Person 9 is omitted.
    metrics = score_ranking(np.array([[5, 4, 3, 2, 1]] * 3), queries, gallery)
    assert (metrics["rank-1"], metrics["rank-5"], metrics["mAP"]) == (0, 100, 50)
    metrics = score_ranking(np.array([[0, 4, 5, 2, 1], [0, 5, 0, 0, 0], [0] * 5]), queries, gallery)
    assert (metrics["rank-1"], metrics["mAP"]) == (100, 87.5)


def generate_embeddings(seed, sample_count, person_count):
    """Return noisy embeddings around a center for each person, with their person and camera indices."""
    generator = np.random.default_rng(seed)
    people, cameras = generator.integers(0, [person_count, 3], (sample_count, 2)).T
    centers = generator.normal(size=(person_count, 24))
    return l2_normalize(centers[people] + generator.normal(size=(sample_count, 24))), people, cameras


@pytest.mark.filterwarnings("ignore:Cython")
@pytest.mark.parametrize("seed", range(3))
def test_cmc_and_map_match_torchreid(seed):
    embeddings, people, cameras = generate_embeddings(seed, sample_count=300, person_count=90)
    samples = [Sample(Path(), str(person), str(camera)) for person, camera in zip(people, cameras, strict=True)]
    similarities = embeddings[:80] @ embeddings[80:].T
    expected_cmc, expected_map = load_torchreid_module("metrics/rank.py").evaluate_rank(
        -similarities, people[:80], people[80:], cameras[:80], cameras[80:], use_cython=False
    )
    metrics = score_ranking(similarities, samples[:80], samples[80:])
    assert list(metrics.values()) == pytest.approx([*100 * expected_cmc[[0, 4, 9, 19]], 100 * expected_map], abs=0.006)


@pytest.mark.parametrize(("sample_count", "tile_size"), [(400, 1024), (400, 48), (14, 1024)])
def test_reranking_matches_torchreid(sample_count, tile_size, monkeypatch):
    monkeypatch.setattr(knn, "TILE_SIZE", tile_size)
    embeddings, _, _ = generate_embeddings(0, sample_count, person_count=30)
    queries, gallery = np.split(embeddings, [sample_count // 5])
    distances = [2 - 2 * left @ right.T for left, right in ((queries, gallery), (queries, queries), (gallery, gallery))]
    expected_distances = load_torchreid_module("utils/rerank.py").re_ranking(*distances)
    assert 1 - np.array(list(iterate_reranked_rows(queries, gallery))) == pytest.approx(expected_distances, abs=1e-4)


@given(st.integers(1, 120), st.integers(1, 25), st.integers(1, 50), st.integers(1, 200))
def test_neighbor_graph_is_exact_with_duplicates(embedding_count, neighbor_count, tile_size, distinct_count):
    generator = np.random.default_rng(embedding_count)
    distinct_embeddings = l2_normalize(generator.normal(size=(distinct_count, 8)))
    embeddings = distinct_embeddings[generator.integers(distinct_count, size=embedding_count)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(knn, "TILE_SIZE", tile_size)
        graph = knn.build_neighbor_graph(embeddings, neighbor_count)
    similarities = embeddings @ embeddings.T
    expected_similarities = -np.sort(-similarities)[:, :neighbor_count]
    np.testing.assert_allclose(np.take_along_axis(similarities, graph.indices, 1), expected_similarities, 0, 1e-5)
    assert graph.indices[:, 0].tolist() == list(range(embedding_count))
    assert all(len(set(row)) == len(row) for row in graph.indices.tolist())
    np.testing.assert_allclose(graph.min_similarities, similarities.min(1), 0, 1e-5)


def test_eval_command_reranks_and_marks_true_and_false_matches():
    generator = np.random.default_rng(0)
    for person, name in enumerate(("light-coat", "dark-coat")):
        for camera in "12":
            crop = apply_color_jitter(load_person_crop(name), generator, 0.5)
            write_image(Path(f"crops/{person}/cam{camera}/a.png"), crop)
    metrics = json.loads(invoke_cli("eval", "reid", "crops", "--layout", "folders", "--rerank", "--picture", "top.png"))
    assert (metrics["rank-1"], metrics["mAP"], metrics["re-ranked mAP"]) == (100, 100, 100)
    border_colors = read_image(Path("top.png"))[3, 38::76].tolist()  # the top edge of each tile of the first row
    assert border_colors[:4] == [[255, 255, 255], [0, 170, 0], [220, 0, 0], [220, 0, 0]]


def test_calibrate_command_writes_thresholds_with_stated_false_match_rate():
    generator = np.random.default_rng(0)
    person_count = 170
    for person in range(person_count):
        crop = resize_image(generator.integers(0, 256, (4, 1, 3), np.uint8), 32, 64)
        for camera in "12":
            write_image(Path(f"crops/{person}/c{camera}.png"), apply_color_jitter(crop, generator, 0.3))
    export_onnx(REID_SPEC, "resnet18-stripes", Path("model.onnx"))
    Path("model.card.json").unlink()
    original_fingerprint = Embedder("model.onnx").weights.fingerprint
    with pytest.raises(UserError, match="need 50 people"):
        invoke_cli("models", "calibrate", "crops", "--half", "first", "--reid", "model.onnx")
    result = json.loads(invoke_cli("models", "calibrate", "crops", "--reid", "model.onnx"))
    assert result["thresholds_fit"]["people"] == person_count

    embedder = Embedder("model.onnx")
    assert embedder.weights.fingerprint == original_fingerprint
    embeddings = embedder.embed_files(sorted(Path("crops").rglob("*.png")))
    people = np.arange(2 * person_count) // 2
    impostor_similarities = (embeddings @ embeddings.T)[people[:, None] != people]
    threshold = resolve_thresholds(embedder, association_window_seconds=1).association_threshold
    expected_rate = result["thresholds_fit"]["false_match_rates"]["link_score"]
    assert np.mean(impostor_similarities > threshold) == pytest.approx(expected_rate, rel=0.2)
