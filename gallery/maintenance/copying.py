"""Copy a whole gallery between databases, for backups and for the move to PostgreSQL."""

import sqlalchemy as sa

from gallery.db import postgresql, schema
from gallery.db.database import Database
from gallery.repositories.metadata import INDEX_TOKEN, delete_metadata_value
from runtime.common.errors import UserError
from runtime.common.progress import show_progress

BATCH_SIZE = 500  # rows
PROCESS_TABLES = schema.commit_markers, schema.key_requests  # state of running processes, which is not copied


def copy_gallery(source: Database, target: Database) -> dict[str, int]:
    """Copy a snapshot of `source` into the empty `target` in one transaction. Return the row counts by table name."""
    tables = [table for table in schema.tables.sorted_tables if table not in PROCESS_TABLES]
    with source.read_transaction() as source_connection, target.write_transaction() as target_connection:
        postgresql.allow_long_transaction(target_connection)
        if any(target_connection.scalar(sa.select(sa.exists().select_from(table))) for table in tables):
            raise UserError(f"{target.name} holds a gallery already; choose a new directory or an empty database")
        row_counts = {table.name: _count_rows(source_connection, table) for table in tables}
        with show_progress("Copying", sum(row_counts.values())) as advance:
            for table in tables:
                # Result rows are labeled with SQL names, but an INSERT takes column keys and ignores other names.
                column_keys = table.columns.keys()
                query = sa.select(table).order_by(*table.primary_key).execution_options(yield_per=BATCH_SIZE)
                for rows in source_connection.execute(query).partitions():
                    values = [dict(zip(column_keys, row, strict=True)) for row in rows]
                    target_connection.execute(table.insert(), values)
                    advance(len(rows))
                if schema.has_id_sequence(table) and (last_id := get_last_id(source_connection, table.name)):
                    set_last_id(target_connection, table.name, last_id)
        delete_metadata_value(target_connection, INDEX_TOKEN)
    return row_counts


def get_last_id(connection: sa.Connection, table_name: str) -> int | None:
    """Return the highest id that the table's sequence has issued, even if that row was deleted."""
    if connection.dialect.name == "sqlite":
        statement = "SELECT seq FROM sqlite_sequence WHERE name = :table_name"
    else:
        statement = "SELECT pg_sequence_last_value(pg_get_serial_sequence(:table_name, 'id'))"
    return connection.scalar(sa.text(statement), {"table_name": table_name})


def set_last_id(connection: sa.Connection, table_name: str, last_id: int) -> None:
    """Make the table's sequence continue after `last_id`."""
    parameters = {"table_name": table_name, "last_id": last_id}
    if connection.dialect.name == "sqlite":
        connection.execute(sa.text("DELETE FROM sqlite_sequence WHERE name = :table_name"), parameters)
        connection.execute(sa.text("INSERT INTO sqlite_sequence VALUES (:table_name, :last_id)"), parameters)
    else:
        connection.execute(sa.text("SELECT setval(pg_get_serial_sequence(:table_name, 'id'), :last_id)"), parameters)


def _count_rows(connection: sa.Connection, table: sa.Table) -> int:
    return connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0
