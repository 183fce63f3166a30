"""Synthetic videos for the demo and the tests: sprites of two people, moved across a rendered background."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import av
import cv2
import numpy as np

from runtime.common.errors import MissingExtraError
from runtime.common.images import crop_image, read_image, resize_image
from runtime.common.types import Image, IntArray

FRAME_WIDTH = 640
FRAME_HEIGHT = 360
FPS = 10
HORIZON_Y = 190  # the row at which the wall meets the floor
GRID_LINE_INTENSITY = 95

# Each person's outline in the sample image, as x,y pixel coordinates.
OUTLINES = {
    "light-coat": """
        103,412 125,398 156,405 157,435 151,467 180,502 187,535 201,556 199,586 179,601 190,645 193,689 179,693
        188,770 203,853 245,877 240,887 178,899 177,857 160,800 143,740 123,702 105,745 88,815 85,858 107,892 95,902
        53,884 60,845 72,765 73,703 60,697 60,620 66,580 59,560 65,540 62,505 70,488 98,466 104,445
    """,
    "dark-coat": """
        263,418 280,407 302,411 308,445 301,475 330,490 343,545 337,566 322,568 329,620 340,715 332,733 283,782
        298,815 282,820 293,855 268,858 256,845 252,800 243,735 244,704 225,698 229,650 241,598 235,580 237,510
        265,483 274,467 265,447
    """,
}


@dataclass(frozen=True)
class Trajectory:
    """A horizontal crossing of the frame at constant speed. `person` is a key of OUTLINES; `height` is in pixels."""

    person: str
    start_seconds: float
    duration_seconds: float
    height: int = 220
    leftward: bool = False


DEMO_DURATION_SECONDS = 20
DEMO_CAMERAS = {
    "entrance": [Trajectory("light-coat", 0, 7), Trajectory("dark-coat", 4, 7, 200)],
    "hall": [Trajectory("light-coat", 7, 7, 190, leftward=True), Trajectory("dark-coat", 12, 7, 230, leftward=True)],
}


def load_sample_image() -> Image:
    """Return ultralytics' bus.jpg, without importing that package."""
    spec = find_spec("ultralytics")
    if spec is None or spec.origin is None:
        raise MissingExtraError("the demo", "demo")
    return read_image(Path(spec.origin).parent / "assets" / "bus.jpg")


def load_person_crop(person: str) -> Image:
    """Return the bounding box of `person`, cropped from the sample image."""
    outline = _parse_outline(person)
    box = np.r_[outline.min(0), outline.max(0)]
    return crop_image(load_sample_image(), box)


def create_person_sprite(person: str, height: int) -> Image:
    """Return `person` as RGBA, shape (height, width, 4), transparent outside the outline."""
    image = load_sample_image()
    outline = _parse_outline(person)
    alpha = cv2.fillPoly(np.zeros(image.shape[:2], np.uint8), [outline], (255,), cv2.LINE_AA)
    left, top, box_width, box_height = cv2.boundingRect(outline)
    sprite = np.dstack([image, alpha])[top : top + box_height, left : left + box_width]
    return resize_image(sprite, box_width * height // box_height, height)


def render_background(seed: int) -> Image:
    """Return a wall and a tiled floor, shape (FRAME_HEIGHT, FRAME_WIDTH, 3), in colors that depend on `seed`."""
    generator = np.random.default_rng(seed)
    image = np.empty((FRAME_HEIGHT, FRAME_WIDTH, 3), np.uint8)
    image[:HORIZON_Y] = generator.integers(150, 190, 3)
    image[HORIZON_Y:] = generator.integers(110, 130, 3)
    line_color = (GRID_LINE_INTENSITY,) * 3
    for bottom_x in range(-FRAME_WIDTH, 2 * FRAME_WIDTH, 120):
        horizon_x = FRAME_WIDTH // 4 + bottom_x // 2
        cv2.line(image, (horizon_x, HORIZON_Y), (bottom_x, FRAME_HEIGHT), line_color, 1, cv2.LINE_AA)
    image[[HORIZON_Y, 215, 250, 300]] = GRID_LINE_INTENSITY
    return image


def paste_sprite(image: Image, sprite: Image, left: int) -> None:
    """Alpha-blend the RGBA `sprite` into `image` at column `left`. A taller sprite stands nearer to the camera."""
    height, width = sprite.shape[:2]
    bottom = min(FRAME_HEIGHT, HORIZON_Y + height * 3 // 5)
    region = image[bottom - height : bottom, max(0, left) : max(0, left + width)]
    first_visible_column = max(0, -left)
    visible_sprite = sprite[:, first_visible_column : first_visible_column + region.shape[1]]
    alpha = visible_sprite[..., 3:] / 255
    region[:] = visible_sprite[..., :3] * alpha + region * (1 - alpha)


def write_synthetic_video(path: Path, trajectories: Sequence[Trajectory], duration_seconds: float, seed: int) -> None:
    """Write an H.264 video of `trajectories` over the background of `seed`."""
    background = render_background(seed)
    sprites = [create_person_sprite(trajectory.person, trajectory.height) for trajectory in trajectories]
    # No B-frames and a keyframe each second, as IP cameras encode.
    encoder_options = {"preset": "ultrafast", "crf": "20", "g": str(FPS)}
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, encoder_options, width=FRAME_WIDTH, height=FRAME_HEIGHT)
        for frame_index in range(round(duration_seconds * FPS)):
            image = background.copy()
            for trajectory, sprite in zip(trajectories, sprites, strict=True):
                _draw_person(image, sprite, trajectory, frame_index / FPS)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def write_demo_videos(output_directory: Path) -> list[Path]:
    """Write <camera>.mp4 for each of DEMO_CAMERAS, and return the paths."""
    paths = []
    for seed, (camera, trajectories) in enumerate(DEMO_CAMERAS.items()):
        path = output_directory / f"{camera}.mp4"
        write_synthetic_video(path, trajectories, DEMO_DURATION_SECONDS, seed)
        paths.append(path)
    return paths


def _draw_person(image: Image, sprite: Image, trajectory: Trajectory, elapsed_seconds: float) -> None:
    progress = (elapsed_seconds - trajectory.start_seconds) / trajectory.duration_seconds
    if not 0 <= progress <= 1:
        return
    if trajectory.leftward:
        progress = 1 - progress
        sprite = np.fliplr(sprite)
    sprite_width = sprite.shape[1]
    right = round(progress * (FRAME_WIDTH + sprite_width))
    paste_sprite(image, sprite, right - sprite_width)


def _parse_outline(person: str) -> IntArray:
    """Return the vertices of `person`, shape (N, 2)."""
    return np.array([point.split(",") for point in OUTLINES[person].split()], np.int32)
