"""Resolving files and directories into cameras."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest

from runtime.common.errors import UserError
from tests.support.media import FPS, FRAME_SIZE, create_video_files, write_resizing_video, write_test_video
from tests.support.processes import run_crosscam
from tracking.video.source_discovery import find_sources


def test_subdirectory_is_a_camera_with_files_in_natural_order():
    Path("site/yard").mkdir(parents=True)
    video_path = write_test_video("original.mp4")
    for name in ("door.MP4", "yard/10.mp4", "yard/2.mp4"):
        shutil.copy(video_path, Path("site", name))
    for name in ("door.txt", "._door.MP4"):
        Path("site", name).write_text("not a video")
    door, yard = find_sources(["site"])
    assert (door.camera, yard.camera) == ("door", "yard")
    assert [path.stem for path in yard.video_paths] == ["2", "10"]
    assert [frame.time for frame in yard.read_frames(0)] == pytest.approx(np.arange(60) / FPS)


@pytest.mark.parametrize(
    ("paths", "expected_cameras"),
    [
        (["15:00:00.ts", "50% %03d.ts", "a\nb.ts", "门 🚪.ts"], ["15:00:00", "50% %03d", "a\nb", "门 🚪"]),
        (["a/door.ts", "b/door.ts", "hall.ts"], ["a-door", "b-door", "hall"]),
        (["door.ts", "door.mts"], ["door-ts", "door-mts"]),
        (["a/x/door.ts", "b/x/door.ts", "door-1.ts"], ["door-2", "door-3", "door-1"]),
        (["a/door.ts", "b/DOOR.mts", "a-door.ts"], ["door-ts", "DOOR-mts", "a-door"]),
        ([os.fsdecode(b"t\xfcr.ts"), os.fsdecode(b"t\xf6r.ts")], ["t\ufffdr-1", "t\ufffdr-2"]),
        (["é" * 126 + ".ts", "x" * 251 + ".ts"], ["é" * 125, "x" * 251]),
    ],
)
def test_each_file_gets_a_unique_camera_name(paths, expected_cameras):
    create_video_files(*paths)
    sources = find_sources(paths)
    assert [source.camera for source in sources] == expected_cameras
    assert [source.video_paths for source in sources] == [(Path(path),) for path in paths]


def test_unreadable_file_in_a_directory_is_skipped_with_a_warning(caplog):
    create_video_files("site/yard/1.ts", "site/yard/3.ts")
    Path("site/yard/2.mp4").touch()
    (yard,) = find_sources(["site"])
    assert [path.name for path in yard.video_paths] == ["1.ts", "3.ts"]
    assert "2.mp4: the file is damaged" in caplog.text


def test_directory_with_only_unreadable_files_is_rejected():
    Path("site/yard").mkdir(parents=True)
    Path("site/yard/2.mp4").touch()
    with pytest.raises(UserError, match=r"2\.mp4: the file is damaged"):
        find_sources(["site"])


def test_track_processes_unusual_files_together(video_directory):
    with av.open(video_directory / "hall.mp4") as source:
        images = [frame.to_ndarray(format="rgb24") for frame in islice(source.decode(video=0), 32, 48)]
    for name, width, pixel_aspect in [("square.mkv", 640, 1), ("anamorphic.mkv", 320, 2)]:
        with av.open(name, "w") as container:
            options = {"preset": "ultrafast", "x264-params": f"sar={pixel_aspect}/1"}
            stream = container.add_stream("libx264", 10, options, width=width, height=360)
            for image in images:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            container.mux(stream.encode())
    Path("site").mkdir()
    shutil.move("square.mkv", "site/hall.mkv")
    shutil.move("anamorphic.mkv", "site/hall.webm")
    write_resizing_video("resizing.ts", "h264", [FRAME_SIZE, (320, 192)]).rename("site/15:00 %d\n.ts")
    invalid_utf8_path = os.fsdecode(b"site/" + b"\xfc" * 200 + b".mkv")
    os.truncate(write_test_video("truncated.mkv").rename(invalid_utf8_path), 6000)
    write_test_video("site/strip.mp4", frame_numbers=range(2), size=(8000, 16))

    process = run_crosscam("track", "site", "--out", "out", "--json", "--video")

    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["cameras"] == 5
    assert len(list(Path("out").glob("*.mp4"))) == 5
    assert "is cut short" in process.stderr
    square_rows = np.loadtxt("out/hall-mkv.txt", delimiter=",")
    anamorphic_rows = np.loadtxt("out/hall-webm.txt", delimiter=",")
    assert anamorphic_rows[-5:, :6] == pytest.approx(square_rows[-5:, :6], abs=12)
