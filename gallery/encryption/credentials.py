"""Encrypt and decrypt the stored camera passwords and webhook secrets, with the connection's keyring.

A stored value has the form `encrypted:<key id>:<Fernet token>`.
"""

import sqlalchemy as sa
from cryptography.fernet import Fernet, InvalidToken

from gallery.db.schema import cameras, webhooks
from gallery.encryption.keyring import Keyring
from gallery.repositories.metadata import get_metadata_value, set_metadata_value
from runtime.common.redaction import redact_url

PREFIX = "encrypted:"
CURRENT_KEY_ID = "secret_key_id"  # metadata key: the id of the encryption key for new secrets


def get_keyring(connection: sa.Connection) -> Keyring:
    keyring: Keyring = connection.get_execution_options()["keyring"]
    return keyring


def encrypt_secret(connection: sa.Connection, plaintext: str) -> str:
    """Encrypt with the gallery's current key. If this process lacks that key, a new one becomes current."""
    keyring = get_keyring(connection)
    key_id = get_metadata_value(connection, CURRENT_KEY_ID)
    while key_id is None or (key := keyring.get_key(key_id)) is None:
        key_id = _generate_current_key(connection)
    return f"{PREFIX}{key_id}:{Fernet(key).encrypt(plaintext.encode()).decode()}"


def decrypt_secret(connection: sa.Connection, stored_value: str) -> str | None:
    """Return the plaintext, or None if the key is missing or the value is damaged."""
    key_id, _, token = stored_value.removeprefix(PREFIX).partition(":")
    key = get_keyring(connection).get_key(key_id)
    try:
        return Fernet(key).decrypt(token).decode() if key else None
    except InvalidToken:
        return None


def encrypt_url(connection: sa.Connection, url: str) -> dict[str, str | None]:
    """Return the columns `url` and `encrypted_url`. Only a URL that holds credentials is encrypted."""
    redacted_url = redact_url(url)
    return {"url": redacted_url, "encrypted_url": encrypt_secret(connection, url) if redacted_url != url else None}


def decrypt_url(connection: sa.Connection, url: str, encrypted_url: str | None) -> str | None:
    return decrypt_secret(connection, encrypted_url) if encrypted_url else url


def encrypt_stored_secrets(connection: sa.Connection) -> None:
    """Create the gallery's first key, and encrypt the secrets that formats 1 to 3 stored as plaintext."""
    if get_metadata_value(connection, CURRENT_KEY_ID) is None:
        _generate_current_key(connection)
    for table in (cameras, webhooks):
        for url in connection.scalars(sa.select(table.c.url).where(table.c.encrypted_url.is_(None))).all():
            if redact_url(url) != url:
                connection.execute(table.update().where(table.c.url == url).values(encrypt_url(connection, url)))
    for secret in connection.scalars(sa.select(webhooks.c.secret).where(~webhooks.c.secret.startswith(PREFIX))).all():
        connection.execute(
            webhooks.update().where(webhooks.c.secret == secret).values(secret=encrypt_secret(connection, secret))
        )


def list_key_ids(connection: sa.Connection, include_current: bool = False) -> list[str]:
    """Return the ids of the keys that stored secrets need, and with `include_current` that of the key for new ones."""
    columns = cameras.c.encrypted_url, webhooks.c.encrypted_url, webhooks.c.secret
    query = sa.union_all(*(sa.select(column).where(column.startswith(PREFIX)) for column in columns))
    key_ids = {stored_value.split(":")[1] for stored_value in connection.scalars(query)}
    if include_current and (current_key_id := get_metadata_value(connection, CURRENT_KEY_ID)):
        key_ids.add(current_key_id)
    return sorted(key_ids)


def list_missing_key_ids(connection: sa.Connection, include_current: bool = False) -> list[str]:
    """Return the ids of `list_key_ids` that are not in the connection's keyring."""
    keyring = get_keyring(connection)
    return [key_id for key_id in list_key_ids(connection, include_current) if keyring.get_key(key_id) is None]


def _generate_current_key(connection: sa.Connection) -> str:
    key_id = get_keyring(connection).generate_key()
    set_metadata_value(connection, CURRENT_KEY_ID, key_id)
    return key_id
