"""Reading streams from a real RTSP server, with faults injected by a proxy."""

import base64
import hashlib
import itertools
import socket
import subprocess
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing
from pathlib import Path
from urllib.parse import quote

import av
import numpy as np
import pytest

from runtime.common.errors import TooLargeError, UserError
from runtime.common.redaction import redact_url
from tests.support.media import (
    FPS,
    FRAME_SIZE,
    GOP_SIZE,
    decode_frame_number,
    run_loopback_server,
    run_rtsp_proxy,
    write_resizing_video,
    write_test_video,
)
from tests.support.processes import find_free_port, require_executable, run_rtsp_server
from tracking.video import decoder, rtsp_source
from tracking.video.file_source import check_video_file, open_video_file
from tracking.video.rtsp_source import check_stream, read_stream_frames
from tracking.video.rtsp_url import normalize_camera_url
from tracking.video.source_discovery import find_sources

COMMON_CODECS = ["h264", "h265", "mjpeg"]
CODECS = [*COMMON_CODECS, "mpeg4"]
PASSWORD = "s3cret@#/?% ü+"
LOGIN = f"viewer:{quote(PASSWORD, safe='')}"
LOOP_FRAME_COUNT = 50
DAMAGED_FRAME_INDICES = (13, 14)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    port = find_free_port()
    frame_numbers = range(LOOP_FRAME_COUNT)
    with chdir(tmp_path_factory.mktemp("cameras")):
        paths = [write_test_video(f"{codec}.mp4", codec, frame_numbers) for codec in CODECS]
        for codec in ("h264", "h265"):
            paths.append(write_resizing_video(f"resizing-{codec}.mp4", codec, [FRAME_SIZE, (320, 192)]))
        paths.append(write_test_video("intra-refresh.mp4", "h264", frame_numbers, **{"intra-refresh": "1"}))
        paths.append(write_test_video("anamorphic.mp4", "h264", size=(80, 96), **{"x264-params": "sar=2/1"}))
        # mediamtx accepts a password that contains / ? or % only as a hash.
        password_hash = "sha256:" + base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
        with run_rtsp_server(port, [path.resolve() for path in paths], password_hash):
            yield port


def generate_proxied_frames(port, camera, modify_packet=lambda packet: None, frame_count=25):
    with run_rtsp_proxy(port, modify_packet) as proxy_port:
        url = f"rtsp://{LOGIN}@127.0.0.1:{proxy_port}/{camera}"
        with closing(read_stream_frames(camera, url)) as frames:
            yield from itertools.islice(frames, frame_count)


def run_concurrently(function, *argument_lists):
    """Return the result for each combination of arguments. Streams play in real time, so a serial run is slow."""
    cases = list(itertools.product(*argument_lists))
    with ThreadPoolExecutor(len(cases)) as pool:
        return dict(zip(cases, pool.map(lambda case: function(*case), cases), strict=True))


def capture_stream_error(url):
    with pytest.raises(UserError) as error_info:
        check_stream(url)
    return error_info.value


