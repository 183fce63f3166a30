"""A cached value that request threads and the writer share."""

import threading
from typing import Generic, TypeVar

Value = TypeVar("Value")


class CacheSlot(Generic[Value]):
    """Values are computed without a lock, so that a slow computation blocks no other thread.

    A value is stored only if the slot has not changed since its computation began. A slow thread therefore neither
    overwrites a newer value nor restores data that `clear_value` has removed in the meantime.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: Value | None = None
        self._generation = 0

    def get_value(self) -> tuple[Value | None, int]:
        """Return the value, or None, and the generation to pass to `replace_value`."""
        with self._lock:
            return self._value, self._generation

    def replace_value(self, value: Value, expected_generation: int) -> None:
        with self._lock:
            if self._generation == expected_generation:
                self._value = value
                self._generation += 1

    def clear_value(self) -> None:
        with self._lock:
            self._value = None
            self._generation += 1
