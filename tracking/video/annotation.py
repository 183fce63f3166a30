"""Draw boxes and identity labels on frames."""

import colorsys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import cv2

from runtime.common.types import Image
from tracking.video.frame import Frame
from tracking.video.writer import open_video_writer

HUE_STEP = 0.618  # the golden ratio, which gives consecutive ids distant hues
FONT = cv2.FONT_HERSHEY_SIMPLEX


def write_annotated_video(
    frames: Iterable[Frame], get_rows: Callable[[int], Iterable[Sequence[float]]], names: Mapping[int, str], path: Path
) -> None:
    """Write `frames` to `path` with their boxes drawn.

    `get_rows(frame_number)` returns rows of identity id, x, y, width, height in pixels; frame numbers start at 1.
    `names` maps identity ids to names.
    """
    with open_video_writer(path) as write_frame:
        for frame_number, frame in enumerate(frames, 1):
            image = frame.to_image().copy()
            for row in get_rows(frame_number):
                identity_id, *box = map(round, row)
                draw_box(image, box, identity_id, names.get(identity_id))
            write_frame(frame.time, image)


def draw_box(image: Image, box: list[int], identity_id: int, name: str | None) -> None:
    """Draw `box` (x, y, width, height in pixels) and its label into `image`."""
    label = f"{identity_id} {name or ''}".strip()
    hue = identity_id * HUE_STEP % 1
    color = [255 * channel for channel in colorsys.hsv_to_rgb(hue, 0.7, 1)]
    thickness = max(1, round(image.shape[0] / 400))
    font_scale = 0.45 * thickness
    cv2.rectangle(image, box, color, thickness + 1)
    (text_width, text_height), baseline = cv2.getTextSize(label, FONT, font_scale, thickness)
    left = box[0]
    top = max(0, box[1] - text_height - baseline)
    cv2.rectangle(image, (left, top, text_width + 4, text_height + baseline), color, cv2.FILLED)
    cv2.putText(image, label, (left + 2, top + text_height), FONT, font_scale, (0, 0, 0), thickness)
