"""Timestamps of live frames when the system clock steps."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from runtime.common.errors import UserError
from tests.support.media import FPS, write_test_video
from tracking.video import file_source, frame_clock, rtsp_source
from tracking.video.frame import FrameRateLimiter

STEP_FRAME = 25


@pytest.fixture
def clock(monkeypatch):
    """Simulated time, with `offset` as the difference between the system clock and the monotonic clock."""
    clock = SimpleNamespace(now=100.0, offset=1.7e9)
    clock.monotonic = lambda: clock.now
    clock.time = lambda: clock.now + clock.offset
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in (file_source, rtsp_source, frame_clock):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(frame_clock, "FRAME_CLOCK", frame_clock.FrameClock())
    monkeypatch.setattr(rtsp_source, "_open_stream", lambda *_: file_source.open_video_file(Path("a.mp4")))
    write_test_video("a.mp4", frame_numbers=range(100))
    return clock


def read_timestamps(clock, step_seconds):
    timestamps = []
    for index, frame in enumerate(rtsp_source.read_stream_frames("", "rtsp://127.0.0.1/a")):
        timestamps.append(frame.time)
        clock.now += 1 / FPS
        clock.offset += step_seconds * (index == STEP_FRAME)
    return timestamps


@pytest.mark.parametrize("step_seconds", [-60, 60])
def test_clock_step_does_not_change_the_analysis_rate(clock, step_seconds):
    timestamps = read_timestamps(clock, step_seconds)
    assert (np.diff(timestamps) > 0).all()
    assert sum(map(FrameRateLimiter(10).should_process, timestamps)) in (34, 35)
    assert timestamps[-1] - clock.time() == pytest.approx(max(0, -step_seconds), abs=0.2)


def test_backward_step_is_slewed_until_the_clocks_agree(clock):
    read_timestamps(clock, -60)
    clock.now += 60 / frame_clock.SLEW_RATE
    assert frame_clock.FRAME_CLOCK.get_time() == clock.time()


def test_large_backward_step_restarts_the_connection_at_the_new_time(clock):
    limiter = FrameRateLimiter(10)
    assert limiter.should_process(clock.time())
    with pytest.raises(UserError, match="stepped back by 3600 seconds"):
        read_timestamps(clock, -3600)
    timestamps = read_timestamps(clock, 0)
    assert timestamps[-1] == pytest.approx(clock.time(), abs=0.1)
    assert sum(map(limiter.should_process, timestamps)) == 34


def test_looped_video_keeps_playing_after_a_backward_step(clock):
    frames = file_source.loop_video_frames("", Path("a.mp4"))
    first_frame = next(frames)
    started_at = clock.now
    clock.offset -= 60
    assert next(frames).time > first_frame.time
    assert clock.now - started_at == pytest.approx(1 / FPS)
