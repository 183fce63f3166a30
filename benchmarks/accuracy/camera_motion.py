"""Simulate a panning or handheld camera by moving a crop window over a labeled single-camera scene."""

import argparse
from pathlib import Path

import av
import numpy as np
from scipy.ndimage import gaussian_filter1d

from runtime.common.types import FloatArray, IntArray
from tracking.video.file_source import read_video_frames

WINDOW_FRACTION = 0.7  # Of each side of the frame.
MIN_VISIBLE_FRACTION = 0.5  # Labels that are less visible in the window are not counted.


def compute_window_offsets(motion: str, timestamps: FloatArray, fps: int) -> FloatArray:
    """Return the window's (x, y) offset from the center, in [-1, 1], for each timestamp in seconds."""
    if motion == "pan":
        # A period of 4 seconds; clipping adds a pause at each end.
        x_offsets = (2 * np.sin(timestamps * np.pi / 2)).clip(-1, 1)
        return np.c_[x_offsets, np.zeros(len(timestamps))]
    noise = np.random.default_rng(0).normal(size=(len(timestamps), 2))
    offsets = gaussian_filter1d(noise, fps / 6, 0)
    return (offsets / offsets.std(0) / 3).clip(-1, 1)


def write_cropped_video(
    input_path: Path, output_path: Path, window_origins: IntArray, window_size: IntArray, fps: int
) -> None:
    width, height = window_size
    with av.open(output_path, "w") as container:
        stream = container.add_stream("libx264", fps, {"preset": "veryfast", "bf": "0"}, width=width, height=height)
        for frame, (x, y) in zip(read_video_frames("", [input_path], 0), window_origins, strict=True):
            image = np.ascontiguousarray(frame.to_image()[y : y + height, x : x + width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def crop_labels(rows: FloatArray, window_origins: IntArray, window_size: IntArray) -> FloatArray:
    """Move rows of (frame, id, x, y, w, h, counted) into the window's coordinates, and drop those outside it."""
    frame_indices = rows[:, 0].astype(int) - 1
    box_sizes = rows[:, 4:6]
    top_left = rows[:, 2:4] - window_origins[frame_indices]
    clipped_top_left = top_left.clip(0, window_size)
    clipped_sizes = (top_left + box_sizes).clip(0, window_size) - clipped_top_left
    visible_fractions = clipped_sizes.prod(1) / box_sizes.prod(1)
    is_counted = rows[:, 6] * (visible_fractions > MIN_VISIBLE_FRACTION)
    cropped_rows = np.c_[rows[:, :2], clipped_top_left, clipped_sizes, is_counted]
    return cropped_rows[visible_fractions > 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene_directory", type=Path)
    parser.add_argument("output_directory", type=Path, help="the directory of the new scene")
    parser.add_argument("motion", choices=["pan", "carry"])
    options = parser.parse_args()
    video_path = next(options.scene_directory.glob("*.mp4"))
    timestamps = np.array([frame.time for frame in read_video_frames("", [video_path], 0)])
    fps = round(1 / np.median(np.diff(timestamps)))
    height, width, _ = next(read_video_frames("", [video_path], 0)).to_image().shape
    frame_size = np.array([width, height])
    window_size = (frame_size * WINDOW_FRACTION).astype(int) // 2 * 2  # H.264 requires even sides.
    offsets = compute_window_offsets(options.motion, timestamps, fps)
    window_origins = ((offsets + 1) / 2 * (frame_size - window_size)).astype(int)

    options.output_directory.mkdir(parents=True, exist_ok=True)
    write_cropped_video(video_path, options.output_directory / video_path.name, window_origins, window_size, fps)
    rows = np.loadtxt(video_path.with_suffix(".txt"), delimiter=",")
    cropped_rows = crop_labels(rows, window_origins, window_size)
    np.savetxt(options.output_directory / f"{video_path.stem}.txt", cropped_rows, "%g", ",")


if __name__ == "__main__":
    main()
