"""Bound the memory that uploaded images take once they are decoded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.common.images import MAX_PIXELS


class PixelBudget:
    """Allows one image of the largest size at a time, or several smaller ones with as many pixels in total."""

    def __init__(self) -> None:
        self._available_pixels = MAX_PIXELS
        self._released = threading.Condition()
        self._queue_lock = threading.Lock()  # Held while waiting, so that small images cannot starve a large one.

    @contextmanager
    def reserve_pixels(self, pixel_count: int) -> Iterator[None]:
        """Block until `pixel_count`, which must be at most MAX_PIXELS, is available."""
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: pixel_count <= self._available_pixels)
            self._available_pixels -= pixel_count
        try:
            yield
        finally:
            with self._released:
                self._available_pixels += pixel_count
                self._released.notify()
