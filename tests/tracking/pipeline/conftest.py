"""Fixtures for the pipeline's tests."""

import threading

import pytest

from tests.support.in_process import retained_heap, single_compute_thread  # noqa: F401
from tracking.engines.offline import process_sources
from tracking.video.source_discovery import find_sources


@pytest.fixture(scope="session")
def track_sample_videos(video_directory):
    """A function that runs a pipeline on the sample videos, and returns the closed sightings by camera and start."""
    sources = find_sources([str(video_directory)])
    start_times = {source.camera: 0 for source in sources}

    def run_pipeline(pipeline, max_fps=10):
        chunks = process_sources(pipeline, sources, start_times, max_fps, threading.Event())
        updates = [update for chunk in chunks for update in chunk.updates if not update.open]
        return sorted(updates, key=lambda update: (update.camera, update.start))

    return run_pipeline
