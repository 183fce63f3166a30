"""Translate filters and pages to SQL."""

from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

from gallery.db.schema import sightings
from gallery.records import Page, SightingFilter
from runtime.common.types import IntArray

QueryT = TypeVar("QueryT", bound=sa.Select[*tuple[Any, ...]])


def build_conditions(sighting_filter: SightingFilter, table: sa.FromClause = sightings) -> list[sa.ColumnElement[bool]]:
    """Return the WHERE conditions on `table`, which has the columns `camera`, `start` and `end`."""
    conditions = []
    if sighting_filter.camera is not None:
        conditions.append(table.c.camera == sighting_filter.camera)
    if sighting_filter.since is not None:
        conditions.append(table.c.end >= sighting_filter.since)
    if sighting_filter.until is not None:
        conditions.append(table.c.start <= sighting_filter.until)
    return conditions


def apply_pagination(query: QueryT, id_column: sa.ColumnElement[int], page: Page) -> QueryT:
    """Restrict `query` to `page`, in descending order of `id_column`."""
    if page.before is not None:
        query = query.where(id_column < page.before)
    return query.order_by(id_column.desc()).limit(page.limit)


def fetch_id_array(connection: sa.Connection, query: sa.Select[Any] | sa.CompoundSelect[Any]) -> IntArray:
    """Return the single integer column of `query` as int64, shape (n,), in any order.

    The ids are transferred as a single string, which is many times faster than a row per id.
    """
    id_text = sa.cast(query.subquery().c[0], sa.Text)
    joined_ids = connection.scalar(sa.select(sa.func.aggregate_strings(id_text, " ")))
    return np.fromstring(joined_ids or "", np.int64, sep=" ")
