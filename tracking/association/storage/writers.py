"""Writes the results of identification and clustering to the gallery.

The `create_*` functions create the identities that their assignments need. The caller applies the assignments.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from gallery.records import Sighting
from gallery.repositories.people import alerts, identities, rejections, sightings
from gallery.repositories.people.sightings import IdentityAssignment
from tracking.association.sighting_clustering import SightingCluster
from tracking.association.user_groups import NameProposal, NameRemoval


def create_cluster_assignments(
    connection: sa.Connection, clusters: Sequence[SightingCluster], identity_ids: Sequence[int | None]
) -> list[IdentityAssignment]:
    """Assign each cluster's members to its entry in `identity_ids`, or to a new identity where that is None."""
    assignments = []
    for cluster, inherited_id in zip(clusters, identity_ids, strict=True):
        identity_id = inherited_id or identities.create_identity(connection)
        for member, score in zip(cluster.members, cluster.scores, strict=True):
            assignments.append(IdentityAssignment(member, identity_id, score))
    return assignments


def create_unnamed_assignments(
    connection: sa.Connection, revoked_sightings: Sequence[Sighting]
) -> list[IdentityAssignment]:
    """Assign `revoked_sightings` to new unnamed identities. Sightings that shared a name stay together."""
    previous_ids = dict.fromkeys(sighting.identity_id for sighting in revoked_sightings)
    successor_ids = {previous_id: identities.create_identity(connection) for previous_id in previous_ids}
    return [IdentityAssignment(sighting, successor_ids[sighting.identity_id], None) for sighting in revoked_sightings]


def create_user_group_assignments(
    connection: sa.Connection, decisions: Sequence[NameProposal | NameRemoval]
) -> list[IdentityAssignment]:
    """Assign every member of each group to the group's name, or to a new unnamed identity."""
    assignments = []
    for decision in decisions:
        group = decision.group
        if isinstance(decision, NameRemoval):
            assignments += _create_removal_assignments(connection, group.group_id, group.members)
            continue
        for member in group.members:
            score = decision.scores.get(member.id)
            assignments.append(
                IdentityAssignment(
                    member, decision.identity_id, score, moves_user_group=True, user_group_id=group.group_id
                )
            )
    return assignments


def release_unsupported_groups(connection: sa.Connection, identity_id: int) -> None:
    """Remove the name from each user group of `identity_id` that no longer has a member that passed identification."""
    for group_id in sightings.list_user_group_ids(connection, identity_id):
        members = sightings.list_user_group(connection, identity_id, group_id)
        if all(member.score is None for member in members):
            sightings.apply_assignments(connection, _create_removal_assignments(connection, group_id, members))


def publish_arrivals_and_alerts(
    connection: sa.Connection,
    assignments: Sequence[IdentityAssignment],
    changed_sightings: Sequence[Sighting],
    identified_ids: set[int],
    cooldown_seconds: float,
) -> None:
    """Publish the events that follow from `assignments`, which have been applied.

    A sighting that moves to another identity is an arrival if this write changed it or if it is in `identified_ids`.
    """
    changed_ids = {sighting.id for sighting in changed_sightings}
    moved_ids = {
        assignment.sighting.id
        for assignment in assignments
        if assignment.identity_id != assignment.sighting.identity_id
    }
    arrived_ids = moved_ids & (changed_ids | identified_ids)
    named_ids = {sighting.id for sighting in changed_sightings if sighting.name}
    event_sightings = sightings.get_sightings_by_ids(connection, arrived_ids | named_ids)
    alerts.publish_arrivals(connection, [sighting for sighting in event_sightings if sighting.id in arrived_ids])
    alerts.raise_alerts(connection, event_sightings, cooldown_seconds)


def _create_removal_assignments(
    connection: sa.Connection, group_id: int, members: Sequence[Sighting]
) -> list[IdentityAssignment]:
    """Assign a named user group to a new unnamed identity, which inherits the group's rejections."""
    identity_id = identities.create_identity(connection)
    rejections.copy_rejections(connection, group_id, identity_id)
    return [IdentityAssignment(member, identity_id, None, moves_user_group=True) for member in members]
