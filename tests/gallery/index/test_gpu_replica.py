"""The self-test and fallbacks of the GPU index, with the CPU simulating a faulty GPU."""

import faiss
import numpy as np
import pytest

from gallery.index import gpu_replica, ivfpq
from runtime.backends.acceleration import list_stage_statuses
from runtime.common.embeddings import l2_normalize


def get_stage_status(stage):
    return next(status for status in list_stage_statuses() if status.stage == stage)


def raise_cuda_error(*_arguments):
    raise RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")


@pytest.fixture
def simulated_faiss_gpu(monkeypatch):
    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(gpu_replica, "is_driver_installed", lambda: True)
    monkeypatch.setattr(gpu_replica, "_create_gpu_index", faiss.IndexFlatIP)


def test_device_cpu_keeps_the_index_off_the_gpu(simulated_faiss_gpu, monkeypatch):
    monkeypatch.setattr(gpu_replica, "SELF_TEST_PROGRAM", "pass")
    gpu_replica.configure_gpu_index("auto")
    assert gpu_replica.try_create_gpu_index(8) is not None
    gpu_replica.configure_gpu_index("cpu")
    assert gpu_replica.try_create_gpu_index(8) is None


def test_abort_in_faiss_moves_the_index_to_the_cpu(simulated_faiss_gpu, monkeypatch):
    monkeypatch.setattr(
        gpu_replica, "SELF_TEST_PROGRAM", "import os; os.write(2, b'Faiss assertion failed'); os.abort()"
    )
    gpu_replica.configure_gpu_index("auto")
    assert gpu_replica.try_create_gpu_index(8) is None
    assert "Faiss assertion failed" in get_stage_status("index").fallback_reason


def test_index_self_test_rejects_wrong_neighbors(simulated_faiss_gpu, monkeypatch):
    gpu_replica.run_self_test()
    monkeypatch.setattr(gpu_replica, "_create_gpu_index", lambda dimensions: faiss.IndexLSH(dimensions, 4))
    with pytest.raises(RuntimeError, match="neighbors differ"):
        gpu_replica.run_self_test()


@pytest.mark.parametrize("failing_method", ["add_with_ids", "search"])
def test_index_searches_on_the_cpu_after_a_gpu_error(monkeypatch, failing_method):
    embeddings = l2_normalize(np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32))
    monkeypatch.setattr(ivfpq, "try_create_gpu_index", faiss.IndexFlatIP)
    index = ivfpq.IvfPqIndex.train_index(embeddings, len(embeddings))
    object.__setattr__(index._gpu_replica._index, failing_method, raise_cuda_error)
    index.add_embeddings(np.arange(300), embeddings)
    assert index.search(embeddings[123], 1, None, np.empty(0, np.int64)).tolist() == [123]
    assert get_stage_status("index").method == gpu_replica.CPU_METHOD
