"""The key-value metadata of a gallery, stored in the table `facts`."""

import sqlalchemy as sa

from gallery.db.schema import facts

GALLERY_ID = "gallery_id"  # random; preserved by backup, restore and move
INDEX_TOKEN = "index_token"  # random; replaced whenever saved index files become invalid
EMBEDDER_FINGERPRINT = "embedder_fingerprint"
EMBEDDER_NAME = "embedder_name"


def get_metadata_value(connection: sa.Connection, key: str) -> str | None:
    value: str | None = connection.scalar(sa.select(facts.c.value).where(facts.c.key == key))
    return value


def set_metadata_value(connection: sa.Connection, key: str, value: str) -> None:
    delete_metadata_value(connection, key)
    connection.execute(facts.insert().values(key=key, value=value))


def delete_metadata_value(connection: sa.Connection, key: str) -> None:
    connection.execute(facts.delete().where(facts.c.key == key))
