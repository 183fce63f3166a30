from tests.support.in_process import retained_heap, single_compute_thread  # noqa: F401
