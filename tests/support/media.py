"""Small test videos whose frames encode their frame numbers, and an RTSP proxy that injects faults."""

import select
import shutil
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np

from tracking.video.frame import Frame

FPS = 25
GOP_SIZE = 10
FRAME_SIZE = (160, 96)
MAX_FRAME_NUMBER = 49  # that decode_frame_number recognizes
RTP_HEADER = struct.Struct("!4sI4s")  # flags and sequence number, timestamp, SSRC
# By codec: the encoder, its default pixel format and its options.
ENCODERS = {
    "h264": ("libx264", "yuv420p", {"preset": "veryfast", "bf": "0", "crf": "12", "sc_threshold": "0"}),
    "h265": ("libx265", "yuv420p", {"x265-params": "bframes=0:crf=12:scenecut=0:open-gop=0:pools=none:log-level=none"}),
    # RTP carries JPEG only with the standard Huffman tables.
    "mjpeg": ("mjpeg", "yuvj420p", {"huffman": "default", "force_duplicated_matrix": "1", "qmax": "3"}),
    "qtrle": ("qtrle", "rgb24", {}),
    "mpeg4": ("mpeg4", "yuv420p", {"qmax": "3"}),
}


@cache
def _create_texture():
    width, height = FRAME_SIZE
    return cv2.resize(np.random.default_rng(0).integers(0, 255, (8, 40), np.uint8), (4 * width, height))


def render_frame(frame_number, size=FRAME_SIZE):
    """Return a scrolling texture, so that a frame that is decoded without its reference frame is visibly wrong."""
    gray_image = np.roll(_create_texture(), -7 * frame_number, axis=1)[:, : FRAME_SIZE[0]]
    return cv2.resize(np.dstack([gray_image] * 3), size)


@cache
def _render_reference_frames():
    return [render_frame(frame_number) for frame_number in range(MAX_FRAME_NUMBER + 1)]


def decode_frame_number(frame):
    """Return the number that `frame` was rendered with, or None if it is blank or has decoding artifacts."""
    image = cv2.resize(frame.to_image(), FRAME_SIZE)
    error_counts = [np.count_nonzero(cv2.absdiff(image, reference) > 24) for reference in _render_reference_frames()]
    return int(np.argmin(error_counts)) if min(error_counts) < 0.01 * image.size else None


def add_video_stream(container, codec="h264", size=FRAME_SIZE, pixel_format=None, **options):
    encoder, default_pixel_format, default_options = ENCODERS[codec]
    options = default_options | {"g": str(GOP_SIZE)} | options
    stream = container.add_stream(encoder, FPS, options, width=size[0], height=size[1])
    stream.codec_context.pix_fmt = pixel_format or default_pixel_format
    stream.codec_context.thread_count = 1  # more would split a JPEG into slices, which FFmpeg does not send over RTP
    return stream


def encode_frames(stream, frame_numbers):
    """Return the packets of the rendered frames, each with its frame number as PTS."""
    size = (stream.codec_context.width, stream.codec_context.height)
    packets = []
    for frame_number in frame_numbers:
        frame = av.VideoFrame.from_ndarray(render_frame(frame_number, size), "rgb24")
        frame.pts = frame_number
        frame.time_base = Fraction(1, FPS)
        packets += stream.encode(frame)
    return packets + stream.encode()


def write_test_video(
    path, codec="h264", frame_numbers=range(30), muxer_options=None, packet_slice=slice(None), **options
):
    """Write the packets in `packet_slice` to `path`, and return it as a Path. `options` go to add_video_stream."""
    with av.open(Path(path), "w", container_options=muxer_options) as container:
        stream = add_video_stream(container, codec, **options)
        container.mux(encode_frames(stream, frame_numbers)[packet_slice])
    return Path(path)


def copy_packets(source_container, output_container, output_stream):
    for packet in source_container.demux(video=0):
        if packet.size:
            packet.stream = output_stream
            output_container.mux(packet)


