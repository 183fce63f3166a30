"""API keys with roles, and the sessions of the web page. Only the hashes of their secrets are stored."""

import hashlib
import secrets
import time
from dataclasses import dataclass
from typing import Literal, get_args

import sqlalchemy as sa

from gallery.db.record_mapper import RecordMapper
from gallery.db.schema import keys, sessions
from gallery.repositories import audit_log
from gallery.repositories.metadata import get_metadata_value, set_metadata_value
from gallery.repositories.tombstones import record_tombstone
from runtime.common.errors import ConflictError, NotFoundError

Role = Literal["viewer", "operator", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)  # each role has all the permissions of the preceding roles

FIRST_KEY_NAME = "first"  # the key that the first start creates
CONFIGURED_KEY_NAME = "api_key"  # the key in the settings
MAX_KEYS = 1000
MAX_SESSIONS_PER_KEY = 100
SESSION_LIFETIME_SECONDS = 12 * 3600
LINK_LIFETIME_SECONDS = 900
SECRET_BYTES = 24


@dataclass(frozen=True)
class ApiKey:
    id: int | None  # None for the key in the settings
    name: str
    role: Role
    created: float | None
    digest: str


_MAPPER = RecordMapper(ApiKey, keys)


def hash_secret(secret: str) -> str:
    """Return the SHA-256 hex digest. Secrets are long and random, so a slow hash would add no protection."""
    return hashlib.sha256(secret.encode()).hexdigest()


def create_key(connection: sa.Connection, name: str, role: Role, actor: str) -> tuple[ApiKey, str]:
    """Return the new key and its secret, which cannot be retrieved later."""
    existing_names = [key.name for key in list_keys(connection)]
    if name in (*existing_names, CONFIGURED_KEY_NAME):
        raise ConflictError(f"there already is a key '{name}'")
    if len(existing_names) >= MAX_KEYS:
        raise ConflictError(f"there may be at most {MAX_KEYS} keys; revoke one first")
    audit_log.record_action(connection, actor, "add_key", subject=name)
    secret = secrets.token_urlsafe(SECRET_BYTES)
    values = {"name": name, "role": role, "created": time.time(), "digest": hash_secret(secret)}
    row = connection.execute(keys.insert().returning(*_MAPPER.columns), values).one()
    return _MAPPER.build_record(row), secret


def list_keys(connection: sa.Connection) -> list[ApiKey]:
    return _MAPPER.build_records(connection.execute(_MAPPER.query.order_by(keys.c.id)))


def get_key_by_name(connection: sa.Connection, name: str) -> ApiKey:
    if row := connection.execute(_MAPPER.query.where(keys.c.name == name)).first():
        return _MAPPER.build_record(row)
    raise NotFoundError(f"there is no key '{name}'")


def find_key_by_digest(connection: sa.Connection, key_digest: str) -> ApiKey | None:
    row = connection.execute(_MAPPER.query.where(keys.c.digest == key_digest)).first()
    return _MAPPER.build_record(row) if row else None


def revoke_key(connection: sa.Connection, key_id: int | None, actor: str, has_configured_key: bool = False) -> None:
    """Revoke a key, which ends its sessions.

    The last admin key is refused, unless the admin key in the settings remains: that is, if `actor` names it or
    `has_configured_key` is set.
    """
    stored_keys = list_keys(connection)
    key = next((key for key in stored_keys if key.id == key_id), None)
    if key is None:
        raise NotFoundError(f"there is no key {key_id}")
    admin_keys = [stored_key for stored_key in stored_keys if stored_key.role == "admin"]
    if admin_keys == [key] and actor != CONFIGURED_KEY_NAME and not has_configured_key:
        raise ConflictError(f"'{key.name}' is the last admin key; add another admin key before revoking it")
    delete_key(connection, key.digest)
    record_tombstone(connection, "key_revocation", key.digest)
    audit_log.record_action(connection, actor, "revoke_key", subject=key.name)


def delete_key(connection: sa.Connection, key_digest: str) -> None:
    """Delete the key if it is stored, and mark it as revoked so that the setting `api_key` cannot reinstate it."""
    name = connection.scalar(keys.delete().where(keys.c.digest == key_digest).returning(keys.c.name))
    set_metadata_value(connection, f"revoked {key_digest}", name or "")


def is_key_revoked(connection: sa.Connection, key_digest: str) -> bool:
    return get_metadata_value(connection, f"revoked {key_digest}") is not None


def create_session(connection: sa.Connection, key_digest: str, is_link: bool = False) -> str:
    """Return a temporary secret that authenticates as the key. With `is_link`, it can only create a session."""
    now = time.time()
    excess_sessions = (
        sa.select(sessions.c.digest)
        .where(sessions.c.key_digest == key_digest)
        .order_by(sessions.c.expires.desc())
        .offset(MAX_SESSIONS_PER_KEY)
    )
    connection.execute(sessions.delete().where((sessions.c.expires < now) | sessions.c.digest.in_(excess_sessions)))
    secret = secrets.token_urlsafe(SECRET_BYTES)
    expiry_time = now + (LINK_LIFETIME_SECONDS if is_link else SESSION_LIFETIME_SECONDS)
    values = {"digest": hash_secret(secret), "key_digest": key_digest, "expires": expiry_time, "link": is_link}
    connection.execute(sessions.insert().values(values))
    return secret


def create_sign_in_link(connection: sa.Connection, key: ApiKey, base_url: str) -> str:
    """Return a URL that signs in as `key`. The secret is in the fragment, so it reaches no server log."""
    return f"{base_url}/#sign-in={create_session(connection, key.digest, is_link=True)}"


def find_session_key_digest(connection: sa.Connection, secret: str, is_link: bool = False) -> str | None:
    """Return the digest of the session's key, or None if the session is unknown or has expired."""
    query = sa.select(sessions.c.key_digest).where(
        sessions.c.digest == hash_secret(secret), sessions.c.link == is_link, sessions.c.expires > time.time()
    )
    return connection.scalar(query)


def delete_session(connection: sa.Connection, secret: str) -> bool:
    """Return whether the session existed."""
    return bool(connection.execute(sessions.delete().where(sessions.c.digest == hash_secret(secret))).rowcount)
