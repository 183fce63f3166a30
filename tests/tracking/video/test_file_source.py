"""Reading video files as recorders and phones write them."""

import os
import struct
from pathlib import Path

import av
import numpy as np
import pytest

from runtime.common.errors import TooLargeError, UserError
from runtime.common.images import encode_jpeg
from tests.support.media import (
    FPS,
    FRAME_SIZE,
    add_video_stream,
    decode_frame_number,
    encode_frames,
    remux_video,
    render_frame,
    write_resizing_video,
    write_test_video,
)
from tracking.video.file_source import check_video_file, read_video_frames
from tracking.video.source_discovery import find_sources

FASTSTART_OPTIONS = {"movflags": "faststart"}
VIDEO_FORMATS = [
    ("a.mp4", "h264", FASTSTART_OPTIONS),
    ("a.mp4", "h264", {"movflags": "frag_keyframe+empty_moov"}),
    ("a.mov", "h265", FASTSTART_OPTIONS),
    ("a.mov", "qtrle", FASTSTART_OPTIONS),
    ("a.mkv", "h264", None),
    ("a.avi", "mpeg4", None),
    ("a.avi", "mjpeg", None),
    ("a.ts", "h264", None),
    ("a.m2ts", "h265", None),
    ("a.flv", "h264", None),
    ("a.asf", "mpeg4", None),
    ("a.mpg", "h264", None),
    ("a.h264", "h264", None),
]


def read_with_warnings(path):
    warnings = []
    frames = list(read_video_frames("", [Path(path)], 0, on_warning=warnings.append))
    return frames, warnings


def read_frames(path):
    return list(read_video_frames("", [Path(path)], 0))


def read_frame_numbers(path):
    """Also asserts that reading `path` gives no warning."""
    frames, warnings = read_with_warnings(path)
    assert warnings == []
    return [decode_frame_number(frame) for frame in frames]


@pytest.mark.parametrize(("name", "codec", "muxer_options"), VIDEO_FORMATS)
def test_format_is_detected_from_content(name, codec, muxer_options):
    write_test_video(name, codec, muxer_options=muxer_options).rename("upload")
    assert read_frame_numbers("upload") == [*range(30)]
    assert [frame.time for frame in read_frames("upload")] == pytest.approx(np.arange(30) / FPS)


@pytest.mark.parametrize(("name", "codec", "muxer_options"), VIDEO_FORMATS)
def test_truncated_file_yields_its_first_frames_and_a_warning(name, codec, muxer_options):
    path = write_test_video(name, codec, muxer_options=muxer_options)
    with av.open(path) as container:
        keyframe = [packet for packet in container.demux() if packet.size][20]
    keyframe_offset = keyframe.pos or path.stat().st_size * 2 // 3
    os.truncate(path, keyframe_offset + keyframe.size // 2)
    frames, (warning,) = read_with_warnings(path)
    assert len(frames) > 10
    assert [decode_frame_number(frame) for frame in frames[:-2]] == [*range(len(frames) - 2)]
    assert warning.startswith((f"{name} is cut short", f"{name} is damaged"))
    assert f" {len(frames)} frames" in warning


def test_mp4_truncated_before_its_index_reports_the_cause():
    os.truncate(write_test_video("a.mp4"), 5000)
    with pytest.raises(UserError, match="cut short lacks the index"):
        check_video_file(Path("a.mp4"))


def test_decoding_resumes_after_a_corrupt_packet():
    path = write_test_video("a.mp4")
    with av.open(path) as container:
        packet = list(container.demux())[13]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    frames, (warning,) = read_with_warnings(path)
    assert "damaged after frame 13" in warning
    assert [decode_frame_number(frame) for frame in frames[-10:]] == [*range(20, 30)]
    assert [round(frame.time * FPS) for frame in frames[-10:]] == [*range(20, 30)]


@pytest.mark.parametrize("codec", ["h264", "h265", "mpeg4"])
def test_frames_before_the_first_keyframe_are_skipped(codec):
    assert read_frame_numbers(write_test_video("a.ts", codec, packet_slice=slice(3, None))) == [*range(10, 30)]


def test_trimmed_file_is_not_reported_as_damaged():
    assert read_frame_numbers(write_test_video("a.mp4", frame_numbers=range(-5, 30))) == [*range(30)]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".h264"])
def test_timestamps_begin_at_start_time(video_directory, suffix):
    path = remux_video(video_directory / "door.mp4", f"door{suffix}")
    timestamps = [frame.time for frame in read_video_frames("door", [path], 100)]
    assert timestamps == pytest.approx(100 + np.arange(70) / 10)


