"""Read frames from RTSP streams."""

import errno
import math
import ssl
import time
from collections.abc import Iterator
from contextlib import closing

import av
from av.container import InputContainer

from runtime.common.errors import UserError
from runtime.common.redaction import redact_url
from tracking.video.decoder import DECODER_OPTIONS, DecodedFrameGenerator, Decoder, get_pts_seconds, is_damaged
from tracking.video.frame import Frame, FrameGenerator
from tracking.video.frame_clock import get_next_utc_time
from tracking.video.gpu_decoder import (
    GpuDecodingError,
    is_gpu_decoding_enabled,
    open_container,
    record_source_fallback,
    reserve_gpu_session,
)
from tracking.video.packet_dropper import PacketDropper
from tracking.video.rtsp_url import format_ffmpeg_url

STREAM_OPTIONS = DECODER_OPTIONS | {
    "protocol_whitelist": "rtsp,rtsps,tcp,tls",
    "rtsp_transport": "tcp",
    "allowed_media_types": "video",
    "fpsprobesize": "0",  # frames are timed by their timestamps, so probing the frame rate would only add latency
}
OPEN_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 5
KEYFRAME_TIMEOUT_SECONDS = 15
RECOVERY_TIMEOUT_SECONDS = 2  # for a keyframe after a damaged frame, since a camera may damage every frame
MAX_DRIFT_SECONDS = 3  # of the stream's timestamps behind the monotonic clock
NO_VIDEO_CAUSE = "the stream sends no video"


def read_stream_frames(camera: str, url: str, on_gpu: bool = False) -> FrameGenerator:
    """Yield the frames of one connection to `url`, with UTC timestamps. Raise UserError if the stream fails.

    Frames are timed by their PTS. A PTS that does not increase, lies in the future, or lags by MAX_DRIFT_SECONDS is
    resynchronized with the clock.
    """
    pts_offset = 0.0  # the monotonic time of PTS 0
    monotonic_time = -math.inf
    utc_time = -math.inf
    with closing(_decode_stream_with_fallback(url, on_gpu)) as decoded_frames:
        for decoded, decoder in decoded_frames:
            now = time.monotonic()
            pts = get_pts_seconds(decoded) or 0.0
            earliest_time = max(monotonic_time, now - MAX_DRIFT_SECONDS)
            if not earliest_time < pts_offset + pts <= now:
                pts_offset = now - pts
            monotonic_time = pts_offset + pts
            utc_time = get_next_utc_time(monotonic_time, utc_time)
            yield Frame(camera, utc_time, decoded, decoder.pixel_aspect)


def check_stream(url: str) -> None:
    """Raise UserError unless `url` delivers a frame, with the decoder that tracking will use."""
    with closing(read_stream_frames("", url, is_gpu_decoding_enabled())) as frames:
        if next(frames, None) is None:
            message = f"the camera {redact_url(url)} ended its stream before the first frame"
            raise UserError(message, "camera_unreachable")


def _open_stream(url: str, on_gpu: bool) -> InputContainer:
    ca_file = ssl.get_default_verify_paths().cafile  # honors SSL_CERT_FILE, which FFmpeg does not
    options = STREAM_OPTIONS | ({"ca_file": ca_file} if ca_file else {})
    timeouts = (OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
    deadline = time.monotonic() + OPEN_TIMEOUT_SECONDS
    try:
        return open_container(format_ffmpeg_url(url), on_gpu, options=options, timeout=timeouts)
    except av.FFmpegError as error:
        cause = error.strerror
        if time.monotonic() >= deadline:  # FFmpeg reports a server that accepts but never responds as invalid data
            cause = "the server does not answer"
        elif error.errno == errno.EIO and url.startswith("rtsps:"):
            cause = "TLS failed; if the certificate is self-signed, add it to the file that SSL_CERT_FILE names"
        raise _create_camera_error(url, cause) from None


def _decode_stream_with_fallback(url: str, on_gpu: bool) -> DecodedFrameGenerator:
    """If NVDEC fails, reconnect and decode on the CPU."""
    with reserve_gpu_session(on_gpu) as has_session:
        if has_session:
            try:
                yield from _decode_stream(url, on_gpu=True)
                return
            except GpuDecodingError as error:
                record_source_fallback(str(error))
    yield from _decode_stream(url, on_gpu=False)


def _decode_stream(url: str, on_gpu: bool) -> DecodedFrameGenerator:
    with _open_stream(url, on_gpu) as container:
        decoder = Decoder(container, f"the camera {redact_url(url)}")
        decoder.stream.codec_context.thread_count = 1  # each camera already has a thread
        for decoded in _decode_packets(container, decoder, url):
            yield decoded, decoder


def _decode_packets(container: InputContainer, decoder: Decoder, url: str) -> Iterator[av.VideoFrame]:
    """Omit damaged frames and the frames predicted from them, whose artifacts would cause false matches."""
    read_start_time = time.monotonic()
    last_frame_time = read_start_time
    damage_time = None
    packet_dropper = PacketDropper()
    try:
        for packet in container.demux(decoder.stream):
            wait_seconds = time.monotonic() - read_start_time
            # When a read times out, FFmpeg returns the stale packet in its buffer, and then waits a second time.
            if wait_seconds >= READ_TIMEOUT_SECONDS and packet.size:
                raise _create_camera_error(url, NO_VIDEO_CAUSE)
            if packet_dropper.should_drop(packet, wait_seconds):
                read_start_time = time.monotonic()
                continue
            for frame in decoder.decode_packet(packet):
                if is_damaged(frame):
                    damage_time = damage_time or time.monotonic()
                elif frame.key_frame:
                    damage_time = None
                if damage_time is None or time.monotonic() - damage_time > RECOVERY_TIMEOUT_SECONDS:
                    yield frame
                last_frame_time = time.monotonic()
            read_start_time = time.monotonic()
            if read_start_time - last_frame_time > KEYFRAME_TIMEOUT_SECONDS:
                raise UserError(f"the video of the camera {redact_url(url)} does not decode", "camera_unreachable")
    except av.FFmpegError as error:
        cause = NO_VIDEO_CAUSE if isinstance(error, av.ExitError) else error.strerror
        raise _create_camera_error(url, cause) from None


def _create_camera_error(url: str, cause: str | None) -> UserError:
    """`cause` must not be the str() of an FFmpegError, which includes the URL and its password."""
    return UserError(f"cannot reach the camera {redact_url(url)}: {cause}", "camera_unreachable")
