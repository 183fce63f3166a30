"""The references for identification: enrollment images, confirmed sightings and rejected sightings."""

import secrets
from typing import Any

import sqlalchemy as sa

from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import crops, identities, rejections, sightings
from gallery.records import Reference
from gallery.repositories.metadata import get_metadata_value, set_metadata_value

VERSION_KEY = "references_version"
MAX_CONFIRMED_PER_HOUR = 32
"""Of an identity's confirmed sightings in an hour, only this many, those with the highest weight, are references."""

# A sighting is confirmed only if its identity also has a name.
IS_CONFIRMED_IN_COLOR = (sightings.c.origin == "user") & sightings.c.user_group_id.is_(None) & ~sightings.c.monochrome

_ENROLLMENT_MAPPER = RecordMapper(
    Reference, crops, is_positive=sa.true(), camera=sa.null(), start=crops.c.time, end=crops.c.time
)
_CONFIRMED_MAPPER = RecordMapper(Reference, sightings, is_positive=sa.true())
_REJECTED_MAPPER = RecordMapper(Reference, sightings, identity_id=rejections.c.identity_id, is_positive=sa.false())


def get_references_version(connection: sa.Connection) -> str | None:
    return get_metadata_value(connection, VERSION_KEY)


def invalidate_references(connection: sa.Connection) -> None:
    """Change the references' version. Call it in every transaction that changes the result of `list_references`.

    The version is random, so a transaction that rolls back cannot leave a cache that matches a later version.
    """
    set_metadata_value(connection, VERSION_KEY, secrets.token_hex(8))


def list_references(connection: sa.Connection) -> list[Reference]:
    """Return the references of all named identities, ordered by identity id and then by start."""
    enrollment_query = _ENROLLMENT_MAPPER.query.where(crops.c.sighting_id.is_(None))
    confirmed_query = _CONFIRMED_MAPPER.query.where(sightings.c.id.in_(_select_confirmed_ids()))
    rejected_query = (
        _REJECTED_MAPPER.query.join_from(rejections, sightings)
        .join(identities, identities.c.id == rejections.c.identity_id)
        .where(identities.c.name.is_not(None), ~sightings.c.monochrome)
    )
    references = [
        *_ENROLLMENT_MAPPER.build_records(connection.execute(enrollment_query)),
        *_CONFIRMED_MAPPER.build_records(connection.execute(confirmed_query)),
        *_REJECTED_MAPPER.build_records(connection.execute(rejected_query)),
    ]
    return sorted(references, key=lambda reference: (reference.identity_id, reference.start))


def count_registered_identities(connection: sa.Connection, since: float, until: float) -> int:
    """Return the number of identities that have an enrollment image captured between `since` and `until`."""
    identity_count = sa.func.count(crops.c.identity_id.distinct())
    query = sa.select(identity_count).where(crops.c.sighting_id.is_(None), crops.c.time.between(since, until))
    return connection.scalar(query) or 0


def _select_confirmed_ids() -> sa.Select[Any]:
    """Return a query for the ids of the confirmed sightings that are references."""
    hour = sa.cast(sightings.c.start / 3600, sa.BigInteger)
    rank = sa.func.row_number().over(
        partition_by=(sightings.c.identity_id, hour), order_by=(sightings.c.weight.desc(), sightings.c.id.desc())
    )
    ranked = (
        sa.select(sightings.c.id, rank.label("rank"))
        .join(identities)
        .where(IS_CONFIRMED_IN_COLOR, identities.c.name.is_not(None))
        .subquery()
    )
    return sa.select(ranked.c.id).where(ranked.c.rank <= MAX_CONFIRMED_PER_HOUR)