def test_avi_with_b_frames_has_the_correct_duration():
    with av.open("a.avi", "w") as container:
        stream = container.add_stream("libx264", 25, width=64, height=64)
        for level in range(50):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), level, np.uint8), "rgb24")))
        container.mux(stream.encode())
    assert read_frames("a.avi")[-1].time == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_variable_frame_rate_timestamps_are_preserved(name):
    frame_numbers = [0, 1, 2, 10, 11, 30, 49]
    frames, warnings = read_with_warnings(write_test_video(name, "mpeg4" if name == "a.avi" else "h264", frame_numbers))
    assert [frame.time * FPS for frame in frames] == pytest.approx(frame_numbers)
    assert warnings == []


def test_decreasing_timestamp_is_replaced_by_the_nominal_rate():
    Path("concatenated.ts").write_bytes(write_test_video("a.ts").read_bytes() * 2)
    assert [frame.time for frame in read_frames("concatenated.ts")] == pytest.approx(np.arange(60) / FPS)


def test_timestamp_jump_of_years_is_replaced_by_the_nominal_rate():
    frames = read_frames(write_test_video("a.mkv", frame_numbers=[*range(29), 2 * 10**9]))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / FPS)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.h264"])
def test_anamorphic_video_is_scaled_to_square_pixels(name):
    write_test_video(name, size=(80, 96), **{"x264-params": "sar=2/1"})
    assert {frame.to_image().shape for frame in read_frames(name)} == {(96, 160, 3)}


@pytest.mark.parametrize(
    ("pixel_aspect", "rotation", "expected_shape"), [(2, 0, (96, 320)), (2, 90, (320, 96)), (999, 0, (96, 160))]
)
@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_container_aspect_overrides_the_bitstream_if_in_range(name, pixel_aspect, rotation, expected_shape):
    source_path = write_test_video("square.mp4", **{"x264-params": "sar=1/1"})
    remux_video(source_path, name, rotation, pixel_aspect=pixel_aspect)
    assert {frame.to_image().shape[:2] for frame in read_frames(name)} == {expected_shape}


def test_display_rotation_is_applied():
    original_path = write_test_video("original.mp4", frame_numbers=range(2))
    rotated_path = remux_video(original_path, "rotated.mp4", 90)
    expected = np.rot90(read_frames(original_path)[0].to_image())
    assert np.array_equal(read_frames(rotated_path)[0].to_image(), expected)


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_rotated_10_bit_video_is_upright(rotation):
    with av.open("a.mov", "w") as container:
        stream = add_video_stream(container, "h265", pixel_format="yuv420p10le")
        stream.set_display_rotation(rotation)
        container.mux(encode_frames(stream, range(2)))
    frame = read_frames("a.mov")[0]
    assert frame.decoded.format.name == "yuv420p10le"
    assert np.abs(frame.to_image() - np.rot90(render_frame(0), rotation // 90).astype(int)).mean() < 4
    width, height = FRAME_SIZE
    assert frame.get_luma().shape == (height, width)


def test_resolution_can_change_within_a_file():
    frames, warnings = read_with_warnings(write_resizing_video("a.ts", "h264", [FRAME_SIZE, (320, 192)]))
    assert [decode_frame_number(frame) for frame in frames] == [*range(20)]
    assert [frame.decoded.height for frame in frames] == [96] * 10 + [192] * 10
    assert warnings == []


def add_audio_stream(container):
    return container.add_stream("mp2" if container.format.name == "avi" else "aac", 16000, layout="mono")


def encode_silence(stream, seconds):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 16000 * seconds), np.int16), "s16", "mono")
    frame.sample_rate = 16000
    frame.pts = 0
    return stream.encode(frame) + stream.encode()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_audio_stream_can_precede_and_outlast_the_video(name):
    with av.open(name, "w") as container:
        audio_stream = add_audio_stream(container)
        video_stream = add_video_stream(container)
        container.mux(encode_silence(audio_stream, 3) + encode_frames(video_stream, range(30)))
    assert read_frame_numbers(name) == [*range(30)]


def insert_cover_art(path):
    """Insert cover art before an MP4's tracks, as tagging programs may and FFmpeg's muxer does not."""

    def build_atom(atom_type, body):
        return struct.pack("!I4s", 8 + len(body), atom_type) + body

    jpeg_data = build_atom(b"data", struct.pack("!II", 13, 0) + encode_jpeg(render_frame(40)))
    item_list = build_atom(b"ilst", build_atom(b"covr", jpeg_data))
    handler = build_atom(b"hdlr", bytes(8) + b"mdirappl" + bytes(9))
    user_data = build_atom(b"udta", build_atom(b"meta", bytes(4) + handler + item_list))
    prefix, _, moov_body = path.read_bytes().rpartition(b"moov")
    path.write_bytes(prefix[:-4] + build_atom(b"moov", user_data + moov_body))
    return path


