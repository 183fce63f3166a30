"""Format 2: monochrome sightings, users' merges and splits, the details of events, and indexes by time."""

import sqlalchemy as sa
from alembic import op

from runtime.common.errors import UserError
from runtime.common.images import decode_image, is_monochrome

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("sightings", sa.Column("monochrome", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("sightings", sa.Column("split_from", sa.Integer))
    op.add_column("changes", sa.Column("details", sa.JSON(none_as_null=True)))
    op.create_table(
        "merges",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("identity_id", sa.Integer, sa.ForeignKey("identities.id", ondelete="CASCADE"), nullable=False),
    )
    op.create_index("ix_merges_identity_id", "merges", ["identity_id"])
    op.drop_index("ix_sightings_origin", "sightings")
    op.create_index("ix_sightings_origin", "sightings", ["origin", "end"])
    op.create_index("ix_crops_registered", "crops", ["sighting_id", "time"])
    op.drop_index("ix_crops_sighting_id", "crops")

    connection = op.get_bind()
    last_crop_query = "SELECT jpeg FROM crops WHERE sighting_id = frames.sighting_id ORDER BY id DESC LIMIT 1"
    rows = connection.execute(sa.text(f"SELECT sighting_id, jpeg, ({last_crop_query}) FROM frames"))
    monochrome_rows = [
        {"id": sighting_id}
        for sighting_id, frame, crop in rows
        if _is_monochrome_jpeg(frame) and _is_monochrome_jpeg(crop)
    ]
    if monochrome_rows:
        connection.execute(sa.text("UPDATE sightings SET monochrome = TRUE WHERE id = :id"), monochrome_rows)


def _is_monochrome_jpeg(jpeg: bytes) -> bool:
    try:
        return is_monochrome(decode_image(jpeg, "a stored image"))
    except UserError:  # a damaged image must not keep the gallery from opening
        return False
