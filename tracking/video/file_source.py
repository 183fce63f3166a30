"""Read frames from video files."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import av
from av.container import InputContainer

from runtime.common.errors import UserError
from tracking.video.decoder import (
    DECODER_OPTIONS,
    DecodedFrameGenerator,
    Decoder,
    get_pts_seconds,
    select_video_stream,
)
from tracking.video.frame import Frame, FrameGenerator
from tracking.video.frame_clock import get_next_utc_time
from tracking.video.gpu_decoder import GpuDecodingError, open_container, record_source_fallback, reserve_gpu_session

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".flv", ".wmv", ".asf"),
    *(".h264", ".264", ".h265", ".265", ".hevc"),
)
# Containers only: a playlist, a concat script or a MOV's data references would make FFmpeg open other files.
FILE_OPTIONS = DECODER_OPTIONS | {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,h264,hevc",
    "protocol_whitelist": "file",
    "enable_drefs": "0",
}
# A difference between consecutive timestamps that is outside this range is invalid.
MIN_FRAME_INTERVAL_SECONDS = 1e-4
MAX_FRAME_INTERVAL_SECONDS = 24 * 3600
DEFAULT_FPS = 25
TS_PACKET_SIZES = (188, 192, 204)  # bytes

WarningCallback = Callable[[str], object]


def ignore_warning(_message: str) -> None:
    """The default WarningCallback."""


def open_video_file(path: Path, on_gpu: bool = False) -> InputContainer:
    """Raise UserError unless `path` is a readable container with a video stream."""
    try:
        # FFmpeg would parse a prefix of a str as a protocol name, but not a prefix of a Path.
        container = open_container(Path(path), on_gpu, options=FILE_OPTIONS)
    except (av.FFmpegError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else _describe_unreadable_file(path)
        raise UserError(f"cannot read the video file {path}: {cause}") from None
    try:
        select_video_stream(container, str(path))
    except UserError:
        container.close()
        raise
    return container


def check_video_file(path: Path) -> int:
    """Raise UserError unless a frame of `path` decodes. Return the frame count in its header, or 0 if it has none."""
    with open_video_file(path) as container:
        decoder = Decoder(container, str(path))
        if next(_decode_packets(container, decoder, ignore_warning), None) is None:
            raise UserError(f"cannot read the video file {path}: none of its frames decode")
        return decoder.stream.frames


def read_video_frames(
    camera: str,
    paths: Sequence[Path],
    start_time: float,
    on_gpu: bool = False,
    on_warning: WarningCallback = ignore_warning,
) -> FrameGenerator:
    """Yield the frames of the consecutive files `paths`, the first with the timestamp `start_time` (seconds).

    The nominal frame rate replaces missing and invalid timestamps. `on_warning` is called after each damaged file.
    """
    frame_time = start_time
    nominal_interval = 0.0
    for path in paths:
        previous_pts = None
        warnings: list[str] = []
        with closing(_decode_file_with_fallback(path, on_gpu, warnings.append)) as decoded_frames:
            for decoded, decoder in decoded_frames:
                pts = get_pts_seconds(decoded)
                interval = 0 if pts is None or previous_pts is None else pts - previous_pts
                is_valid = MIN_FRAME_INTERVAL_SECONDS <= interval <= MAX_FRAME_INTERVAL_SECONDS
                frame_time += interval if is_valid else nominal_interval
                previous_pts = pts
                nominal_interval = _get_nominal_interval(decoder.stream)
                yield Frame(camera, frame_time, decoded, decoder.pixel_aspect)
        for warning in warnings:
            on_warning(f"{path} {warning}")


def loop_video_frames(camera: str, path: Path) -> FrameGenerator:
    """Simulate a live camera by playing `path` repeatedly in real time."""
    utc_time = -math.inf
    while True:
        for frame in read_video_frames(camera, [path], time.monotonic() + 0.05):
            time.sleep(max(0, frame.time - time.monotonic()))
            utc_time = get_next_utc_time(frame.time, utc_time)
            yield replace(frame, time=utc_time)


def _describe_unreadable_file(path: Path) -> str:
    with path.open("rb") as file:
        first_box_type = file.read(8)[4:]
    if first_box_type == b"ftyp":
        return "the file is damaged; an MP4 or MOV that was cut short lacks the index that is needed to read it"
    return "the file is damaged, or is not a video"


def _decode_file_with_fallback(path: Path, on_gpu: bool, on_warning: WarningCallback) -> DecodedFrameGenerator:
    """If NVDEC fails, decode the file again on the CPU and continue at the same frame number."""
    frame_count = 0
    with reserve_gpu_session(on_gpu) as has_session:
        if has_session:
            try:
                with closing(_decode_file(path, on_warning, on_gpu=True)) as decoded_frames:
                    for decoded_frame in decoded_frames:
                        yield decoded_frame
                        frame_count += 1
                return
            except GpuDecodingError as error:
                record_source_fallback(str(error))
    with closing(_decode_file(path, on_warning, on_gpu=False)) as decoded_frames:
        yield from islice(decoded_frames, frame_count, None)


def _decode_file(path: Path, on_warning: WarningCallback, on_gpu: bool) -> DecodedFrameGenerator:
    with open_video_file(path, on_gpu) as container:
        decoder = Decoder(container, str(path))
        for decoded in _decode_packets(container, decoder, on_warning):
            yield decoded, decoder


def _decode_packets(
    container: InputContainer, decoder: Decoder, on_warning: WarningCallback
) -> Iterator[av.VideoFrame]:
    """Yield all frames, including damaged frames, so that frame numbers match those of other programs."""
    frame_count = 0
    intact_frame_count = None  # before the first damaged packet
    end_seconds = 0.0
    try:
        for packet in container.demux():  # includes audio, which may outlast the video and counts toward the duration
            ticks = packet.dts if packet.pts is None else packet.pts
            if ticks is not None:
                end_seconds = max(end_seconds, (ticks + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream is decoder.stream:
                frames = decoder.decode_packet(packet)
                if decoder.is_last_packet_damaged and intact_frame_count is None and frame_count:
                    intact_frame_count = frame_count
                frame_count += len(frames)
                yield from frames
    except av.FFmpegError as error:
        frames = decoder.decode_packet(None)
        yield from frames
        on_warning(f"is damaged, and breaks off after frame {frame_count + len(frames)}: {error.strerror}")
        return
    if not frame_count:
        on_warning("has no frames that decode")
    elif _is_truncated(container, decoder.stream, end_seconds):
        on_warning(f"is cut short; its first {frame_count} frames are kept")
    elif intact_frame_count is not None:
        on_warning(f"is damaged after frame {intact_frame_count}; the {frame_count} frames that decode are kept")


def _is_truncated(container: InputContainer, stream: av.VideoStream, end_seconds: float) -> bool:
    """`end_seconds` is the end of the last packet. Frame counts are unreliable in trimmed and variable-rate files."""
    file_size = container.size or 0
    if container.format.name == "mpegts":
        return file_size > 0 and all(file_size % packet_size for packet_size in TS_PACKET_SIZES)
    if "mov" in container.format.name:
        entries = stream.index_entries
        return len(entries) > 0 and 0 < file_size < entries[-1].pos + entries[-1].size
    if container.format.name == "avi":  # FFmpeg scales an AVI's duration to the remaining file size
        declared_seconds = stream.frames * float(stream.time_base)
    elif container.duration_estimation_method == "stream":
        declared_seconds = (container.duration or 0) / av.time_base
    else:
        return False
    return declared_seconds - end_seconds > max(0.25, 2 * _get_nominal_interval(stream))


def _get_nominal_interval(stream: av.VideoStream) -> float:
    return max(1 / float(stream.guessed_rate or DEFAULT_FPS), MIN_FRAME_INTERVAL_SECONDS)
