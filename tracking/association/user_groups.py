"""Names for user groups: the sightings that a user linked to the same unnamed identity.

A group takes a name as a whole when a member passes identification, and loses it as a whole, so the user's links
always hold. The name stays automatic: members are not references until a user confirms a member.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gallery.records import Sighting
from gallery.repositories.people.overlaps import find_concurrent_pair
from gallery.repositories.people.sightings import IdentityAssignment
from tracking.association.identification import IdentificationResult
from tracking.association.references import ReferenceSet


@dataclass(frozen=True)
class UserGroup:
    """A group and its constraints. Its candidate identities are the current identity and those that members match."""

    group_id: int
    members: list[Sighting]
    rejected_ids: set[int]  # the identities and groups that members were split from
    rejecting_ids: set[int]  # the identities that have a sighting which was split from this group
    concurrent_sightings: list[Sighting]  # of the candidate identities, in the members' time spans
    group_ids_by_identity: Mapping[int, set[int]]  # the user groups of each candidate identity

    @property
    def has_name(self) -> bool:
        return self.members[0].name is not None


@dataclass(frozen=True)
class NameProposal:
    """`group` takes, or keeps, the name of `identity_id`."""

    group: UserGroup
    identity_id: int
    scores: dict[int, float]  # by sighting id, of the members that pass identification

    @property
    def is_current(self) -> bool:
        return self.group.members[0].identity_id == self.identity_id


@dataclass(frozen=True)
class NameRemoval:
    """`group` loses its name."""

    group: UserGroup


def decide_group_names(
    groups: Sequence[UserGroup], result: IdentificationResult, references: ReferenceSet
) -> list[NameProposal | NameRemoval]:
    """Return a decision for each of `groups` that has a name before or after `result` is applied."""
    revoked_ids = {sighting.id for sighting in result.revoked_sightings}
    decisions: list[NameProposal | NameRemoval] = []
    proposals = []
    for group in groups:
        if proposal := _propose_name(group, result.assignments, revoked_ids, references):
            proposals.append(proposal)
        elif group.members[0].user_group_id is not None:  # the group has an automatic name
            decisions.append(NameRemoval(group))

    margin = references.site_model.thresholds.name_margin / 2
    for proposal in proposals:
        is_contested = any(
            _is_blocked_by_proposal(proposal, other, margin) for other in proposals if other is not proposal
        )
        if not is_contested and not _conflicts_with_identity(proposal, result.assignments, revoked_ids):
            decisions.append(proposal)
        elif proposal.group.has_name:
            decisions.append(NameRemoval(proposal.group))
    return decisions


def _propose_name(
    group: UserGroup, assignments: Sequence[IdentityAssignment], revoked_ids: Collection[int], references: ReferenceSet
) -> NameProposal | None:
    """Return None unless the members support exactly one name, and no member was split from it."""
    assignments_by_id = {assignment.sighting.id: assignment for assignment in assignments}
    scores_by_identity: dict[int, dict[int, float]] = defaultdict(dict)
    for member in group.members:
        if assignment := assignments_by_id.get(member.id):
            scores_by_identity[assignment.identity_id][member.id] = assignment.score or 0
        elif member.name and member.score is not None and member.id not in revoked_ids:
            scores_by_identity[member.identity_id][member.id] = member.score
    if len(scores_by_identity) != 1:
        return None
    identity_id, scores = scores_by_identity.popitem()
    matches = references.match_sightings([member for member in group.members if not member.monochrome])
    name_threshold = references.site_model.name_threshold
    matches_other_name = any(
        match and match.identity_id != identity_id and match.score >= name_threshold for match in matches
    )
    if matches_other_name or identity_id in group.rejected_ids:
        return None
    return NameProposal(group, identity_id, scores)


def _is_blocked_by_proposal(proposal: NameProposal, other: NameProposal, margin: float) -> bool:
    """Of two groups that are known to be different people, only a group that leads by `margin` takes a new name."""
    if proposal.is_current or proposal.identity_id != other.identity_id:
        return False
    if max(proposal.scores.values()) - max(other.scores.values()) >= margin:
        return False
    group = proposal.group
    were_split = other.group.group_id in group.rejected_ids or group.group_id in other.group.rejected_ids
    return were_split or find_concurrent_pair(group.members, other.group.members) is not None


def _conflicts_with_identity(
    proposal: NameProposal, assignments: Sequence[IdentityAssignment], revoked_ids: Collection[int]
) -> bool:
    """Return whether a member is concurrent with, or was split from, a sighting that has or takes the name."""
    group = proposal.group
    identity_id = proposal.identity_id
    named_sightings = [
        sighting
        for sighting in group.concurrent_sightings
        if sighting.identity_id == identity_id and (sighting.id not in revoked_ids or sighting.is_in_user_group)
    ]
    named_sightings += [
        assignment.sighting
        for assignment in assignments
        if assignment.identity_id == identity_id and assignment.sighting.origin != "user"
    ]
    if find_concurrent_pair(group.members, named_sightings):
        return True
    if proposal.is_current:
        return False
    return bool(group.rejected_ids & group.group_ids_by_identity[identity_id]) or identity_id in group.rejecting_ids
