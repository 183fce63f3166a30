"""The configured cameras. A URL is plaintext in a `Camera`, and encrypted in the database if it holds credentials."""

from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import cameras
from gallery.encryption.credentials import decrypt_url, encrypt_url
from gallery.repositories import change_log
from runtime.common.errors import NotFoundError
from runtime.common.records import Camera

LOCKED_REASON = (
    "the camera's password cannot be decrypted; copy the secret-*.key files of the original data directory into this "
    "one, or enter the URL again"
)

_MAPPER = RecordMapper(Camera, cameras)
_CAMERA_QUERY = _MAPPER.query.add_columns(cameras.c.encrypted_url)


def list_cameras(connection: sa.Connection) -> list[Camera]:
    """Return all cameras, ordered by name."""
    return [_build_camera(connection, row) for row in connection.execute(_CAMERA_QUERY.order_by(cameras.c.name))]


def get_camera(connection: sa.Connection, name: str) -> Camera:
    if row := connection.execute(_CAMERA_QUERY.where(cameras.c.name == name)).first():
        return _build_camera(connection, row)
    raise NotFoundError(f"there is no camera '{name}'")


def list_locked_names(connection: sa.Connection) -> set[str]:
    """Return the names of the cameras whose URL cannot be decrypted. Their `Camera.url` has its credentials masked."""
    rows = connection.execute(sa.select(cameras).where(cameras.c.encrypted_url.is_not(None)))
    return {row.name for row in rows if decrypt_url(connection, row.url, row.encrypted_url) is None}


def save_camera(connection: sa.Connection, camera: Camera) -> None:
    """Insert `camera`, or replace the camera that has its name."""
    delete = cameras.delete().where(cameras.c.name == camera.name)
    previous = connection.execute(delete.returning(cameras.c.url, cameras.c.encrypted_url)).first()
    if previous and previous.url == camera.url:
        # An unchanged masked URL keeps its ciphertext, which becomes readable again when the key is supplied.
        url_values = {"url": previous.url, "encrypted_url": previous.encrypted_url}
    else:
        url_values = encrypt_url(connection, camera.url)
    connection.execute(cameras.insert().values(_MAPPER.get_column_values(camera) | url_values))
    change_log.append_change(connection, "camera_saved", [camera.name])


def delete_camera(connection: sa.Connection, name: str) -> None:
    connection.execute(cameras.delete().where(cameras.c.name == name))
    change_log.append_change(connection, "camera_removed", [name])


def _build_camera(connection: sa.Connection, row: sa.Row[*tuple[Any, ...]]) -> Camera:
    *field_values, encrypted_url = row
    camera = _MAPPER.build_record(field_values)
    return replace(camera, url=decrypt_url(connection, camera.url, encrypted_url) or camera.url)
