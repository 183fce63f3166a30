"""Accumulates transition counts on a busy site, where the site model's sample is shorter than a transit time.

Each sighting that ends is counted against a much longer history, and the counts stay in memory.
"""

import copy
import threading
from collections.abc import Sequence

from gallery.records import Sighting
from tracking.association.config import AssociationConfig
from tracking.association.site.site_model import SiteModel, filter_reliable_sightings
from tracking.association.site.transition_model import TransitionHistogram


class TransitionAccumulator:
    """Any thread may call `copy_histogram`. Calls of `count_transitions` must not overlap."""

    def __init__(self, config: AssociationConfig) -> None:
        self._config = config
        self._histogram = TransitionHistogram()
        self._histogram_lock = threading.Lock()
        self._counted_ids: set[int] = set()

    def copy_histogram(self) -> TransitionHistogram:
        with self._histogram_lock:
            return copy.deepcopy(self._histogram)

    def count_transitions(self, history: Sequence[Sighting], site_model: SiteModel) -> None:
        """Count the sightings of `history`, given newest first, that have ended since the previous call."""
        config = self._config
        ended_sightings = [sighting for sighting in filter_reliable_sightings(history, config) if not sighting.open]
        counted_sightings = [sighting for sighting in ended_sightings if sighting.id in self._counted_ids]
        uncounted_sightings = [sighting for sighting in ended_sightings if sighting.id not in self._counted_ids]
        self._counted_ids = {sighting.id for sighting in ended_sightings}
        max_new_count = 2 * config.transition_batch_size
        new_sightings = uncounted_sightings[:max_new_count]
        if not new_sightings:
            return
        all_sightings = new_sightings + counted_sightings
        embeddings = site_model.center_embeddings(all_sightings)
        cosines = embeddings[: len(new_sightings)] @ embeddings.T
        with self._histogram_lock:
            self._histogram.counts *= 0.5 ** (len(new_sightings) / config.transition_half_life)
            site_model.count_pairs(self._histogram, new_sightings, all_sightings, cosines)
