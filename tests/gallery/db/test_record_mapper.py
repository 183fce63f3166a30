"""Conversion between records and rows."""

from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from gallery.db.record_mapper import RecordMapper

TABLE = sa.Table("items", sa.MetaData(), sa.Column("id", sa.Integer), sa.Column("sql_name", sa.Text, key="label"))


@dataclass
class Item:
    label: str
    id: int


def test_fields_map_by_column_key_regardless_of_order():
    mapper = RecordMapper(Item, TABLE)
    item = Item(label="first", id=7)
    engine = sa.create_engine("sqlite://")
    with engine.begin() as connection:
        TABLE.create(connection)
        connection.execute(TABLE.insert(), mapper.get_column_values(item))
        assert connection.exec_driver_sql("SELECT id, sql_name FROM items").all() == [(7, "first")]
        assert mapper.build_records(connection.execute(mapper.query)) == [item]
    engine.dispose()


def test_field_without_column_is_refused():
    @dataclass
    class RenamedItem:
        title: str

    with pytest.raises(KeyError, match="title"):
        RecordMapper(RenamedItem, TABLE)


def test_expression_without_field_is_refused():
    with pytest.raises(KeyError, match="title"):
        RecordMapper(Item, TABLE, title=sa.null())
