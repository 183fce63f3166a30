"""The annotated videos that `track --video` writes."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import av
import numpy as np
import pytest

from tests.support.in_process import invoke_cli


def decode_video(path):
    """Return the timestamps and the RGB images of all frames."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def test_each_announced_identity_is_drawn_in_a_distinct_color(video_directory):
    input_path = video_directory / "door.mp4"
    invoke_cli("track", input_path, "--out", "out", "--video", "--ids", "announced")
    input_times, input_images = decode_video(input_path)
    output_times, output_images = decode_video("out/door.mp4")
    assert output_times == pytest.approx(input_times, abs=1e-3)

    rows = np.loadtxt("out/door.txt", delimiter=",")
    image_width = input_images[0].shape[1]
    edge_colors = defaultdict(list)
    for frame_number, identity_id, x, y, width, height in rows[rows[:, 2] > 5, :6].round().astype(int):
        center_x = min(x + width // 2, image_width - 1)
        edge_colors[identity_id].append(output_images[frame_number - 1][y + height - 1, center_x])
    first_color, second_color = (np.median(colors, axis=0) for colors in edge_colors.values())
    assert min(np.ptp(first_color), np.ptp(second_color), np.abs(first_color - second_color).max()) > 60
    assert np.abs(output_images[-1].astype(int) - input_images[-1]).mean() < 3

    # A second run neither takes the annotated video for a camera nor leaves it behind.
    shutil.copy(input_path, ".")
    assert json.loads(invoke_cli("track", ".", "--out", "out", "--json"))["cameras"] == 1
    assert not Path("out/door.mp4").exists()
