"""The cannot-link rule in O(n log n): two sightings that one camera saw at once show two people."""

import math
from collections.abc import Iterable
from typing import Protocol

import sqlalchemy as sa

from gallery.db.schema import sightings


class Interval(Protocol):
    """The fields of a sighting that decide whether it is concurrent with another."""

    @property
    def id(self) -> int: ...
    @property
    def camera(self) -> str: ...
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...
    @property
    def open(self) -> bool: ...


def list_intervals(connection: sa.Connection, identity_id: int) -> list[Interval]:
    columns = [sightings.c[name] for name in ("id", "camera", "start", "end", "open")]
    return list(connection.execute(sa.select(*columns).where(sightings.c.identity_id == identity_id)))


def find_concurrent_pair(first: Iterable[Interval], second: Iterable[Interval]) -> tuple[int, int] | None:
    """Return the ids of a sighting of `first` and one of `second` that overlap on one camera, or None.

    An open sighting has no end yet. The two collections must be disjoint.
    """
    entries = [(interval, side) for side, intervals in enumerate((first, second)) for interval in intervals]
    entries.sort(key=lambda entry: entry[0].start)
    latest_ends: dict[tuple[str, int], tuple[float, int]] = {}  # (camera, side) to (end, sighting id)
    for interval, side in entries:
        other_end, other_id = latest_ends.get((interval.camera, 1 - side), (-math.inf, 0))
        if interval.start <= other_end:
            return (other_id, interval.id) if side else (interval.id, other_id)
        candidate = (math.inf if interval.open else interval.end, interval.id)
        latest_ends[interval.camera, side] = max(candidate, latest_ends.get((interval.camera, side), candidate))
    return None
