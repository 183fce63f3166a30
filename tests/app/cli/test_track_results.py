"""`track` keeps its results when the drawing is stopped, and does not accumulate boxes in memory."""

import signal
import tracemalloc
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from app.cli import track
from app.settings import Settings
from tests.support import factories
from tests.support.media import write_test_video
from tracking.engines.offline import CameraResults, ResultChunk
from tracking.single_camera.sighting_builder import Observation
from tracking.video.source_discovery import MANIFEST_FILE_NAME

CHUNK_FRAME_COUNT = 250
FPS = 25


@pytest.fixture
def run_track(monkeypatch, models):
    """Return a function that runs `track` on generated chunks: each has a 10 s sighting on every other frame."""
    monkeypatch.setattr(track, "load_models", lambda _: models)
    monkeypatch.setattr(track, "open_gallery", lambda directory, *_, **__: closing(factories.open_gallery(directory)))
    write_test_video("door.mp4")

    def generate_chunks(chunk_count, on_chunk):
        for index in range(chunk_count):
            times = [(index * CHUNK_FRAME_COUNT + offset) / FPS for offset in range(CHUNK_FRAME_COUNT)]
            observations = [Observation(str(index), time, np.array([10, 10, 40, 80, 0.9])) for time in times[::2]]
            update = factories.make_sighting_update(str(index), factories.ANN, "door", times[0], times[-2])
            yield ResultChunk(times[-1], {"door": CameraResults(times, observations)}, [update])
            on_chunk()

    def run_with_chunks(chunk_count, write_videos=False, on_chunk=lambda: None):
        @contextmanager
        def yield_chunks(*_):
            yield generate_chunks(chunk_count, on_chunk)

        monkeypatch.setattr(track, "_process_locally", yield_chunks)
        return track.run_tracking(Settings(), ["door.mp4"], Path("out"), None, "global", [], write_videos)

    return run_with_chunks


@pytest.mark.serial
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_video_rendering_preserves_rows_and_report(run_track, monkeypatch, signal_number):
    run_track(1, write_videos=True)
    assert Path("out/door.mp4").exists()
    drawn_boxes = []

    def draw_and_stop(image, box, *_):
        drawn_boxes.append(box)
        assert signal.getsignal(signal_number) not in (signal.SIG_DFL, signal.default_int_handler)
        signal.raise_signal(signal_number)

    monkeypatch.setattr("tracking.video.annotation.draw_box", draw_and_stop)
    assert run_track(2, write_videos=True)["frames"] == 2 * CHUNK_FRAME_COUNT
    assert drawn_boxes == [[10, 10, 30, 70]]
    assert {path.name for path in Path("out").iterdir()} == {"door.txt", "report.html", MANIFEST_FILE_NAME}
    assert np.loadtxt("out/door.txt", delimiter=",")[:, 0].tolist() == list(range(1, 2 * CHUNK_FRAME_COUNT))


def test_boxes_and_frame_times_do_not_accumulate_in_memory(run_track):
    def measure_memory():
        """Return the bytes that this file has allocated, which are the frame times and the observations."""
        statistics = tracemalloc.take_snapshot().statistics("filename")
        return sum(entry.size for entry in statistics if entry.traceback[0].filename == __file__)

    sizes = []
    tracemalloc.start()
    try:
        run_track(10, on_chunk=lambda: sizes.append(measure_memory()))
    finally:
        tracemalloc.stop()
    assert 0 < sizes[-1] < 2 * sizes[0]
    assert len(np.loadtxt("out/door.txt", delimiter=",")) == 10 * CHUNK_FRAME_COUNT - 1
