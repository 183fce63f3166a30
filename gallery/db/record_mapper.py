"""Convert between dataclass records and table rows by field name."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import sqlalchemy as sa

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

RecordT = TypeVar("RecordT", bound="DataclassInstance")


class RecordMapper(Generic[RecordT]):
    """Pairs each field of a dataclass with the column that has the same Python key, or with a given expression.

    `columns` is in field order, so reordering fields or columns is safe. A field without a column, as after a rename
    on one side only, raises KeyError when the mapper is created, which is at import.
    """

    def __init__(self, record_type: type[RecordT], table: sa.Table, /, **expressions: sa.ColumnElement[Any]) -> None:
        self._record_type = record_type
        self._field_names = [field.name for field in fields(record_type)]
        if unknown_names := expressions.keys() - self._field_names:
            raise KeyError(f"{record_type.__name__} has no fields {sorted(unknown_names)}")
        self.columns: list[sa.ColumnElement[Any]] = [
            expressions[name].label(name) if name in expressions else table.c[name] for name in self._field_names
        ]
        self.query: sa.Select[*tuple[Any, ...]] = sa.select(*self.columns)

    def build_record(self, row: Sequence[Any]) -> RecordT:
        """Convert a row of `query`, or of another statement that returns exactly `columns`."""
        return self._record_type(*row)

    def build_records(self, rows: Iterable[Sequence[Any]]) -> list[RecordT]:
        """Apply `build_record` to each of `rows`."""
        return [self._record_type(*row) for row in rows]

    def get_column_values(self, record: RecordT) -> dict[str, Any]:
        """Return the values of `record` by column key, for an INSERT or UPDATE."""
        return {name: getattr(record, name) for name in self._field_names}
