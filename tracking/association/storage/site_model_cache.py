"""Loads the sample that the site model is fitted to, and decides when to fit it again."""

from dataclasses import dataclass

import sqlalchemy as sa

from gallery.records import NO_FILTER, SightingFilter
from gallery.repositories.people import sightings
from gallery.repositories.people.references import count_registered_identities
from tracking.association.config import AssociationConfig
from tracking.association.site.site_model import SiteModel
from tracking.association.site.transition_accumulator import TransitionAccumulator
from tracking.association.storage.cache_slot import CacheSlot
from tracking.association.thresholds import MatchThresholds


@dataclass(frozen=True)
class _CacheEntry:
    site_model: SiteModel
    refit_id: float  # the sighting id beyond which the model is stale
    is_small_site: bool


class SiteModelCache:
    """It is thread-safe, provided that `count_transitions` is called only in write transactions."""

    def __init__(self, thresholds: MatchThresholds, config: AssociationConfig) -> None:
        self._thresholds = thresholds
        self._config = config
        self._accumulator = TransitionAccumulator(config)
        self._next_count_id = 0  # the sighting id from which transitions are counted again
        self._slot: CacheSlot[_CacheEntry] = CacheSlot()

    def get_site_model(self, connection: sa.Connection, after_write: bool = False) -> SiteModel:
        """On a small site every second of video adds evidence, so with `after_write` its model is always refitted."""
        entry, generation = self._slot.get_value()
        last_id = sightings.get_last_sighting_id(connection)
        if entry is None or last_id > entry.refit_id or (after_write and entry.is_small_site):
            entry = self._fit_site_model(connection, last_id)
            self._slot.replace_value(entry, generation)
        return entry.site_model

    def invalidate_site_model(self) -> None:
        self._slot.clear_value()

    def count_transitions(self, connection: sa.Connection, site_model: SiteModel, now: float) -> None:
        """Count the transitions of the sightings up to time `now`, once per `transition_batch_size` sightings."""
        last_id = sightings.get_last_sighting_id(connection)
        if last_id < self._next_count_id:
            return
        history_size = self._config.transition_history_size
        history = sightings.list_recent_sightings(connection, SightingFilter(until=now), history_size)
        self._next_count_id = last_id + self._config.transition_batch_size
        self._accumulator.count_transitions(history, site_model)

    def _fit_site_model(self, connection: sa.Connection, last_id: int) -> _CacheEntry:
        config = self._config
        window_seconds = self._thresholds.association_window_seconds
        sample = sightings.list_recent_sightings(connection, NO_FILTER, config.site_sample_size)
        now = sample[0].end if sample else 0
        name_count = count_registered_identities(connection, now - window_seconds, now + window_seconds)

        refit_id = last_id + len(sample) * config.site_refit_fraction
        if len(sample) == config.site_sample_size:
            sample_seconds = max(sample[0].end - sample[-1].end, config.site_refit_seconds / 2)
            refit_id = max(refit_id, last_id + len(sample) * config.site_refit_seconds / sample_seconds)
        site_model = SiteModel(sample, self._thresholds, self._accumulator.copy_histogram(), config, name_count)
        return _CacheEntry(site_model, refit_id, len(sample) <= config.small_site_sample_size)