def remux_video(source_path, output_path, rotation=0, hflip=False, pixel_aspect=None):
    """Copy the video stream to another container, with a display matrix and a container-level `pixel_aspect`."""
    with av.open(source_path) as source, av.open(output_path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip=hflip)
        copy_packets(source, output, stream)
    return Path(output_path)


def write_resizing_video(path, codec, sizes):
    """Write one GOP at each of `sizes`, with in-band parameter sets, as a camera sends them."""
    segment_paths = []
    for index, size in enumerate(sizes):
        frame_numbers = range(index * GOP_SIZE, (index + 1) * GOP_SIZE)
        segment_paths.append(write_test_video(f"{path}.{index}.ts", codec, frame_numbers, size=size))
    with av.open(segment_paths[0]) as template, av.open(path, "w") as output:
        stream = output.add_stream_from_template(template.streams.video[0])
        for segment_path in segment_paths:
            with av.open(segment_path) as segment:
                copy_packets(segment, output, stream)
    return Path(path)


def create_video_files(*paths):
    """Write a two-frame MPEG-TS video to each of `paths`, creating its parent directories."""
    original_path = write_test_video("original.ts", frame_numbers=range(2))
    for path in paths:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(original_path, path)


class RtpPacket:
    """A packet in the proxy. `frame_index` counts from the start of the connection; an empty `payload` drops it."""

    def __init__(self, frame_index, data):
        self.frame_index = frame_index
        self.payload = data[RTP_HEADER.size :]
        self._prefix, self.timestamp, self._ssrc = RTP_HEADER.unpack_from(data)

    def __bytes__(self):
        return RTP_HEADER.pack(self._prefix, self.timestamp % 2**32, self._ssrc) + self.payload


@contextmanager
def run_loopback_server(handle_connection):
    """Yield a port on which `handle_connection(connection)` serves the first client."""

    def serve_first_client():
        with suppress(OSError), listener.accept()[0] as connection:
            handle_connection(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve_first_client, daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join(5)


def run_rtsp_proxy(server_port, modify_packet=lambda packet: None):
    """Yield the port of a proxy that passes each RtpPacket to `modify_packet`, and drops RTCP sender reports."""

    def forward_traffic(client):
        with socket.create_connection(("127.0.0.1", server_port)) as server:
            frame_index = 0
            while True:
                readable_sockets, _, _ = select.select([client, server], [], [])
                if client in readable_sockets:
                    if not (request := client.recv(4096)):
                        return
                    server.sendall(request)
                elif not (first_byte := server.recv(1)):
                    return
                elif first_byte != b"$":
                    client.sendall(first_byte + _read_rtsp_response(server))
                else:
                    channel, size = struct.unpack("!BH", server.recv(3, socket.MSG_WAITALL))
                    data = server.recv(size, socket.MSG_WAITALL)
                    if channel == 0:
                        packet = RtpPacket(frame_index, data)
                        modify_packet(packet)
                        frame_index += data[1] >> 7  # the marker bit, which is set on a frame's last packet
                        if packet.payload:
                            client.sendall(struct.pack("!cBH", b"$", 0, len(bytes(packet))) + bytes(packet))

    return run_loopback_server(forward_traffic)


def _read_rtsp_response(server):
    headers = b""
    while not headers.endswith(b"\r\n\r\n") and (byte := server.recv(1)):
        headers += byte
    content_length = int(headers.partition(b"Content-Length:")[2].partition(b"\r")[0] or 0)
    return headers + (server.recv(content_length, socket.MSG_WAITALL) if content_length else b"")


def make_frame(image, timestamp=0, camera="a", pixel_format="yuv420p", **reformat_options):
    """Return a Frame of the RGB `image`, as if it had been decoded in `pixel_format`."""
    rgb_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
    return Frame(camera, timestamp, rgb_frame.reformat(format=pixel_format, **reformat_options))
