"""Caches the gallery's references between writes, so that their number costs little per write."""

from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from gallery.records import SightingFilter
from gallery.repositories.people.references import get_references_version, list_references
from runtime.common.types import BoolArray
from tracking.association.references import ReferenceSet
from tracking.association.site.site_model import SiteModel
from tracking.association.storage.cache_slot import CacheSlot


@dataclass(frozen=True)
class _VersionedReferences:
    version: str | None
    references: ReferenceSet


@dataclass(frozen=True)
class _WindowReferences:
    source: ReferenceSet
    mask: BoolArray  # over `source`
    references: ReferenceSet


class ReferenceCache:
    """Reloads the references when their version in the database changes. It is thread-safe."""

    def __init__(self) -> None:
        self._all_slot: CacheSlot[_VersionedReferences] = CacheSlot()
        self._window_slot: CacheSlot[_WindowReferences] = CacheSlot()

    def clear_references(self) -> None:
        self._all_slot.clear_value()
        self._window_slot.clear_value()

    def get_all_references(self, connection: sa.Connection, site_model: SiteModel) -> ReferenceSet:
        """Return every reference, without centroids."""
        entry, generation = self._all_slot.get_value()
        version = get_references_version(connection)
        if entry is None or entry.version != version:
            references = ReferenceSet(list_references(connection), site_model)
        elif entry.references.site_model is not site_model:
            references = ReferenceSet(entry.references.references, site_model)
        else:
            return entry.references
        self._all_slot.replace_value(_VersionedReferences(version, references), generation)
        return references

    def get_window_references(
        self, connection: sa.Connection, site_model: SiteModel, time_filter: SightingFilter
    ) -> ReferenceSet:
        """Return the references in `time_filter`, with centroids.

        Call it only in a write transaction: the result caches its matches, without a lock.
        """
        entry, generation = self._window_slot.get_value()
        source = self.get_all_references(connection, site_model)
        mask = source.compute_time_mask(time_filter)
        if entry is None or entry.source is not source or not np.array_equal(entry.mask, mask):
            entry = _WindowReferences(source, mask, source.select_with_centroids(mask))
            self._window_slot.replace_value(entry, generation)
        return entry.references
