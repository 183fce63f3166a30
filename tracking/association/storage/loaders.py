"""Loads the inputs of identification and clustering from the gallery."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np
import sqlalchemy as sa

from gallery.gallery import Gallery
from gallery.records import Sighting, SightingFilter, build_time_filter
from gallery.repositories.people import crops, rejections, sightings
from gallery.repositories.people.sightings import IdentityAssignment
from tracking.association.config import AssociationConfig
from tracking.association.constraints import compute_cooccurrence_mask
from tracking.association.identification import IdentificationResult
from tracking.association.site.site_model import Embedded
from tracking.association.user_groups import UserGroup

FIRST_CROP_MARGIN_SECONDS = 600  # before the filter's start, so that a single lookup serves many writes


class NeighborLoader:
    """Finds sightings through the crop index. Call it only in write transactions, which serialize its state."""

    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self._first_crop_since = math.nan
        self._first_crop_id = 0  # of the sightings from `_first_crop_since` on

    def invalidate_first_crop_id(self) -> None:
        """Call after the times of stored sightings have changed."""
        self._first_crop_since = math.nan

    def load_neighbors(
        self, connection: sa.Connection, queries: Sequence[Embedded], crop_count: int, time_filter: SightingFilter
    ) -> list[Sighting]:
        """Return the sightings of the `crop_count` nearest crops of each query.

        `time_filter` only sets a lower bound on crop ids, so the result can include sightings outside it.
        """
        since = time_filter.since or 0
        if not 0 <= since - self._first_crop_since < 2 * FIRST_CROP_MARGIN_SECONDS:
            lookup_since = since - FIRST_CROP_MARGIN_SECONDS
            self._first_crop_id = crops.get_first_crop_id(connection, SightingFilter(since=lookup_since))
            self._first_crop_since = lookup_since
        embeddings = np.stack([query.embedding for query in queries])
        crop_ids = self._gallery.index.search_from_id(embeddings, crop_count, self._first_crop_id)
        return sightings.get_sightings_by_crop_ids(connection, crop_ids)


def load_finalized_identities(
    connection: sa.Connection,
    reassignable_sightings: Sequence[Sighting],
    candidates: Sequence[Sighting],
    time_filter: SightingFilter,
    count_per_camera: int,
) -> dict[int, list[Sighting]]:
    """Return, by identity id, the finalized sightings of the unnamed identities of both sequences.

    These are the latest `count_per_camera` in `time_filter`, and all that are concurrent with a reassignable sighting.
    """
    reassignable_ids = {sighting.id for sighting in reassignable_sightings}
    identity_ids = {
        sighting.identity_id for sighting in (*reassignable_sightings, *candidates) if sighting.name is None
    }
    members = sightings.list_recent_sightings_per_camera(
        connection, identity_ids, time_filter, count_per_camera, exclude_ids=reassignable_ids
    )
    members += sightings.list_concurrent_sightings(connection, reassignable_sightings, identity_ids)
    unique_members = {member.id: member for member in members}
    members_by_identity = defaultdict(list)
    for member in unique_members.values():
        members_by_identity[member.identity_id].append(member)
    return members_by_identity


def load_name_context(
    connection: sa.Connection, candidates: Sequence[IdentityAssignment], config: AssociationConfig
) -> list[Sighting]:
    """Return the sightings that can support or contradict `candidates`.

    These are the sightings with the same names in the presence window, and all that are concurrent with either.
    """
    if not candidates:
        return []
    candidate_sightings = [candidate.sighting for candidate in candidates]
    identity_ids = {candidate.identity_id for candidate in candidates}
    presence_filter = build_time_filter(candidate_sightings, config.presence_window_seconds)
    named_sightings = sightings.list_recent_sightings(
        connection, presence_filter, config.max_named_context_sightings, identity_ids
    )
    return named_sightings + _load_concurrent_sightings(connection, candidate_sightings + named_sightings)


def _load_concurrent_sightings(connection: sa.Connection, anchors: Sequence[Sighting]) -> list[Sighting]:
    """Return the sightings in the time span of `anchors`, without the confirmed sightings that overlap no anchor.

    An identity can have thousands of those, and the comparison of candidates is quadratic.
    """
    concurrent_sightings = sightings.list_concurrent_sightings(connection, anchors)
    unconfirmed_sightings = [sighting for sighting in concurrent_sightings if not sighting.is_confirmed]
    confirmed_sightings = [sighting for sighting in concurrent_sightings if sighting.is_confirmed]
    if not confirmed_sightings:
        return unconfirmed_sightings
    overlaps_anchor = np.any(compute_cooccurrence_mask(confirmed_sightings, anchors), 1)
    return unconfirmed_sightings + list(compress(confirmed_sightings, overlaps_anchor))


def load_user_groups(connection: sa.Connection, result: IdentificationResult) -> list[UserGroup]:
    """Return the user groups in which `result` gives a name to a member, or revokes it."""
    assigned_sightings = [assignment.sighting for assignment in result.assignments]
    group_keys = dict.fromkeys(
        (sighting.identity_id, sighting.user_group_id)
        for sighting in (*assigned_sightings, *result.revoked_sightings)
        if sighting.is_in_user_group
    )
    assigned_identity_ids = {assignment.sighting.id: assignment.identity_id for assignment in result.assignments}
    user_groups = []
    for identity_id, user_group_id in group_keys:
        group_id = user_group_id or identity_id
        members = sightings.list_user_group(connection, identity_id, user_group_id)
        member_ids = [member.id for member in members]
        candidate_ids = {assigned_identity_ids.get(member_id, identity_id) for member_id in member_ids}
        user_group = UserGroup(
            group_id=group_id,
            members=members,
            rejected_ids=rejections.list_rejected_identity_ids(connection, member_ids),
            rejecting_ids=rejections.list_rejecting_identity_ids(connection, group_id),
            concurrent_sightings=sightings.list_concurrent_sightings(connection, members, candidate_ids),
            group_ids_by_identity={
                candidate_id: sightings.list_user_group_ids(connection, candidate_id) for candidate_id in candidate_ids
            },
        )
        user_groups.append(user_group)
    return user_groups
