"""The stored webhooks, each with its delivery position in the change log."""

import base64
import secrets
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from gallery.db.schema import webhooks
from gallery.encryption.credentials import decrypt_secret, decrypt_url, encrypt_secret, encrypt_url
from gallery.repositories import change_log
from gallery.repositories.tombstones import record_tombstone
from runtime.common.errors import ConflictError, NotFoundError

MAX_WEBHOOKS = 20
LOCKED_REASON = (
    "the webhook's secret cannot be decrypted; copy the secret-*.key files of the original data directory into this "
    "one, or add the webhook again"
)


@dataclass(frozen=True)
class Webhook:
    id: int
    url: str = field(repr=False)
    secret: str = field(repr=False)
    events: list[str]
    position: int
    failure: str | None
    skipped_count: int = 0
    locked: bool = False  # the key is missing, so `secret` is empty and nothing can be delivered


def create_webhook(connection: sa.Connection, url: str, events: list[str]) -> Webhook:
    """Create a webhook with a new signing secret, which receives the events after the current position."""
    if len(list_webhooks(connection)) >= MAX_WEBHOOKS:
        raise ConflictError(f"there may be at most {MAX_WEBHOOKS} webhooks; remove one first")
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    row = {
        **encrypt_url(connection, url),
        "secret": encrypt_secret(connection, secret),
        "events": events,
        "position": change_log.get_last_position(connection),
    }
    return _build_webhook(connection, connection.execute(webhooks.insert().returning(*webhooks.c), row).one())


def list_webhooks(connection: sa.Connection) -> list[Webhook]:
    return [_build_webhook(connection, row) for row in connection.execute(sa.select(webhooks).order_by(webhooks.c.id))]


def get_position(connection: sa.Connection, webhook_id: int) -> int:
    """Return the webhook's position in the change log, or the last position if the webhook was deleted."""
    stored = connection.scalar(sa.select(webhooks.c.position).where(webhooks.c.id == webhook_id))
    return change_log.get_last_position(connection) if stored is None else stored


def save_delivery_state(
    connection: sa.Connection, webhook_id: int, position: int, failure: str | None, skipped_count: int = 0
) -> None:
    """Store the delivery state. `skipped_count` is added to the webhook's total."""
    values = {"position": position, "failure": failure, "skipped_count": webhooks.c.skipped_count + skipped_count}
    connection.execute(webhooks.update().where(webhooks.c.id == webhook_id).values(values))


def delete_webhook(connection: sa.Connection, webhook_id: int) -> None:
    if not connection.execute(webhooks.delete().where(webhooks.c.id == webhook_id)).rowcount:
        raise NotFoundError(f"there is no webhook {webhook_id}")
    record_tombstone(connection, "webhook_removal", webhook_id)


def _build_webhook(connection: sa.Connection, row: sa.Row[*tuple[Any, ...]]) -> Webhook:
    url = decrypt_url(connection, row.url, row.encrypted_url)
    secret = decrypt_secret(connection, row.secret)
    is_locked = False
    if url is None or secret is None:
        is_locked = True
        url = row.url
        secret = ""
    return Webhook(
        id=row.id,
        url=url,
        secret=secret,
        events=row.events,
        position=row.position,
        failure=LOCKED_REASON if is_locked else row.failure,
        skipped_count=row.skipped_count,
        locked=is_locked,
    )
