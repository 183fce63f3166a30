"""The records that gallery queries take and return. Times are seconds since the Unix epoch, in UTC."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from gallery.db.versions import check_version, compute_version
from runtime.common.types import FloatArray

Origin = Literal["automatic", "user"]
"""Who assigned a sighting to its identity."""


@dataclass(frozen=True)
class Sighting:
    """A stored tracklet, with the identity that it is assigned to. See SightingUpdate for the shared fields."""

    id: int
    key: str
    camera: str
    start: float
    end: float
    open: bool
    embedding: FloatArray
    weight: float
    identity_id: int
    name: str | None
    score: float | None  # the similarity behind an automatic assignment; None for the only sighting of an identity
    origin: Origin
    monochrome: bool
    held: bool = False  # exempt from retention
    user_group_id: int | None = None  # while the name is automatic: the unnamed identity that a user assigned it to

    @property
    def is_confirmed(self) -> bool:
        """Whether a user confirmed that the sighting shows its named identity."""
        return self.origin == "user" and self.name is not None and self.user_group_id is None

    @property
    def is_in_user_group(self) -> bool:
        """Whether a user grouped the sighting with others, without assigning a name."""
        return self.origin == "user" and not self.is_confirmed


@dataclass(frozen=True)
class Identity:
    """A person, with aggregates over their sightings and enrollment images."""

    id: int
    name: str | None
    external_id: str | None
    metadata: dict[str, Any]
    created: float
    watched: bool
    sighting_count: int
    first_sighting_time: float | None
    last_sighting_time: float | None
    sighting_checksum: int  # the sum of the sighting ids
    enrollment_checksum: int  # the sum of the crop ids of the enrollment images
    last_enrollment_time: float | None
    last_confirmed_time: float | None
    portrait_crop_id: int | None

    @property
    def version(self) -> str:
        """A digest of the details and enrollment images, a dot, and a digest of the set of sightings."""
        details = self.id, self.name, self.external_id, self.metadata, self.watched, self.enrollment_checksum
        return f"{compute_version(*details)}.{compute_version(self.sighting_count, self.sighting_checksum)}"

    def check_version(self, expected: str | None, include_sightings: bool = True) -> None:
        """Raise PreconditionFailedError unless `expected` is None or equals `version`.

        A write that changes no sighting passes `include_sightings=False`, so that a new sighting does not fail it.
        """
        actual = self.version
        if expected is not None and not include_sightings:
            expected = expected.partition(".")[0]
            actual = actual.partition(".")[0]
        check_version(expected, actual, f"identity {self.id}")

    def compute_matching_expiry(self, association_window_seconds: float) -> float | None:
        """Return the time after which no new sighting can get the name, or None if there is no positive reference."""
        times = [time for time in (self.last_enrollment_time, self.last_confirmed_time) if time is not None]
        return max(times) + association_window_seconds if times else None


@dataclass(frozen=True)
class Reference:
    """An enrollment image, or a sighting that a user confirmed or rejected. Identification uses only these."""

    identity_id: int
    is_positive: bool  # False if a user rejected the sighting as this identity
    camera: str | None  # None for an enrollment image
    start: float
    end: float
    embedding: FloatArray


@dataclass(frozen=True)
class Event:
    """An entry of the change log that is published to users. `id` is its position in the log."""

    id: int
    time: float
    kind: str
    details: dict[str, Any]


@dataclass(frozen=True)
class SightingFilter:
    """Selects the sightings on `camera` that overlap [`since`, `until`]. A field that is None does not filter."""

    camera: str | None = None
    since: float | None = None
    until: float | None = None


NO_FILTER = SightingFilter()


def build_time_filter(
    records: Collection[Sighting | Reference], margin_seconds: float = 0, camera: str | None = None
) -> SightingFilter:
    """Return a filter from the earliest start to the latest end of `records`, extended by the margin on both sides."""
    since = min(record.start for record in records) - margin_seconds
    until = max(record.end for record in records) + margin_seconds
    return SightingFilter(camera, since, until)


@dataclass(frozen=True)
class Page:
    """Selects the `limit` rows with the highest ids below `before`."""

    limit: int = 100
    before: int | None = None
