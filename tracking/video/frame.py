"""A decoded frame, and the limit on a camera's analyzed frame rate."""

import math
import threading
from collections.abc import Generator
from dataclasses import dataclass

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from runtime.common.types import Image

MAX_CACHED_REFORMATTERS = 16
LUMA_PLANE_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "nv12")  # plane 0 is 8-bit luma
MIN_INTERVAL_FRACTION = 0.95  # of 1 / max_fps, which tolerates jitter in timestamps


class _ReformatterCache(threading.local):
    """Creating a reformatter costs more than a conversion, and reformatters are not thread-safe."""

    def __init__(self) -> None:
        self._reformatters: dict[tuple[object, ...], VideoReformatter] = {}

    def convert_frame(self, frame: av.VideoFrame, pixel_format: str, width: int, height: int) -> av.VideoFrame:
        key = (frame.width, frame.height, frame.format.name, pixel_format, width, height)
        if key not in self._reformatters:
            if len(self._reformatters) >= MAX_CACHED_REFORMATTERS:
                self._reformatters.clear()
            self._reformatters[key] = VideoReformatter()
        return self._reformatters[key].reformat(frame, width, height, pixel_format, threads=1)


_reformatter_cache = _ReformatterCache()


@dataclass(frozen=True)
class Frame:
    camera: str
    time: float  # UTC seconds, strictly increasing for each camera
    decoded: av.VideoFrame  # as stored: before rotation and aspect correction
    pixel_aspect: float = 1  # width / height of a stored pixel

    @property
    def quarter_turns(self) -> int:
        """The number of counterclockwise 90-degree rotations that make the frame upright."""
        return round(self.decoded.rotation / 90) % 4

    @property
    def is_mirrored(self) -> bool:
        """Whether the frame must be flipped vertically before its rotation, as for a phone's front camera."""
        side_data = self.decoded.side_data.get("DISPLAYMATRIX") if self.quarter_turns else None
        if side_data is None:
            return False
        display_matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
        return bool(np.linalg.det(display_matrix[:2, :2]) < 0)

    @property
    def display_width(self) -> int:
        """The width with square pixels, before rotation."""
        return round(self.decoded.width * self.pixel_aspect)

    def apply_orientation(self, stored_image: Image) -> Image:
        """Flip and rotate an image that has the stored orientation, so that it is upright."""
        image = stored_image[::-1] if self.is_mirrored else stored_image
        return np.ascontiguousarray(np.rot90(image, self.quarter_turns))

    def convert_pixel_format(self, pixel_format: str) -> av.VideoFrame:
        """Both sides are rounded up to even numbers, which chroma-subsampled formats require."""
        width = self.decoded.width + self.decoded.width % 2
        height = self.decoded.height + self.decoded.height % 2
        return _reformatter_cache.convert_frame(self.decoded, pixel_format, width, height)

    def to_image(self) -> Image:
        """Return upright RGB of shape (height, width, 3), with square pixels. Each call converts the frame again."""
        rgb_frame = _reformatter_cache.convert_frame(self.decoded, "rgb24", self.display_width, self.decoded.height)
        return self.apply_orientation(rgb_frame.to_ndarray())

    def get_luma(self) -> Image:
        """Return luma of shape (height, width) in the stored orientation; for LUMA_PLANE_FORMATS, without a copy."""
        if self.decoded.format.name in LUMA_PLANE_FORMATS:
            plane = self.decoded.planes[0]
        else:
            plane = self.convert_pixel_format("nv12" if self.decoded.format.name == "cuda" else "gray").planes[0]
        padded_rows = np.frombuffer(memoryview(plane), np.uint8).reshape(-1, plane.line_size)
        return padded_rows[: plane.height, : plane.width]


FrameGenerator = Generator[Frame, None, None]


class FrameRateLimiter:
    """Selects at most `max_fps` frames per second from one camera."""

    def __init__(self, max_fps: float) -> None:
        self._min_interval = MIN_INTERVAL_FRACTION / max_fps
        self._last_timestamp = -math.inf

    def should_process(self, timestamp: float) -> bool:
        """Call once for each frame. A `timestamp` that goes back, after a step of the system clock, is accepted."""
        if 0 <= timestamp - self._last_timestamp < self._min_interval:
            return False
        self._last_timestamp = timestamp
        return True
