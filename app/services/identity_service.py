"""Registers, updates, corrects and erases identities."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from app.services.query_images import QueryMode, detect_and_embed
from app.services.search_service import ImageQuery
from gallery.gallery import Gallery
from gallery.records import Identity, Sighting, SightingFilter
from gallery.repositories import audit_log, idempotency
from gallery.repositories.idempotency import IdempotencyKey
from gallery.repositories.people import corrections, crops, identities, sightings
from runtime.common.errors import ConflictError, UserError
from runtime.common.images import crop_image
from runtime.common.records import Crop
from runtime.common.types import FloatArray, Image
from tracking.association.associator import IdentityAssociator
from tracking.association.storage.writers import release_unsupported_groups
from tracking.pipeline.model_bundle import ModelBundle
from tracking.single_camera.sighting_builder import make_crop

# Among more registered people, chance matches between different people would refuse much of a bulk registration.
MAX_STRICT_IDENTITY_COUNT = 100


@dataclass(frozen=True)
class SightingWithCrops:
    sighting: Sighting
    crop_ids: list[int]


class IdentityService:
    """A write returns all that its response needs, so that no read can fail after the commit.

    `actor` is the key name for the audit log. `version` is the `Identity.version` that the user last read; None skips
    the check.
    """

    def __init__(self, gallery: Gallery, associator: IdentityAssociator, models: ModelBundle) -> None:
        self._gallery = gallery
        self._associator = associator
        self._models = models

    @property
    def association_window_seconds(self) -> float:
        """The time before and after a reference within which it names sightings."""
        return self._models.thresholds.association_window_seconds

    def detect_and_embed(self, image: Image, mode: QueryMode, box: FloatArray | None) -> tuple[FloatArray, FloatArray]:
        """Return the boxes, of shape (people, 4), and the embeddings of the people in `image`."""
        return detect_and_embed(image, self._models, mode, box)

    def extract_enrollment_crop(self, image: Image, name: str, mode: QueryMode, box: FloatArray | None) -> Crop:
        """Return the crop of the only person in `image`. `name` identifies the image in error messages."""
        boxes, embeddings = self.detect_and_embed(image, mode, box)
        if len(boxes) == 0:
            message = f"no person was detected in {name}; if it is a crop of a person, use the mode crop"
            raise UserError(message, "no_person")
        if len(boxes) > 1:
            rounded_boxes = boxes.round().astype(int).tolist()
            message = f"{name} shows {len(boxes)} people; give one as the box: {rounded_boxes}"
            raise UserError(message, "several_people", boxes=rounded_boxes)
        return make_crop(time.time(), crop_image(image, boxes[0]), embeddings[0])

    def register_identity(
        self,
        enrollment_crops: Sequence[Crop],
        actor: str = "",
        allow_duplicate: bool = False,
        idempotency_key: IdempotencyKey | None = None,
        **fields: Any,
    ) -> Identity:
        """Create a named identity with `fields`, and name the stored sightings that match `enrollment_crops`."""
        with self._gallery.write_transaction() as connection:
            if previous_id := idempotency.find_previous_result(connection, idempotency_key):
                return identities.get_identity(connection, previous_id)
            if not allow_duplicate:
                identities.check_name_available(connection, fields["name"], fields.get("external_id"))
                self._check_not_registered(connection, enrollment_crops, fields.get("watched", False))
            identity_id = identities.create_identity(connection, **fields)
            crops.add_crops(connection, [(identity_id, crop) for crop in enrollment_crops], "identity_id")
            idempotency.record_result(connection, idempotency_key, identity_id)
            audit_log.record_action(connection, actor, "register", [identity_id])
            self._associator.apply_references(connection, identity_id)
            return identities.get_identity(connection, identity_id)

    def add_enrollment_crops(
        self,
        identity_id: int,
        enrollment_crops: Sequence[Crop],
        actor: str = "",
        idempotency_key: IdempotencyKey | None = None,
    ) -> Identity:
        with self._gallery.write_transaction() as connection:
            if previous_id := idempotency.find_previous_result(connection, idempotency_key):
                return identities.get_identity(connection, previous_id)
            identity = identities.get_identity_for_update(connection, identity_id)
            if identity.name is None:
                raise UserError(f"identity {identity.id} has no name; name it before adding enrollment images")
            crops.add_crops(connection, [(identity.id, crop) for crop in enrollment_crops], "identity_id")
            idempotency.record_result(connection, idempotency_key, identity.id)
            audit_log.record_action(connection, actor, "add_photos", [identity.id])
            since = min(crop.time for crop in enrollment_crops) - self.association_window_seconds
            self._associator.apply_references(connection, identity.id, since)
            return identities.get_identity(connection, identity.id)

    def update_identity(
        self,
        identity_id: int,
        actor: str = "",
        version: str | None = None,
        allow_duplicate: bool = False,
        **fields: Any,
    ) -> Identity:
        """Replace `fields`. Naming an unnamed identity confirms its sightings, which then name other sightings."""
        with self._open_audited_write(identity_id, actor, "change") as (connection, identity):
            identity.check_version(version, include_sightings=not identity.name)
            name = fields.get("name")
            if name and name.casefold() != (identity.name or "").casefold() and not allow_duplicate:
                external_id = fields.get("external_id", identity.external_id)
                identities.check_name_available(connection, name, external_id, identity.id)
            identities.update_identity(connection, identity, **fields)
            if not identity.name:
                self._associator.apply_references(connection, identity.id)
            return identities.get_identity(connection, identity.id)

    def erase_identity(
        self,
        identity_id: int,
        actor: str = "",
        version: str | None = None,
        included: Mapping[int, str | None] | None = None,
    ) -> None:
        """Atomically erase an identity and those in `included`, which maps ids to versions."""
        expected_versions = [(identity_id, version), *(included or {}).items()]
        with self._gallery.write_transaction(erasing=True) as connection:
            erased_ids = set()
            for requested_id, expected_version in expected_versions:
                identity = identities.get_identity_for_update(connection, requested_id)
                identity.check_version(expected_version)
                erased_ids.add(identity.id)
            audit_log.record_action(connection, actor, "erase", sorted(erased_ids))
            for erased_id in sorted(erased_ids):
                identities.erase_identity(connection, erased_id)
            self._clear_caches()
        self._clear_caches()  # a search may have refilled them before the commit

    def unregister_identity(self, identity_id: int, actor: str = "", version: str | None = None) -> None:
        with self._open_audited_write(identity_id, actor, "unregister", erasing=True) as (connection, identity):
            identity.check_version(version, include_sightings=False)
            identities.unregister_identity(connection, identity)
            self._associator.clear_references()
        self._associator.clear_references()  # a search may have reloaded them before the commit

    def set_identity_hold(self, identity_id: int, held: bool, actor: str = "", version: str | None = None) -> None:
        """Exempt all sightings of the identity from retention if `held`, or else release them."""
        with self._open_audited_write(identity_id, actor, "hold" if held else "release") as (connection, identity):
            identity.check_version(version)
            sightings.set_hold(connection, held, "identity_id", identity.id)

    def set_sighting_hold(self, sighting_id: int, held: bool, actor: str = "") -> SightingWithCrops:
        with self._gallery.write_transaction() as connection:
            sighting = sightings.get_sighting(connection, sighting_id)
            audit_log.record_action(connection, actor, "hold" if held else "release", [sighting.identity_id])
            sightings.set_hold(connection, held, "id", sighting_id)
            return _get_sighting_with_crops(connection, sighting_id)

    def confirm_sighting(self, sighting_id: int, identity_id: int, actor: str = "") -> SightingWithCrops:
        with self._open_audited_write(identity_id, actor, "confirm") as (connection, identity):
            sighting = sightings.get_sighting(connection, sighting_id)
            corrections.confirm_sighting(connection, sighting, identity)
            if identity.name:
                since = None if sighting.user_group_id else sighting.start  # a user group is confirmed as a whole
                self._associator.apply_references(connection, identity.id, since)
            return _get_sighting_with_crops(connection, sighting_id)

    def merge_identities(
        self,
        identity_id: int,
        other_id: int,
        actor: str = "",
        version: str | None = None,
        other_version: str | None = None,
    ) -> Identity:
        with self._gallery.write_transaction() as connection:
            identity = identities.get_identity_for_update(connection, identity_id)
            other_identity = identities.get_identity_for_update(connection, other_id)
            # The sightings of the surviving identity, if it is named, are neither moved nor confirmed.
            identity.check_version(version, include_sightings=not identity.name)
            other_identity.check_version(
                other_version, include_sightings=bool(identity.name) or not other_identity.name
            )
            audit_log.record_action(connection, actor, "merge", [identity.id, other_identity.id])
            merged_id = corrections.merge_identities(connection, identity, other_identity)
            if identity.name or other_identity.name:
                self._associator.apply_references(connection, merged_id)
            return identities.get_identity(connection, merged_id)

    def split_identity(
        self, identity_id: int, sighting_ids: Sequence[int], actor: str = "", version: str | None = None
    ) -> Identity:
        """Move `sighting_ids` to a new identity, and return that identity."""
        with self._gallery.write_transaction() as connection:
            identity = identities.get_identity(connection, identity_id)
            identity.check_version(version, include_sightings=not identity.name)
            new_id = corrections.split_identity(connection, identity, sighting_ids)
            release_unsupported_groups(connection, identity.id)
            audit_log.record_action(connection, actor, "split", [identity.id, new_id])
            return identities.get_identity(connection, new_id)

    def _check_not_registered(
        self, connection: sa.Connection, enrollment_crops: Sequence[Crop], is_watched: bool
    ) -> None:
        """Raise ConflictError if `enrollment_crops` match a registered person.

        A sighting that matches two names takes neither. Above MAX_STRICT_IDENTITY_COUNT registered people, a match
        counts only if it puts a watch or named sightings at risk.
        """
        site_model = self._associator.get_site_model(connection)
        references = self._associator.get_references(connection, site_model)
        times = [crop.time for crop in enrollment_crops]
        margin_seconds = 2 * self.association_window_seconds  # beyond it, no sighting is in the window of both
        time_filter = SightingFilter(None, min(times) - margin_seconds, max(times) + margin_seconds)
        mask = references.compute_time_mask(time_filter) & references.is_positive
        if not mask.any():
            return
        embeddings = site_model.center_embeddings([ImageQuery(crop.embedding) for crop in enrollment_crops])
        scores = (references.embeddings @ embeddings.T).max(1)[mask]
        identity_ids = references.identity_ids[mask]
        is_strict = is_watched or len(np.unique(identity_ids)) <= MAX_STRICT_IDENTITY_COUNT
        match_count = np.count_nonzero(scores >= site_model.name_threshold)
        best_indices = np.argsort(-scores)[:match_count]
        for identity_id in dict.fromkeys(identity_ids[best_indices].tolist()):
            identity = identities.get_identity(connection, identity_id)
            if is_strict or identity.watched or identity.sighting_count:
                message = (
                    f"the photos match identity {identity_id}, and a sighting that matches two identities takes "
                    "neither name; add the photos to it, or set allow_duplicate for a different person"
                )
                raise ConflictError(message, "already_registered", identity_id=identity_id)

    @contextmanager
    def _open_audited_write(
        self, identity_id: int, actor: str, action: str, erasing: bool = False
    ) -> Iterator[tuple[sa.Connection, Identity]]:
        with self._gallery.write_transaction(erasing) as connection:
            identity = identities.get_identity_for_update(connection, identity_id)
            audit_log.record_action(connection, actor, action, [identity.id])
            yield connection, identity

    def _clear_caches(self) -> None:
        self._associator.invalidate_site_model()
        self._associator.clear_references()


def _get_sighting_with_crops(connection: sa.Connection, sighting_id: int) -> SightingWithCrops:
    crop_ids = crops.get_crop_ids_by_sighting(connection, [sighting_id])[sighting_id]
    return SightingWithCrops(sightings.get_sighting(connection, sighting_id), crop_ids)