def test_cover_art_is_not_selected_as_the_video_stream():
    path = insert_cover_art(write_test_video("a.mp4"))
    with av.open(path) as container:
        assert [stream.codec_context.name for stream in container.streams.video] == ["mjpeg", "h264"]
    assert read_frame_numbers(path) == [*range(30)]
    assert check_video_file(path) == 30


def test_audio_file_with_cover_art_is_rejected():
    with av.open("song.mp4", "w") as container:
        container.mux(encode_silence(add_audio_stream(container), 1))
    with pytest.raises(UserError, match="has no video stream"):
        check_video_file(insert_cover_art(Path("song.mp4")))


@pytest.mark.parametrize("name", ["a.mov", "a.avi", "a.flv"])
def test_invalid_utf8_in_metadata_is_tolerated(name):
    with av.open(name, "w") as container:
        stream = add_video_stream(container)
        container.metadata["title"] = "Haustuer"
        stream.metadata.update(title="Haustuer", handler_name="Haustuer")
        container.mux(encode_frames(stream, range(30)))
    content = Path(name).read_bytes()
    assert b"Haustuer" in content
    Path(name).write_bytes(content.replace(b"Haustuer", b"Haust\xfcr\xff"))
    assert read_frame_numbers(name) == [*range(30)]


def test_unknown_codec_is_reported():
    path = write_test_video("a.avi", "mpeg4")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"ZZZZ"))
    with pytest.raises(UserError, match="codec"):
        check_video_file(path)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mjpeg"), ("a.mp4", "h264"), ("a.h264", "h264")])
def test_frame_size_out_of_range_is_rejected(name, codec):
    with av.open(name, "w") as container:
        stream = add_video_stream(container, codec, (8000, 6000))
        frame = av.VideoFrame.solid(8000, 6000, format=stream.codec_context.pix_fmt)
        container.mux(stream.encode(frame) + stream.encode())
    with pytest.raises(TooLargeError, match="40,000,000 pixels"):
        check_video_file(Path(name))
    with pytest.raises(UserError, match="160 x 2 pixels"):
        read_frames(write_test_video(name, codec, size=(160, 2)))


@pytest.mark.parametrize("name", ["upload", "a.mp4", "a.m3u8", "a.ffconcat", "a.mpd"])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile private.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\nprivate.ts\n#EXT-X-ENDLIST\n",
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>private.ts</BaseURL></MPD>',
    ],
    ids=["concat", "hls", "dash"],
)
def test_playlist_is_rejected(name, playlist):
    write_test_video("private.ts", frame_numbers=range(3))
    Path(name).write_text(playlist)
    with pytest.raises(UserError, match="not a video"):
        read_frames(name)
    with pytest.raises(UserError, match="not a video"):
        check_video_file(Path(name))


def write_reference_mov(path, target_path):
    """Write a copy of the MOV `target_path` whose samples are zeroed, and whose data reference points to the target."""
    content = target_path.read_bytes()
    moov_offset = content.rindex(b"moov") - 4
    samples_offset = content.index(b"mdat") + 4
    target = b"parent:" + target_path.name.encode()
    alias = bytes(10) + b"\1v".ljust(28, b"\0") + bytes(12) + b"\1f".ljust(64, b"\0") + bytes(16)
    alias += struct.pack("!2H16x2H", 1, 1, 2, len(target)) + target + b"\xff\xff\0\0"
    moov = bytearray(content[moov_offset:])
    for atom_type in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size_offset = moov.index(atom_type) - 4
        (atom_size,) = struct.unpack_from("!I", moov, size_offset)
        struct.pack_into("!I", moov, size_offset, atom_size + len(alias))
    entry_offset = moov.index(b"dref") + 12
    moov[entry_offset : entry_offset + 12] = struct.pack("!I4s4x", 12 + len(alias), b"alis") + alias
    path.write_bytes(content[:samples_offset].ljust(moov_offset, b"\0") + moov)


def test_mov_data_references_are_not_followed():
    path = Path("upload")
    write_reference_mov(path, write_test_video("private.mov"))
    with av.open(path.resolve(), options={"enable_drefs": "1"}) as unrestricted_container:
        assert len(list(unrestricted_container.decode(video=0))) == 30
    with pytest.raises(UserError, match="none of its frames decode"):
        check_video_file(path.resolve())
    assert read_with_warnings(path) == ([], ["upload has no frames that decode"])


@pytest.mark.parametrize("name", ["concat:private.ts", "file:private.ts", "cache:private.ts", "async:private.ts"])
def test_file_name_is_not_parsed_as_a_protocol(name):
    write_test_video("private.ts")
    with pytest.raises(UserError, match="No such file"):
        find_sources([name])
    write_test_video("public.ts", frame_numbers=range(40, 43)).rename(name)
    assert read_frame_numbers(name) == [40, 41, 42]
