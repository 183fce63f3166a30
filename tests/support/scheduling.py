"""A pytest plugin that starts the slowest files first, so that parallel workers finish at about the same time."""

import pytest

from runtime.process_setup import suspend_garbage_collection

# These paths take a minute or more, much of it waiting for real-time video.
SLOW_PATHS = (
    "tests/tracking/engines/",
    "tests/e2e/test_endurance.py",
    "tests/e2e/test_rtsp.py",
    "tests/app/web/",
    "tests/tracking/video/test_rtsp_source.py",
    "tests/e2e/",
    "tests/app/cli/test_cli.py",
    "tests/tracking/pipeline/",
    "tests/detector/",
    "tests/reid/",
)


def get_start_rank(item):
    """Return the index of the first entry of SLOW_PATHS that contains `item`, or else the number of entries."""
    matching_ranks = (rank for rank, path in enumerate(SLOW_PATHS) if item.nodeid.startswith(path))
    return next(matching_ranks, len(SLOW_PATHS))


def pytest_collection_modifyitems(items):
    items.sort(key=get_start_rank)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with suspend_garbage_collection():  # Collecting the tests imports PyTorch and every other large library.
        return (yield)
