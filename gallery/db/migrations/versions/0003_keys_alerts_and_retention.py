"""Format 3: keys, sessions, the audit log, webhooks, jobs, the watchlist, holds, and ignore regions."""

import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _define_columns(nullable: bool = False, **column_types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=nullable) for name, column_type in column_types.items()]


def _create_table_with_id(name: str, *columns: Any) -> None:
    op.create_table(name, sa.Column("id", sa.Integer, primary_key=True), *columns, sqlite_autoincrement=True)


def upgrade() -> None:
    for table, name, column_type, default in (
        ("identities", "watched", sa.Boolean, sa.false()),
        ("sightings", "held", sa.Boolean, sa.false()),
        ("sightings", "size", sa.Integer, sa.text("0")),
        ("cameras", "ignore", sa.JSON, "[]"),
        ("erased_sightings", "time", sa.Double, sa.text("0")),
    ):
        op.add_column(table, sa.Column(name, column_type, nullable=False, server_default=default))
    op.add_column("identities", sa.Column("alerted", sa.Double))
    _create_table_with_id("keys", *_define_columns(name=sa.Text, role=sa.Text, created=sa.Double, digest=sa.Text))
    session_columns = _define_columns(digest=sa.Text, key_digest=sa.Text, expires=sa.Double, link=sa.Boolean)
    op.create_table("sessions", *session_columns, sa.PrimaryKeyConstraint("digest"))
    _create_table_with_id(
        "audit",
        *_define_columns(time=sa.Double, key=sa.Text, action=sa.Text),
        *_define_columns(nullable=True, identity_id=sa.Integer, subject=sa.Text),
    )
    _create_table_with_id(
        "webhooks",
        *_define_columns(url=sa.Text, secret=sa.Text, events=sa.JSON, position=sa.Integer),
        *_define_columns(nullable=True, failure=sa.Text),
    )
    _create_table_with_id(
        "jobs",
        *_define_columns(file=sa.Text, camera=sa.Text, start=sa.Double, state=sa.Text, frames=sa.Integer),
        *_define_columns(nullable=True, total_frames=sa.Integer, message=sa.Text),
    )
    for table, column in (("keys", "name"), ("keys", "digest"), ("audit", "time"), ("audit", "identity_id")):
        op.create_index(f"ix_{table}_{column}", table, [column], unique=table == "keys")

    connection = op.get_bind()
    parameters = {"now": time.time()}
    for statement in (
        """UPDATE sightings SET size = length(vector)
            + (SELECT coalesce(sum(length(jpeg) + length(vector)), 0) FROM crops WHERE sighting_id = sightings.id)
            + (SELECT coalesce(sum(length(jpeg)), 0) FROM frames WHERE sighting_id = sightings.id)""",
        "UPDATE erased_sightings SET time = :now",
        "INSERT INTO facts VALUES ('expiry_since', :now)",
        """INSERT INTO keys (name, role, created, digest)
            SELECT 'first', 'admin', :now, value FROM facts WHERE key = 'api_key_sha256'""",
        "DELETE FROM facts WHERE key = 'api_key_sha256'",
    ):
        connection.execute(sa.text(statement), parameters)
    op.create_index("ix_sightings_stored", "sightings", ["stored", "held", "size"])
    op.create_index("ix_sightings_open", "sightings", ["open"])
    op.create_index("ix_sightings_path", "sightings", ["identity_id", "start"])
    op.create_index("ix_sightings_listed", "sightings", ["camera", "id"])
    for name, columns in (("ix_sightings_end", ["end", "start"]), ("ix_sightings_camera", ["camera", "end", "start"])):
        op.drop_index(name)
        op.create_index(name, "sightings", columns)
