"""The history of merges. It holds ids only, and survives erasure so that the audit log can follow a person."""

import time
from collections.abc import Mapping

import sqlalchemy as sa

from gallery.db.schema import aliases, merge_history, sightings
from gallery.repositories import change_log


def record_merges(connection: sa.Connection, target_ids: Mapping[int, int]) -> None:
    """Store and publish merges. `target_ids` maps each merged id to the id that it joined."""
    if not target_ids:
        return
    rows = [{"source_id": source, "target_id": target} for source, target in target_ids.items()]
    connection.execute(merge_history.insert().values(time=time.time()), rows)
    events = [{"identity_id": source, "into_identity_id": target} for source, target in target_ids.items()]
    change_log.publish_events(connection, "identity_merged", events)


def select_equivalent_ids(connection: sa.Connection, identity_id: int) -> sa.Select[int]:
    """Return a query for all the ids of one person: the id that `identity_id` merged into, and all merged into that."""
    visited_ids = {identity_id}
    target_query = sa.select(merge_history.c.target_id).where(merge_history.c.source_id == sa.bindparam("source"))
    while (target_id := connection.scalar(target_query, {"source": identity_id})) and target_id not in visited_ids:
        visited_ids.add(target_id)
        identity_id = target_id
    # An automatically merged id follows a sighting, which may have moved since the merge.
    alias_ids = sa.select(aliases.c.id).join(sightings).where(sightings.c.identity_id == identity_id)
    seeds = sa.union(sa.select(sa.cast(identity_id, sa.BigInteger).label("id")), alias_ids).subquery()
    ids = sa.select(seeds.c.id).cte("equivalent_ids", recursive=True)
    ids = ids.union(sa.select(merge_history.c.source_id).join(ids, merge_history.c.target_id == ids.c.id))
    return sa.select(ids.c.id)
