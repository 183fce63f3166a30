"""Bound a stream's latency when decoding is slower than real time."""

import math
import time
from typing import Any

import av

MAX_LAG_SECONDS = 0.5
MAX_DROP_SECONDS = 5  # for streams without keyframes
MAX_DTS_STEP_SECONDS = 2  # a larger step between two packets is a discontinuity
MAX_IDLE_READ_COUNT = 5


class PacketDropper:
    """Once packets lag by more than MAX_LAG_SECONDS, drops them undecoded until a keyframe that does not lag."""

    def __init__(self) -> None:
        self._clock_offset = math.inf  # monotonic time minus DTS, when no packets are queued
        self._previous_dts = -math.inf
        self._drop_start_time: float | None = None
        self._idle_read_count = 0

    def should_drop(self, packet: "av.Packet[Any]", wait_seconds: float) -> bool:
        """Call once for each packet. `wait_seconds` is how long the read of `packet` blocked."""
        if packet.dts is None or not packet.time_base:
            return self._drop_start_time is not None and bool(packet.size)
        now = time.monotonic()
        dts = float(packet.dts * packet.time_base)
        dts_step = dts - self._previous_dts
        self._previous_dts = dts
        packet_offset = now - dts

        # If consecutive reads block, no packets are queued here: the lag is in the camera's clock or the network.
        self._idle_read_count = self._idle_read_count + 1 if wait_seconds > dts_step / 2 else 0
        is_steady = 0 < dts_step < MAX_DTS_STEP_SECONDS and self._idle_read_count < MAX_IDLE_READ_COUNT
        self._clock_offset = min(self._clock_offset, packet_offset) if is_steady else packet_offset
        if self._drop_start_time is not None and now - self._drop_start_time > MAX_DROP_SECONDS:
            self._clock_offset = packet_offset
            self._drop_start_time = None

        if packet_offset - self._clock_offset > MAX_LAG_SECONDS:
            if self._drop_start_time is None:
                self._drop_start_time = now
        elif packet.is_keyframe:
            self._drop_start_time = None
        return self._drop_start_time is not None
