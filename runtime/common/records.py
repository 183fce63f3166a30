"""The records that the per-camera stage reads and produces. Times are seconds since the Unix epoch, in UTC."""

from dataclasses import dataclass, field

from runtime.common.types import FloatArray

IgnoreRegion = list[list[float]]
"""The vertices of a polygon, as [x, y] fractions of the width and height of the upright frame."""


@dataclass(frozen=True)
class Crop:
    """An image of a single person, with its L2-normalized embedding of shape (dimensions,)."""

    time: float
    jpeg: bytes
    embedding: FloatArray


@dataclass(frozen=True)
class SightingUpdate:
    """The complete state of a sighting so far, so that storing it is idempotent and independent of order."""

    key: str
    camera: str
    start: float
    end: float
    open: bool  # whether the person is still being tracked
    embedding: FloatArray  # the L2-normalized mean, shape (dimensions,)
    weight: float  # the seconds of unoccluded observation that the mean is computed from
    crops: tuple[Crop, ...]  # append-only across the updates of a sighting
    frame: bytes  # the context frame, as JPEG
    monochrome: bool = False


@dataclass(frozen=True)
class Camera:
    """The configuration of a live camera. `url` can contain credentials."""

    name: str
    url: str = field(repr=False)
    paused: bool = False
    ignore_regions: list[IgnoreRegion] = field(default_factory=list)