def test_connecting_between_keyframes_yields_only_complete_frames(port):
    def read_frames(camera, dropped_frame_count):
        def drop_first_frames(packet):
            if packet.frame_index < dropped_frame_count:
                packet.payload = b""

        return list(generate_proxied_frames(port, camera, drop_first_frames, 15))

    # Of two connections that start half a GOP apart, at least one starts between keyframes.
    for case, frames in run_concurrently(read_frames, [*CODECS, "intra-refresh"], (0, GOP_SIZE // 2)).items():
        frame_numbers = [decode_frame_number(frame) for frame in frames]
        assert None not in frame_numbers, case
        assert (np.diff(frame_numbers) % LOOP_FRAME_COUNT).tolist() == [1] * 14, case


def drop_payload(packet):
    if packet.frame_index in DAMAGED_FRAME_INDICES:
        packet.payload = b""


def corrupt_payload(packet):
    if packet.frame_index in DAMAGED_FRAME_INDICES:
        packet.payload = packet.payload[:12] + bytes(byte ^ 0x55 for byte in packet.payload[12:])


def test_stream_recovers_from_lost_and_corrupt_packets(port):
    def read_frames(camera, modify_packet):
        return list(generate_proxied_frames(port, camera, modify_packet, 32))

    for case, frames in run_concurrently(read_frames, CODECS, (drop_payload, corrupt_payload)).items():
        assert len(frames) == 32, case
        assert None not in [decode_frame_number(frame) for frame in frames[-5:]], case


@pytest.mark.parametrize(("timeout_seconds", "expects_damaged_frames"), [(2, False), (0, True)])
def test_damaged_frames_are_omitted_until_the_recovery_timeout(monkeypatch, timeout_seconds, expects_damaged_frames):
    path = write_test_video("a.h264")
    with open_video_file(path) as container:
        packet = list(container.demux())[13]
    content = bytearray(path.read_bytes())
    del content[packet.pos + packet.size // 3 : packet.pos + packet.size]
    path.write_bytes(content)
    monkeypatch.setattr(rtsp_source, "_open_stream", lambda *_: open_video_file(path))
    monkeypatch.setattr(rtsp_source, "RECOVERY_TIMEOUT_SECONDS", timeout_seconds)
    frame_numbers = [decode_frame_number(frame) for frame in read_stream_frames("", "rtsp://127.0.0.1/a")]
    assert frame_numbers[:13] == [*range(13)]
    assert frame_numbers[-10:] == [*range(20, 30)]
    assert (len(frame_numbers) > 23) == expects_damaged_frames


def test_undecodable_video_is_rejected(monkeypatch):
    with av.open(write_test_video("valid.mp4")) as source, av.open("invalid.mp4", "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                invalid_slice = b"\x41".ljust(packet.size - 4, b"\xff")
                packet.update(len(invalid_slice).to_bytes(4) + invalid_slice)
                packet.stream = stream
                output.mux(packet)
    monkeypatch.setattr(rtsp_source, "KEYFRAME_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(rtsp_source, "_open_stream", lambda *_: av.open("invalid.mp4"))
    with pytest.raises(UserError, match="does not decode"):
        check_stream("rtsp://127.0.0.1/invalid")
    with pytest.raises(UserError, match="none of its frames decode"):
        check_video_file(Path("invalid.mp4"))


def test_resolution_changes_and_non_square_pixels_are_supported(port):
    expected_shapes = {
        "resizing-h264": {(96, 160, 3), (192, 320, 3)},
        "resizing-h265": {(96, 160, 3), (192, 320, 3)},
        "anamorphic": {(96, 160, 3)},
    }

    def read_frames(camera):
        return list(generate_proxied_frames(port, camera, frame_count=15))

    for (camera,), frames in run_concurrently(read_frames, expected_shapes).items():
        assert {frame.to_image().shape for frame in frames} == expected_shapes[camera]
        assert None not in [decode_frame_number(frame) for frame in frames], camera


def test_frame_times_increase_and_follow_the_clock_despite_invalid_rtp_timestamps(port, monkeypatch):
    frame_ticks = 90_000 // FPS
    hour_ticks = 90_000 * 3600
    timestamp_functions = {
        "wraparound": lambda index: (index - 20) * frame_ticks,
        "restart": lambda index: index % 20 * frame_ticks + hour_ticks * (index < 20),
        "jump": lambda index: index * frame_ticks + hour_ticks * (index >= 20),
        "missing": lambda index: 0,
        "too slow": lambda index: index,
        "too fast": lambda index: index * frame_ticks * 10,
    }

    def read_times(camera, fault):
        def replace_timestamp(packet):
            packet.timestamp = timestamp_functions[fault](packet.frame_index)

        return [(frame.time, time.time()) for frame in generate_proxied_frames(port, camera, replace_timestamp, 35)]

    monkeypatch.setattr(rtsp_source, "MAX_DRIFT_SECONDS", 0.3)
    for case, times in run_concurrently(read_times, COMMON_CODECS, timestamp_functions).items():
        frame_times, arrival_times = np.array(times).T
        assert len(frame_times) == 35, case
        assert (np.diff(frame_times) > 0).all(), case
        assert np.abs(frame_times - arrival_times).max() < 0.8, case


def test_stalled_stream_times_out(port, monkeypatch):
    def measure_timeout(camera, sent_frame_count):
        last_packet_time = time.monotonic()

        def drop_later_frames(packet):
            nonlocal last_packet_time
            if packet.frame_index >= sent_frame_count:
                packet.payload = b""
            else:
                last_packet_time = time.monotonic()

        with pytest.raises(UserError, match="sends no video"):
            list(generate_proxied_frames(port, camera, drop_later_frames, 1000))
        return time.monotonic() - last_packet_time

    monkeypatch.setattr(rtsp_source, "OPEN_TIMEOUT_SECONDS", 1.5)
    monkeypatch.setattr(rtsp_source, "READ_TIMEOUT_SECONDS", 1.5)
    for (camera, sent_frame_count), seconds in run_concurrently(measure_timeout, COMMON_CODECS, (0, 20)).items():
        assert seconds < (2.8 if sent_frame_count else 5), (camera, sent_frame_count)


def test_unresponsive_server_times_out(monkeypatch):
    monkeypatch.setattr(rtsp_source, "OPEN_TIMEOUT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UserError, match="does not answer"):
        check_stream(f"rtsp://127.0.0.1:{listener.getsockname()[1]}/a")


def test_stream_with_too_many_pixels_is_rejected(port, monkeypatch):
    monkeypatch.setattr(decoder, "MAX_FRAME_PIXELS", 20_000)
    with pytest.raises(TooLargeError, match=r"viewer:\*\*\*@.* 320 x 192"):
        list(generate_proxied_frames(port, "resizing-h264"))


@pytest.mark.parametrize("login", [f"viewer:{PASSWORD}", LOGIN], ids=["raw", "encoded"])
def test_raw_and_encoded_passwords_authenticate(port, login):
    url = f"rtsp://{login}@127.0.0.1:{port}/mjpeg"
    (source,) = find_sources([url])
    assert source.camera == "mjpeg"
    with closing(source.read_frames(0)) as frames:
        assert decode_frame_number(next(frames)) is not None
    assert "s3cret" not in f"{source} {redact_url(url)} {redact_url(source.url)}"


def test_long_password_of_symbols_authenticates_by_digest(monkeypatch):
    monkeypatch.setenv("MTX_RTSPAUTHMETHODS", "digest")
    port = find_free_port()
    password = "!$(*+;<=>@#[]^&" * 5
    with run_rtsp_server(port, [write_test_video("a.mp4", "mjpeg")], password):
        assert find_sources([f"rtsp://viewer:{password}@127.0.0.1:{port}/a"])[0].camera == "a"


def test_rtsps_requires_a_trusted_certificate(monkeypatch):
    arguments = "req -x509 -newkey rsa:2048 -nodes -keyout server.key -out server.crt -subj /CN=camera"
    arguments += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require_executable("openssl"), *arguments.split()], check=True)
    address = f"127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("MTX_RTSPENCRYPTION", "optional")
    monkeypatch.setenv("MTX_RTSPSADDRESS", address)
    with run_rtsp_server(find_free_port(), [write_test_video("a.mp4", "mjpeg")]):
        assert "SSL_CERT_FILE" in str(capture_stream_error(f"rtsps://{address}/a"))
        monkeypatch.setenv("SSL_CERT_FILE", "server.crt")
        assert find_sources([f"rtsps://{address}/a"])[0].camera == "a"


def test_streams_with_the_same_path_get_unique_camera_names(port):
    with run_rtsp_proxy(port) as proxy_port:
        sources = find_sources([f"rtsp://{LOGIN}@127.0.0.1:{number}/mjpeg" for number in (port, proxy_port)])
    assert [source.camera for source in sources] == [f"127.0.0.1-{port}-mjpeg", f"127.0.0.1-{proxy_port}-mjpeg"]


def test_duplicate_explicit_camera_name_is_rejected(port):
    with pytest.raises(UserError, match="both be the camera 'door'"):
        find_sources([f"door=rtsp://{LOGIN}@127.0.0.1:{port}/{path}" for path in ("mjpeg", "mpeg4")])


def test_errors_and_logs_omit_the_password(port, capfd, caplog):
    caplog.set_level(1)
    with run_loopback_server(lambda connection: connection.sendall(b"SSH-2.0\r\n")) as ssh_port:
        expected_causes = {
            f"rtsp://viewer:s3cret@#/?@127.0.0.1:{port}/h264": "401",
            f"rtsp://{LOGIN}@127.0.0.1:{port}/absent?token=s3cret": "404",
            f"rtsp://{LOGIN}@127.0.0.1:{port}/no such path": "400 Bad Request",
            f"rtsp://{LOGIN}@127.0.0.1:{find_free_port()}/a": "refused",
            f"rtsp://{LOGIN}@127.0.0.1:{ssh_port}/a": "cannot reach",
        }
        errors = run_concurrently(capture_stream_error, map(normalize_camera_url, expected_causes)).values()
    for error, expected_cause in zip(errors, expected_causes.values(), strict=True):
        assert expected_cause in str(error)
        assert "s3cret" not in "".join(traceback.format_exception(error))
    assert "s3cret" not in "".join(capfd.readouterr()) + caplog.text


def run_redirect_server(location):
    def send_redirect(connection):
        connection.recv(4096)
        connection.sendall(f"RTSP/1.0 302 Moved\r\nCSeq: 1\r\nLocation: {location}\r\n\r\n".encode())

    return run_loopback_server(send_redirect)


def test_redirect_to_an_rtsp_url_is_followed(port):
    with run_redirect_server(f"rtsp://{LOGIN}@127.0.0.1:{port}/mjpeg") as redirect_port:
        assert find_sources([f"rtsp://127.0.0.1:{redirect_port}/door"])[0].camera == "door"


@pytest.mark.parametrize("location", ["file://{path}", "concat:{path}", "{path}", "http://127.0.0.1:{http_port}/a.mp4"])
def test_redirect_to_another_protocol_is_rejected(location):
    http_requests = []
    path = write_test_video("private.mp4").resolve()
    with (
        run_loopback_server(lambda connection: http_requests.append(connection.recv(4096))) as http_port,
        run_redirect_server(location.format(path=path, http_port=http_port)) as redirect_port,
    ):
        assert capture_stream_error(f"rtsp://127.0.0.1:{redirect_port}/a").code == "camera_unreachable"
    assert http_requests == []
