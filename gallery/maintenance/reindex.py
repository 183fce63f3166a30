"""Recompute a gallery's embeddings from its stored crops, to change the embedder."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import sqlalchemy as sa

from gallery.db.schema import crops, sightings
from runtime.common.embeddings import l2_normalize
from runtime.common.images import decode_image
from runtime.common.progress import show_progress
from runtime.common.types import FloatArray, Image

EmbedFunction = Callable[[Sequence[Image]], FloatArray]
"""Maps n images to L2-normalized embeddings, shape (n, dimensions)."""

BATCH_SIZE = 256


def recompute_embeddings(connection: sa.Connection, embed_images: EmbedFunction) -> None:
    """Re-embed every crop, and give each sighting the mean of its crops. Identities and assignments are unchanged."""
    _recompute_crop_embeddings(connection, embed_images)
    _recompute_sighting_embeddings(connection)


def _recompute_crop_embeddings(connection: sa.Connection, embed_images: EmbedFunction) -> None:
    crop_ids = connection.scalars(sa.select(crops.c.id).order_by(crops.c.id)).all()
    with show_progress("Embedding the stored crops", len(crop_ids)) as advance:
        for offset in range(0, len(crop_ids), BATCH_SIZE):
            batch_ids = crop_ids[offset : offset + BATCH_SIZE]
            rows = connection.execute(sa.select(crops.c.id, crops.c.jpeg).where(crops.c.id.in_(batch_ids))).all()
            embeddings = embed_images([decode_image(row.jpeg, f"the stored crop {row.id}") for row in rows])
            embeddings_by_id = {row.id: embedding for row, embedding in zip(rows, embeddings, strict=True)}
            _set_embeddings(connection, crops, embeddings_by_id)
            advance(len(rows))


def _recompute_sighting_embeddings(connection: sa.Connection) -> None:
    sighting_ids = connection.scalars(sa.select(sightings.c.id)).all()
    query = sa.select(crops.c.sighting_id, crops.c.embedding).order_by(crops.c.sighting_id)
    for offset in range(0, len(sighting_ids), BATCH_SIZE):
        batch_ids = sighting_ids[offset : offset + BATCH_SIZE]
        rows = connection.execute(query.where(crops.c.sighting_id.in_(batch_ids))).all()
        embeddings_by_id = {
            sighting_id: l2_normalize(np.sum([embedding for _, embedding in crop_rows], axis=0))
            for sighting_id, crop_rows in groupby(rows, lambda row: row.sighting_id)
        }
        _set_embeddings(connection, sightings, embeddings_by_id)


def _set_embeddings(connection: sa.Connection, table: sa.Table, embeddings_by_id: dict[int, FloatArray]) -> None:
    rows = [{"row_id": row_id, "embedding": embedding} for row_id, embedding in embeddings_by_id.items()]
    connection.execute(table.update().where(table.c.id == sa.bindparam("row_id")), rows)
