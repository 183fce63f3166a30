from tests.support.in_process import single_compute_thread  # noqa: F401
