"""The interface of the engines that run live cameras, in this process or on a cluster."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from runtime.common.records import Camera, SightingUpdate
from tracking.single_camera.sighting_builder import Observation
from tracking.video.stream_reader import CameraHealth

log = logging.getLogger(__name__)

MAX_BUFFERED_UPDATES = 20_000


@dataclass(frozen=True)
class PreviewFrame:
    time: float
    size: tuple[int, int]  # width and height of the frame, in whose pixels the boxes are; the JPEG may be smaller
    jpeg: bytes
    observations: list[Observation]


class Engine(Protocol):
    """Any thread may call `get_preview`. Calls of the other methods must not overlap, and only `close` blocks."""

    def set_cameras(self, cameras: Sequence[Camera]) -> None:
        """Run `cameras`, and stop all others."""

    def drain_updates(self) -> list[SightingUpdate]:
        """Return the latest update of each sighting that has changed since the previous call."""

    def get_health(self) -> dict[str, CameraHealth]:
        """Return the health of each camera, by name. A camera that is missing counts as connecting."""

    def get_preview(self, camera: str) -> PreviewFrame | None:
        """Return the latest analyzed frame of `camera`, or None if it is not live."""

    def close(self) -> list[SightingUpdate]:
        """Stop, and return the remaining updates, which close every sighting."""


def buffer_updates(buffer: dict[str, SightingUpdate], updates: Iterable[SightingUpdate]) -> None:
    """Add `updates` to `buffer`, by key. Beyond MAX_BUFFERED_UPDATES, the oldest entries are dropped."""
    buffer |= {update.key: update for update in updates}
    if len(buffer) > MAX_BUFFERED_UPDATES:
        retained_count = MAX_BUFFERED_UPDATES - MAX_BUFFERED_UPDATES // 10
        dropped_count = len(buffer) - retained_count
        log.error("%d sightings are lost, since they could not be stored", dropped_count)
        for key in list(buffer)[:dropped_count]:
            del buffer[key]
