"""Format 4: tombstones, encrypted secrets, commit markers, resumable jobs, rejections and the merge history.

Secrets are encrypted after the migration, by `gallery.encryption.credentials.encrypt_stored_secrets`.
"""

import secrets
import time

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

IdType = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    _add_columns()
    _create_tables()
    _create_correction_tables()
    _backfill_tombstones()
    statement = sa.text("INSERT INTO facts VALUES ('gallery_id', :gallery_id)")
    op.get_bind().execute(statement, {"gallery_id": secrets.token_hex(16)})


def _add_columns() -> None:
    op.add_column("identities", sa.Column("alerted_sighting_id", IdType))
    op.add_column("identities", sa.Column("watch_expiry_announced", sa.Double))
    op.add_column("sightings", sa.Column("user_group_id", IdType))
    op.add_column("crops", sa.Column("uploaded", sa.Double))
    op.add_column("cameras", sa.Column("encrypted_url", sa.Text))
    op.add_column("webhooks", sa.Column("skipped_count", IdType, nullable=False, server_default=sa.text("0")))
    op.add_column("webhooks", sa.Column("encrypted_url", sa.Text))
    op.add_column("jobs", sa.Column("digest", sa.Text))
    op.add_column("jobs", sa.Column("analysis_start", sa.Double))
    op.add_column("jobs", sa.Column("checkpoint", sa.JSON(none_as_null=True)))
    op.create_index("ix_jobs_digest", "jobs", ["digest"])


def _create_tables() -> None:
    op.create_table(
        "job_sightings",
        sa.Column("job_id", IdType, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
    )
    op.create_index("ix_job_sightings_key", "job_sightings", ["key"])
    op.create_table(
        "commit_markers",
        sa.Column("writer_id", sa.Text, primary_key=True),
        sa.Column("sequence", IdType, nullable=False),
        sa.Column("time", sa.Double, nullable=False),
    )
    op.create_table(
        "key_requests",
        sa.Column("public_key", sa.Text, primary_key=True),
        sa.Column("key_id", sa.Text, primary_key=True),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("wrapped_key", sa.LargeBinary),
    )


def _create_correction_tables() -> None:
    op.create_table(
        "rejections",
        sa.Column("sighting_id", IdType, sa.ForeignKey("sightings.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("identity_id", IdType, primary_key=True, autoincrement=False, index=True),
    )
    op.create_table(
        "merge_history",
        sa.Column("source_id", IdType, primary_key=True, autoincrement=False),
        sa.Column("target_id", IdType, nullable=False, index=True),
        sa.Column("time", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "idempotency_keys",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("request_digest", sa.Text, nullable=False),
        sa.Column(
            "identity_id", IdType, sa.ForeignKey("identities.id", ondelete="CASCADE"), nullable=False, index=True
        ),
    )
    for statement in (
        "INSERT INTO rejections SELECT id, split_from FROM sightings WHERE split_from IS NOT NULL AND origin = 'user'",
        "INSERT INTO merge_history SELECT id, identity_id, :now FROM merges",
        """INSERT INTO merge_history SELECT aliases.id, sightings.identity_id, :now
            FROM aliases JOIN sightings ON sightings.id = aliases.sighting_id
            WHERE aliases.id NOT IN (SELECT id FROM merges)""",
    ):
        op.get_bind().execute(sa.text(statement), {"now": time.time()})
    op.drop_column("sightings", "split_from")


def _backfill_tombstones() -> None:
    """Create the tombstones for the erasures and revocations that format 3 still has records of."""
    tombstones = op.create_table(
        "tombstones",
        sa.Column("id", IdType, primary_key=True),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("details", sa.JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    connection = op.get_bind()
    kinds = {"identity_erased": "erasure", "identity_unregistered": "unregistration"}
    query = "SELECT time, kind, subject FROM changes WHERE kind IN ('identity_erased', 'identity_unregistered')"
    rows = [
        {"time": change.time, "kind": kinds[change.kind], "subject": change.subject, "details": {}}
        for change in connection.execute(sa.text(f"{query} ORDER BY id"))
    ]
    if sighting_keys := connection.scalars(sa.text("SELECT key FROM erased_sightings")).all():
        details = {"sighting_keys": list(sighting_keys)}
        # No identity has the id 0.
        rows.append({"time": time.time(), "kind": "erasure", "subject": "0", "details": details})
    for metadata_key in connection.scalars(sa.text("SELECT key FROM facts WHERE key LIKE 'revoked %'")):
        key_digest = metadata_key.removeprefix("revoked ")
        rows.append({"time": time.time(), "kind": "key_revocation", "subject": key_digest, "details": {}})
    if rows:
        connection.execute(tombstones.insert(), rows)
