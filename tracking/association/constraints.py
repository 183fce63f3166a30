"""Pairwise time and camera relations between sightings. Each result has shape (len(first), len(second))."""

from collections.abc import Sequence

import numpy as np

from gallery.records import Sighting
from runtime.common.types import BoolArray, FloatArray


def compute_time_gaps(first: Sequence[Sighting], second: Sequence[Sighting]) -> FloatArray:
    """Return the seconds from the end of the earlier sighting to the start of the later; <= 0 where they overlap."""
    first_starts, first_ends = np.array([(sighting.start, sighting.end) for sighting in first]).T
    second_starts, second_ends = np.array([(sighting.start, sighting.end) for sighting in second]).T
    return np.asarray(np.maximum(first_starts[:, None] - second_ends, second_starts - first_ends[:, None]))


def compute_same_camera_mask(first: Sequence[Sighting], second: Sequence[Sighting]) -> BoolArray:
    _, camera_indices = np.unique([sighting.camera for sighting in (*first, *second)], return_inverse=True)
    first_indices = camera_indices[: len(first)]
    second_indices = camera_indices[len(first) :]
    return np.asarray(first_indices[:, None] == second_indices)


def compute_cooccurrence_mask(first: Sequence[Sighting], second: Sequence[Sighting]) -> BoolArray:
    """Return the cannot-link pairs: sightings that overlap in time on the same camera show different people."""
    return (compute_time_gaps(first, second) <= 0) & compute_same_camera_mask(first, second)
