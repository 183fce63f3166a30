"""Access to a frame's RGB pixels, whether they are in host or GPU memory."""

from typing import Protocol

from runtime.common.images import crop_image, resize_to_max_side
from runtime.common.types import FloatArray, Image


class FrameBuffer(Protocol):
    """An upright RGB frame. Its methods return images in host memory."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""

    def crop_box(self, box: FloatArray) -> Image:
        """Return a copy of the pixels in `box`, which starts with x1, y1, x2, y2."""

    def resize_to_max_side(self, max_side: int) -> Image:
        """Return the whole frame, downscaled if a side exceeds `max_side` pixels."""


class CpuFrameBuffer:
    def __init__(self, image: Image) -> None:
        self._image = image
        self.size = (image.shape[1], image.shape[0])

    def crop_box(self, box: FloatArray) -> Image:
        return crop_image(self._image, box).copy()

    def resize_to_max_side(self, max_side: int) -> Image:
        return resize_to_max_side(self._image, max_side)
