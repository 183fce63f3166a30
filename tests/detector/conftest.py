from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.in_process import retained_heap, single_compute_thread  # noqa: F401


@pytest.fixture
def in_process_conversion(monkeypatch):
    """Convert checkpoints on a thread instead of in a new process. Not for ultralytics, whose import patches Pillow."""
    monkeypatch.setattr("runtime.model_resolver.ProcessPoolExecutor", lambda *_, **__: ThreadPoolExecutor(1))
