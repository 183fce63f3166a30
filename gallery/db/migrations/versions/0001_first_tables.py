"""Format 1: identities, sightings, crops, frames, cameras, metadata and the change log."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _define_columns(**column_types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name, column_type in column_types.items()]


def _define_foreign_key(name: str, target: str, nullable: bool = False) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, sa.ForeignKey(target, ondelete="CASCADE"), nullable=nullable)


def _create_table_with_id(name: str, *columns: Any) -> None:
    op.create_table(name, sa.Column("id", sa.Integer, primary_key=True), *columns, sqlite_autoincrement=True)


def upgrade() -> None:
    op.create_table("facts", *_define_columns(key=sa.Text, value=sa.Text), sa.PrimaryKeyConstraint("key"))
    op.create_table(
        "cameras", *_define_columns(name=sa.Text, url=sa.Text, paused=sa.Boolean), sa.PrimaryKeyConstraint("name")
    )
    _create_table_with_id(
        "identities",
        sa.Column("name", sa.Text),
        sa.Column("external_id", sa.Text),
        *_define_columns(metadata=sa.JSON, created=sa.Double),
    )
    _create_table_with_id(
        "sightings",
        *_define_columns(
            key=sa.Text, camera=sa.Text, start=sa.Double, end=sa.Double, stored=sa.Double, open=sa.Boolean
        ),
        _define_foreign_key("identity_id", "identities.id"),
        sa.Column("score", sa.Double),
        *_define_columns(origin=sa.Text, weight=sa.Double, vector=sa.LargeBinary),
    )
    op.create_table(
        "frames",
        _define_foreign_key("sighting_id", "sightings.id"),
        *_define_columns(jpeg=sa.LargeBinary),
        sa.PrimaryKeyConstraint("sighting_id"),
    )
    _create_table_with_id(
        "crops",
        _define_foreign_key("sighting_id", "sightings.id", nullable=True),
        _define_foreign_key("identity_id", "identities.id", nullable=True),
        *_define_columns(time=sa.Double, vector=sa.LargeBinary, jpeg=sa.LargeBinary),
    )
    op.create_table(
        "aliases",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        _define_foreign_key("sighting_id", "sightings.id"),
    )
    op.create_table("erased_sightings", *_define_columns(key=sa.Text), sa.PrimaryKeyConstraint("key"))
    _create_table_with_id("changes", *_define_columns(time=sa.Double, kind=sa.Text, subject=sa.Text))

    for table, column, unique in (
        ("identities", "name", False),
        ("identities", "external_id", True),
        ("sightings", "key", True),
        ("sightings", "end", False),
        ("sightings", "origin", False),
        ("crops", "sighting_id", False),
        ("crops", "identity_id", False),
        ("aliases", "sighting_id", False),
    ):
        op.create_index(f"ix_{table}_{column}", table, [column], unique=unique)
    op.create_index("ix_sightings_camera", "sightings", ["camera", "end"])
    op.create_index("ix_sightings_identity", "sightings", ["identity_id", "camera", "end", "start"])
