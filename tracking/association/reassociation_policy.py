"""Decides which sightings a write reassociates.

A regular write reassociates every sighting of the last `revision_window_seconds`, so that later evidence corrects an
early mistake. A bulk write, which a busy site produces, reassociates only the sightings that have begun, ended or
passed a duration step. All other sightings are finalized: they keep their identity, and reassociated ones may join it.
"""

from dataclasses import dataclass

from gallery.records import SightingFilter
from runtime.common.records import SightingUpdate
from tracking.association.config import AssociationConfig


@dataclass(frozen=True)
class ReassociationPolicy:
    """The policy for a write of `update_count` updates."""

    config: AssociationConfig
    update_count: int

    @property
    def is_bulk_write(self) -> bool:
        return self.update_count > self.config.bulk_update_threshold

    def should_reassociate(self, update: SightingUpdate, previous_end: float) -> bool:
        """Return whether `update` triggers reassociation of a stored sighting that ended at `previous_end`."""
        if not self.is_bulk_write or not update.open:
            return True
        return self._count_steps(update.end - update.start) > self._count_steps(previous_end - update.start)

    def build_revision_filter(self, now: float) -> SightingFilter:
        """Return the filter for the unchanged sightings that a regular write at time `now` also reassociates."""
        return SightingFilter(None, now - self.config.revision_window_seconds, now)

    def _count_steps(self, duration_seconds: float) -> float:
        has_passed_first_step = duration_seconds > self.config.first_reassociation_seconds
        return has_passed_first_step + duration_seconds // self.config.reassociation_interval_seconds
