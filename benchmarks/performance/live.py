"""Measure how many 25 fps RTSP cameras the service sustains relative to a baseline, and the cost of a static camera.

DIRECTORY is as for benchmarks.accuracy.tracking_accuracy. mediamtx must be on PATH. It and the publishers run on the
same cores as the service.
"""

import argparse
import math
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import av
import numpy as np
import psutil

from benchmarks.accuracy.tracking_accuracy import run_json_command
from tests.support.processes import find_free_port, run_rtsp_server, run_service
from tracking.video.file_source import read_video_frames

FPS = 25
WARM_UP_SECONDS = 8
MEASUREMENT_SECONDS = 12
STATIC_CAMERA_COUNT = 8


class ServiceLoad(NamedTuple):
    min_fps: float  # The lowest of the cameras' mean analyzed frame rates.
    max_delay_seconds: float
    used_cores: float


def generate_static_frames(video_path: Path) -> Iterator[av.VideoFrame]:
    """Yield 2 seconds of the video's first frame, blurred to remove its people, with independent sensor noise."""
    first_frame = next(read_video_frames("", [video_path], 0)).decoded
    blurred_image = first_frame.reformat(32, 18).reformat(first_frame.width, first_frame.height).to_ndarray()
    rng = np.random.default_rng(0)
    for _ in range(2 * FPS):
        noisy_image = (blurred_image + rng.integers(-4, 5, blurred_image.shape)).clip(0, 255).astype(np.uint8)
        yield av.VideoFrame.from_ndarray(noisy_image, "yuv420p")


def write_camera_video(
    path: Path, frames: Iterable[av.VideoFrame], encoder: str, width: int, height: int, megabits_per_second: float = 0
) -> Path:
    """Encode `frames` with an IP camera's settings. A `megabits_per_second` of 0 selects the default quality."""
    options = {"preset": "veryfast", "bf": "0", "g": str(2 * FPS)}
    with av.open(path, "w") as container:
        stream: Any = container.add_stream(encoder, FPS, options, width=width, height=height)
        stream.bit_rate = int(megabits_per_second * 1e6)
        for frame in frames:
            frame_without_pts = av.VideoFrame.from_ndarray(frame.reformat(width, height).to_ndarray(), "yuv420p")
            container.mux(stream.encode(frame_without_pts))
        container.mux(stream.encode())
    return path


def measure_service_load(urls: list[str]) -> ServiceLoad:
    """Start a service with a camera for each of `urls`, and sample it for MEASUREMENT_SECONDS."""
    with TemporaryDirectory() as data_directory, run_service("serve", "--data", data_directory) as (process, client):
        for index, url in enumerate(urls):
            client.post("/v1/cameras", json={"name": str(index), "url": url, "paused": True}).raise_for_status()
        for index in range(len(urls)):
            client.patch(f"/v1/cameras/{index}", json={"paused": False}).raise_for_status()
        time.sleep(WARM_UP_SECONDS)
        service_process = psutil.Process(process.pid)
        service_process.cpu_percent()  # The first call starts the measurement interval.
        frame_rates = []
        delays = []
        for _ in range(MEASUREMENT_SECONDS):
            time.sleep(1)
            cameras = client.get("/v1/cameras").json()["items"]
            frame_rates.append([camera["fps"] or 0 for camera in cameras])
            delays += [camera["delay"] or 0 for camera in cameras]
        return ServiceLoad(np.mean(frame_rates, axis=0).min(), max(delays), service_process.cpu_percent() / 100)


def measure_decoding_seconds(url: str) -> float:
    """Return the CPU seconds of decoding MEASUREMENT_SECONDS of the stream at `url` on this thread."""
    with av.open(url, options={"rtsp_transport": "tcp"}) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = container.decode(video=0)
        list(islice(frames, 2 * FPS))  # Warm-up.
        start_time = time.thread_time()
        for _ in islice(frames, MEASUREMENT_SECONDS * FPS):
            pass
        return time.thread_time() - start_time


def measure_decoding_cores(urls: list[str]) -> float:
    with ThreadPoolExecutor(len(urls)) as pool:
        return sum(pool.map(measure_decoding_seconds, urls)) / MEASUREMENT_SECONDS


def benchmark_scene(directory: Path, scene_name: str, baseline_python: str, multipliers: list[float]) -> None:
    """Print a table row for each of `multipliers` times the baseline's camera count, and one for static cameras."""
    scene_directory = directory / "footage" / scene_name
    video_paths = sorted(scene_directory.glob("*.mp4"))
    static_path = Path("static.mp4")
    with av.open(video_paths[0]) as container:
        stream = container.streams.video[0]
        scene_fps = float(stream.guessed_rate or FPS)
        write_camera_video(static_path, generate_static_frames(video_paths[0]), "libx264", stream.width, stream.height)
    baseline_fps = run_json_command(baseline_python, directory / "peer.py", scene_directory, "baseline")["fps"]
    baseline_camera_count = baseline_fps / scene_fps
    port = find_free_port()
    scene_urls = [f"rtsp://127.0.0.1:{port}/{path.stem}" for path in video_paths]
    with run_rtsp_server(port, [*video_paths, static_path]):
        for multiplier in multipliers:
            camera_count = math.ceil(multiplier * baseline_camera_count)
            load = measure_service_load([scene_urls[index % len(scene_urls)] for index in range(camera_count)])
            print(
                f"| {scene_name} | {baseline_camera_count:.1f} | {camera_count} | {load.min_fps:.1f} "
                f"| {load.max_delay_seconds:.2f} s | {load.used_cores:.2f} |",
                flush=True,
            )
        static_urls = [f"rtsp://127.0.0.1:{port}/{static_path.stem}"] * STATIC_CAMERA_COUNT
        load = measure_service_load(static_urls)
        decoding_cores = measure_decoding_cores(static_urls)
        print(
            f"| {scene_name}, empty and static | | {STATIC_CAMERA_COUNT} | {load.min_fps:.1f} "
            f"| {load.max_delay_seconds:.2f} s | {load.used_cores:.3f}, against {decoding_cores:.3f} for decoding |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=lambda path: Path(path).resolve())
    parser.add_argument("baseline_python", type=os.path.abspath)
    parser.add_argument("scenes", nargs="+", help="with at least 25 frames per second")
    parser.add_argument(
        "--times", dest="multipliers", type=float, nargs="*", default=[4, 8], help="of the baseline's camera count"
    )
    options = parser.parse_args()
    print("| Scene | Baseline cameras | Cameras | Lowest analyzed fps | Longest delay | Cores |")
    print("|---" * 6 + "|")
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        for scene_name in options.scenes:
            benchmark_scene(options.directory, scene_name, options.baseline_python, options.multipliers)


if __name__ == "__main__":
    main()
