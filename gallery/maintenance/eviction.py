"""Stop a SQLite gallery from growing once its disk is short of space, by removing the oldest sightings."""

import logging

from gallery.db.database import get_used_bytes
from gallery.gallery import Gallery
from gallery.maintenance import retention
from gallery.repositories import audit_log

log = logging.getLogger(__name__)


class Evictor:
    """SQLite reuses the pages of removed rows but never shrinks its file, so eviction cannot raise the free space.

    It therefore removes only as much as is added. Another program that fills the disk costs no stored sighting.
    """

    def __init__(self, gallery: Gallery, reserve_bytes: float | None) -> None:
        """`reserve_bytes` is the free space to keep: None for the disk's default, and 0 to disable eviction."""
        self._gallery = gallery
        self._reserve_bytes = gallery.disk.default_reserve_bytes if reserve_bytes is None else reserve_bytes
        self._max_used_bytes: int | None = None
        self._has_logged = False

    def evict_batch(self) -> bool:
        """Remove one batch of the oldest sightings if the gallery exceeds its limit. Return whether any was removed."""
        gallery = self._gallery
        if gallery.is_postgresql or not self._reserve_bytes:
            return False
        free_bytes = gallery.disk.get_free_bytes()
        reserve_bytes = max(self._reserve_bytes, 2 * gallery.disk.full_threshold_bytes)
        if free_bytes >= reserve_bytes + gallery.index.estimate_required_bytes():
            self._max_used_bytes = None
            return False
        with gallery.read_transaction() as connection:
            used_bytes = get_used_bytes(connection)
        if self._max_used_bytes is None:
            # A small gallery on a disk that was already short of space may still grow into half of what is left.
            self._max_used_bytes = max(used_bytes, (used_bytes + free_bytes) // 2)
        if used_bytes <= self._max_used_bytes:
            return False
        with gallery.write_transaction() as connection:
            excess_bytes = min(used_bytes - self._max_used_bytes, gallery.database.max_wal_bytes)
            sighting_ids = retention.list_oldest_sightings(connection, excess_bytes)
            if sighting_ids:
                retention.delete_sightings(connection, sighting_ids)
                if not self._has_logged:
                    audit_log.record_action(connection, "crosscam serve", "evict")
        if not sighting_ids:
            return False
        gallery.database.checkpoint_wal(erased=True)
        if not self._has_logged:
            log.warning(
                "Only %.2f GB are free, so the oldest sightings are removed as new ones arrive", free_bytes / 1e9
            )
            self._has_logged = True
        return True
