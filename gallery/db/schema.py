"""The database tables. Every change to them needs a migration in migrations/versions.

SQL names are part of the storage format. A column whose Python name differs has that name as its `key`.
"""

from typing import Any

import numpy as np
import sqlalchemy as sa

from runtime.common.types import FloatArray

# SQLite's INTEGER has 64 bits, and is its only type that can auto-increment.
IdType = sa.BigInteger().with_variant(sa.Integer, "sqlite")


class EmbeddingType(sa.TypeDecorator[FloatArray]):
    """A one-dimensional array, stored as little-endian float32 values."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: FloatArray | None, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else value.astype("<f4").tobytes()

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> FloatArray | None:
        return None if value is None else np.frombuffer(value, "<f4")


def _define_required_column(name: str, column_type: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, column_type, nullable=False, **options)


def _define_foreign_key(name: str, target: str, **options: Any) -> sa.Column[int]:
    return sa.Column(name, IdType, sa.ForeignKey(target, ondelete="CASCADE"), **options)


def _define_table_with_id(name: str, *columns: Any) -> sa.Table:
    """Define a table with an auto-incrementing `id` whose values are never reused."""
    return sa.Table(name, tables, sa.Column("id", IdType, primary_key=True), *columns, sqlite_autoincrement=True)


def has_id_sequence(table: sa.Table) -> bool:
    """Return whether `table` has an auto-incrementing `id`."""
    return bool(table.dialect_options["sqlite"]["autoincrement"])


tables = sa.MetaData()

facts = sa.Table(
    "facts", tables, sa.Column("key", sa.Text, primary_key=True), _define_required_column("value", sa.Text)
)

cameras = sa.Table(
    "cameras",
    tables,
    sa.Column("name", sa.Text, primary_key=True),
    _define_required_column("url", sa.Text),
    _define_required_column("paused", sa.Boolean),
    _define_required_column("ignore", sa.JSON, server_default="[]", key="ignore_regions"),
    sa.Column("encrypted_url", sa.Text),  # if set, `url` has its credentials masked
)

identities = _define_table_with_id(
    "identities",
    sa.Column("name", sa.Text, index=True),
    sa.Column("external_id", sa.Text, index=True, unique=True),
    _define_required_column("metadata", sa.JSON, default={}),
    _define_required_column("created", sa.Double),
    _define_required_column("watched", sa.Boolean, server_default=sa.false()),
    sa.Column("alerted", sa.Double),
    sa.Column("alerted_sighting_id", IdType),
    sa.Column("watch_expiry_announced", sa.Double),
)

sightings = _define_table_with_id(
    "sightings",
    _define_required_column("key", sa.Text, index=True, unique=True),
    _define_required_column("camera", sa.Text),
    _define_required_column("start", sa.Double),
    _define_required_column("end", sa.Double),
    _define_required_column("stored", sa.Double),
    _define_required_column("open", sa.Boolean, index=True),
    _define_foreign_key("identity_id", "identities.id", nullable=False),
    sa.Column("score", sa.Double),
    _define_required_column("origin", sa.Text),
    _define_required_column("weight", sa.Double),
    _define_required_column("vector", EmbeddingType, key="embedding"),
    _define_required_column("monochrome", sa.Boolean, server_default=sa.false()),
    _define_required_column("held", sa.Boolean, server_default=sa.false()),
    _define_required_column("size", IdType, server_default=sa.text("0")),  # bytes of images and embeddings
    sa.Column("user_group_id", IdType),
    sa.Index("ix_sightings_stored", "stored", "held", "size"),
    sa.Index("ix_sightings_path", "identity_id", "start"),
    sa.Index("ix_sightings_listed", "camera", "id"),
    sa.Index("ix_sightings_origin", "origin", "end"),
    sa.Index("ix_sightings_end", "end", "start"),
    sa.Index("ix_sightings_camera", "camera", "end", "start"),
    sa.Index("ix_sightings_identity", "identity_id", "camera", "end", "start"),
)

frames = sa.Table(
    "frames",
    tables,
    _define_foreign_key("sighting_id", "sightings.id", primary_key=True),
    _define_required_column("jpeg", sa.LargeBinary),
)

# A crop belongs either to a sighting or, as an enrollment image, to an identity.
crops = _define_table_with_id(
    "crops",
    _define_foreign_key("sighting_id", "sightings.id"),
    _define_foreign_key("identity_id", "identities.id", index=True),
    _define_required_column("time", sa.Double),
    _define_required_column("vector", EmbeddingType, key="embedding"),
    _define_required_column("jpeg", sa.LargeBinary),
    sa.Column("uploaded", sa.Double),
    sa.Index("ix_crops_registered", "sighting_id", "time"),
)

# The id of an automatically merged identity refers to one of its sightings, so it resolves after re-association.
aliases = sa.Table(
    "aliases",
    tables,
    sa.Column("id", IdType, primary_key=True, autoincrement=False),
    _define_foreign_key("sighting_id", "sightings.id", nullable=False, index=True),
)

# The id of an identity that a user merged into another.
merges = sa.Table(
    "merges",
    tables,
    sa.Column("id", IdType, primary_key=True, autoincrement=False),
    _define_foreign_key("identity_id", "identities.id", nullable=False, index=True),
)

# A user rejected the sighting as this identity.
rejections = sa.Table(
    "rejections",
    tables,
    _define_foreign_key("sighting_id", "sightings.id", primary_key=True),
    sa.Column("identity_id", IdType, primary_key=True, autoincrement=False, index=True),
)

# For the audit log's person filter. It has no foreign keys, so that it survives erasure as the audit log does.
merge_history = sa.Table(
    "merge_history",
    tables,
    sa.Column("source_id", IdType, primary_key=True, autoincrement=False),
    _define_required_column("target_id", IdType, index=True),
    _define_required_column("time", sa.Double, index=True),
)

idempotency_keys = sa.Table(
    "idempotency_keys",
    tables,
    sa.Column("digest", sa.Text, primary_key=True),
    _define_required_column("request_digest", sa.Text),
    _define_foreign_key("identity_id", "identities.id", nullable=False, index=True),
)

# Prevents a tracker that still tracks an erased sighting from storing it again.
erased_sightings = sa.Table(
    "erased_sightings",
    tables,
    sa.Column("key", sa.Text, primary_key=True),
    _define_required_column("time", sa.Double, server_default=sa.text("0")),
)

changes = _define_table_with_id(
    "changes",
    _define_required_column("time", sa.Double),
    _define_required_column("kind", sa.Text),
    _define_required_column("subject", sa.Text),
    sa.Column("details", sa.JSON(none_as_null=True)),
)

keys = _define_table_with_id(
    "keys",
    _define_required_column("name", sa.Text, index=True, unique=True),
    _define_required_column("role", sa.Text),
    _define_required_column("created", sa.Double),
    _define_required_column("digest", sa.Text, index=True, unique=True),
)

sessions = sa.Table(
    "sessions",
    tables,
    sa.Column("digest", sa.Text, primary_key=True),
    _define_required_column("key_digest", sa.Text),
    _define_required_column("expires", sa.Double),
    _define_required_column("link", sa.Boolean),
)

audit = _define_table_with_id(
    "audit",
    _define_required_column("time", sa.Double, index=True),
    _define_required_column("key", sa.Text),
    _define_required_column("action", sa.Text),
    sa.Column("identity_id", IdType, index=True),
    sa.Column("subject", sa.Text),
)

webhooks = _define_table_with_id(
    "webhooks",
    _define_required_column("url", sa.Text),
    _define_required_column("secret", sa.Text),
    _define_required_column("events", sa.JSON),
    _define_required_column("position", IdType),
    sa.Column("failure", sa.Text),
    _define_required_column("skipped_count", IdType, server_default=sa.text("0")),
    sa.Column("encrypted_url", sa.Text),  # if set, `url` has its credentials masked
)

jobs = _define_table_with_id(
    "jobs",
    _define_required_column("file", sa.Text),
    _define_required_column("camera", sa.Text),
    _define_required_column("start", sa.Double),
    _define_required_column("state", sa.Text),
    _define_required_column("frames", IdType),
    sa.Column("total_frames", IdType),
    sa.Column("message", sa.Text),
    sa.Column("digest", sa.Text, index=True),  # SHA-256 of the file
    sa.Column("analysis_start", sa.Double),
    sa.Column("checkpoint", sa.JSON(none_as_null=True)),
)

# The keys of the sightings that a job produced.
job_sightings = sa.Table(
    "job_sightings",
    tables,
    _define_foreign_key("job_id", "jobs.id", primary_key=True),
    sa.Column("key", sa.Text, primary_key=True, index=True),
)

# Erasures and revocations. They never expire, since a backup of any age may be restored.
tombstones = _define_table_with_id(
    "tombstones",
    _define_required_column("time", sa.Double),
    _define_required_column("kind", sa.Text),
    _define_required_column("subject", sa.Text),
    _define_required_column("details", sa.JSON),
)

# The last transaction that each process committed to PostgreSQL. It shows the outcome of an interrupted commit.
commit_markers = sa.Table(
    "commit_markers",
    tables,
    sa.Column("writer_id", sa.Text, primary_key=True),
    _define_required_column("sequence", IdType),
    _define_required_column("time", sa.Double),
)

# A process's request for an encryption key, which another process answers by encrypting it to `public_key`.
key_requests = sa.Table(
    "key_requests",
    tables,
    sa.Column("public_key", sa.Text, primary_key=True),
    sa.Column("key_id", sa.Text, primary_key=True),
    _define_required_column("time", sa.Double),
    sa.Column("wrapped_key", sa.LargeBinary),
)
