"""Write H.264 video files."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path

import av

from runtime.common.types import Image
from tracking.video.frame import FrameGenerator

TIME_BASE = Fraction(1, 90_000)


@contextmanager
def open_video_writer(path: Path) -> Iterator[Callable[[float, Image], None]]:
    """Yield `write_frame(timestamp, image)`, for seconds and RGB. The first call sets the frame size and time zero."""
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast"})
        stream.codec_context.time_base = TIME_BASE
        start_time = 0.0
        last_pts = -1

        def write_frame(timestamp: float, image: Image) -> None:
            nonlocal start_time, last_pts
            if last_pts < 0:
                start_time = timestamp
                height, width = image.shape[:2]
                stream.codec_context.height = height + height % 2
                stream.codec_context.width = width + width % 2
            last_pts = max(last_pts + 1, round((timestamp - start_time) / TIME_BASE))
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts = last_pts
            frame.time_base = TIME_BASE
            container.mux(stream.encode(frame))

        try:
            yield write_frame
        finally:
            container.mux(stream.encode())


def record_frames(frames: FrameGenerator, path: Path) -> FrameGenerator:
    """Yield `frames` unchanged while writing them to `path`, since a stream cannot be read twice."""
    with closing(frames), open_video_writer(path) as write_frame:
        for frame in frames:
            write_frame(frame.time, frame.to_image())
            yield frame
