"""Decode the video stream of an open container, tolerating damaged packets."""

from collections.abc import Generator
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from runtime.common.errors import TooLargeError, UserError
from tracking.video.gpu_decoder import GpuDecodingError, record_source_fallback

MIN_FRAME_SIDE = 16
MAX_FRAME_PIXELS = 40_000_000  # 8K has 35 million
MAX_PIXEL_ASPECT = 4
# FFmpeg decodes frames while it probes a container, before Decoder can check their size. 10% is added for its padding.
DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS * 11 // 10)}
# These decoders output only complete frames, even if the stream uses intra refresh instead of keyframes.
SELF_SYNCHRONIZING_CODECS = ("h264", "hevc")


def select_video_stream(container: InputContainer, source_name: str) -> av.VideoStream:
    """Return the first decodable video stream that is neither cover art nor thumbnails."""
    still_image_flags = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & still_image_flags]
    if not streams:
        raise UserError(f"{source_name} has no video stream")
    for stream in streams:
        if stream.codec_context is not None:
            return stream
    raise UserError(f"the video of {source_name} is in a codec that FFmpeg does not decode")


class Decoder:
    """Outputs frames from the first complete frame on. `source_name` appears in error messages."""

    def __init__(self, container: InputContainer, source_name: str) -> None:
        self.stream = select_video_stream(container, source_name)
        self.is_last_packet_damaged = False
        self._source_name = source_name
        self._context = self.stream.codec_context
        self._uses_gpu = self._context.is_hwaccel
        self._is_synchronized = self._context.codec.canonical_name in SELF_SYNCHRONIZING_CODECS
        self._container_aspect = self.stream.sample_aspect_ratio
        self._container_overrides_aspect = self._container_aspect != self._context.sample_aspect_ratio
        self._check_frame_size(self._context.width, self._context.height)

    @property
    def pixel_aspect(self) -> float:
        """Width / height of a pixel. As in players, the container's value overrides the bitstream's, which can vary."""
        bitstream_aspect = None if self._container_overrides_aspect else self._context.sample_aspect_ratio
        aspect = float(bitstream_aspect or self._container_aspect or 1)
        return aspect if 1 / MAX_PIXEL_ASPECT <= aspect <= MAX_PIXEL_ASPECT else 1

    def decode_packet(self, packet: "av.Packet[Any] | None") -> list[av.VideoFrame]:
        """Return the frames that `packet` completes; None flushes. Raise GpuDecodingError if NVDEC fails."""
        is_keyframe = packet is not None and packet.is_keyframe
        try:
            frames = self.stream.decode(packet)
        except av.FFmpegError as error:
            self._check_frame_size(self._context.width, self._context.height)
            # Starting between keyframes gives InvalidDataError on any decoder; other errors may come from NVDEC.
            if self._uses_gpu and (is_keyframe or not isinstance(error, av.InvalidDataError | av.EOFError)):
                raise GpuDecodingError(f"NVDEC failed on {self._source_name}: {error.strerror}") from None
            self.is_last_packet_damaged = True  # decoding recovers at the next keyframe
            return []
        if self._uses_gpu and frames and frames[0].format.name != "cuda":
            self._uses_gpu = False  # FFmpeg has switched to its software decoder
            video_format = f"{self._context.codec.canonical_name}, {frames[0].format.name}"
            record_source_fallback(f"NVDEC has no session for {self._source_name} ({video_format})")
        self.is_last_packet_damaged = (packet is not None and packet.is_corrupt) or any(map(is_damaged, frames))
        if is_keyframe and not self._context.has_b_frames:
            self._is_synchronized = True  # not every decoder sets key_frame on its output
        complete_frames = []
        for frame in frames:
            self._check_frame_size(frame.width, frame.height)
            self._is_synchronized = self._is_synchronized or frame.key_frame
            if self._is_synchronized:
                complete_frames.append(frame)
        return complete_frames

    def _check_frame_size(self, width: int, height: int) -> None:
        """A side of 0 means that the size is not known yet."""
        description = f"{self._source_name} has frames of {width} x {height} pixels"
        if width * height > MAX_FRAME_PIXELS:
            raise TooLargeError(f"{description}; scale them down to {MAX_FRAME_PIXELS:,} pixels at most")
        if 0 < min(width, height) < MIN_FRAME_SIDE:
            raise UserError(f"{description}; each side must have at least {MIN_FRAME_SIDE}")


DecodedFrameGenerator = Generator[tuple[av.VideoFrame, Decoder], None, None]


def is_damaged(frame: av.VideoFrame) -> bool:
    return frame.is_corrupt or bool(frame.decode_error_flags)


def get_pts_seconds(frame: av.VideoFrame) -> float | None:
    """Return FFmpeg's best-effort timestamp in seconds. `frame.pts` is out of order in AVI files with B-frames."""
    ticks = frame.best_effort_timestamp
    return None if ticks is None or not frame.time_base else float(ticks * frame.time_base)
