"""Dropping packets when decoding is slower than real time."""

from fractions import Fraction
from types import SimpleNamespace

import pytest

from tracking.video import packet_dropper

FPS = 25
PACKET_COUNT = 2500


@pytest.mark.parametrize(
    ("decode_seconds", "clock_ratio", "min_decoded_fraction"), [(0.01, 1, 1), (0.01, 1.02, 1), (0.08, 1, 0.3)]
)
def test_lag_is_bounded_without_needless_drops(monkeypatch, decode_seconds, clock_ratio, min_decoded_fraction):
    now = 0.0
    lags = []
    dropper = packet_dropper.PacketDropper()
    monkeypatch.setattr(packet_dropper, "time", SimpleNamespace(monotonic=lambda: now))
    for index in range(PACKET_COUNT):
        send_time = index / FPS * clock_ratio
        wait_seconds = max(0, send_time - now)
        now = max(now, send_time)
        packet = SimpleNamespace(dts=index, time_base=Fraction(1, FPS), is_keyframe=index % FPS == 0)
        if not dropper.should_drop(packet, wait_seconds):
            lags.append(now - send_time)
            now += decode_seconds
    assert len(lags) >= min_decoded_fraction * PACKET_COUNT
    assert max(lags) <= packet_dropper.MAX_LAG_SECONDS
