"""Measure the cores that the service needs for a camera in each common format, for an empty and a busy scene.

VIDEO shows a busy scene, and is re-encoded in each format. mediamtx must be on PATH.
"""

import argparse
from contextlib import chdir
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.performance.live import FPS, generate_static_frames, measure_service_load, write_camera_video
from tests.support.processes import find_free_port, run_rtsp_server
from tracking.video.file_source import read_video_frames

CAMERA_FORMATS = {  # Encoder, width, height and megabits per second.
    "640x360, H.264": ("libx264", 640, 360, 0.5),
    "1080p, H.264": ("libx264", 1920, 1080, 4),
    "4 MP, H.265": ("libx265", 2560, 1440, 4),
}
VIDEO_DURATION_SECONDS = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=lambda path: Path(path).resolve())
    video_path = parser.parse_args().video
    print("| Camera | Scene | Cores | Analyzed fps | Longest delay |")
    print("|---" * 5 + "|")
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        for format_name, camera_format in CAMERA_FORMATS.items():
            busy_frames = islice(read_video_frames("", [video_path], 0), VIDEO_DURATION_SECONDS * FPS)
            scene_paths = [
                write_camera_video(Path("empty.mp4"), generate_static_frames(video_path), *camera_format),
                write_camera_video(Path("busy.mp4"), (frame.decoded for frame in busy_frames), *camera_format),
            ]
            port = find_free_port()
            with run_rtsp_server(port, scene_paths):
                for scene_path in scene_paths:
                    load = measure_service_load([f"rtsp://127.0.0.1:{port}/{scene_path.stem}"])
                    cells = f"{load.used_cores:.2f} | {load.min_fps:.1f} | {load.max_delay_seconds:.2f} s"
                    print(f"| {format_name} | {scene_path.stem} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
