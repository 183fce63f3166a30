"""Idempotency keys: a request that is retried after a lost response is applied once. Only digests are stored."""

from dataclasses import dataclass

import sqlalchemy as sa

from gallery.db.schema import idempotency_keys
from runtime.common.errors import UserError


@dataclass(frozen=True)
class IdempotencyKey:
    digest: str  # of the caller and the Idempotency-Key header
    request_digest: str  # of the request's fields and images


def find_previous_result(connection: sa.Connection, key: IdempotencyKey | None) -> int | None:
    """Return the id of the identity that an earlier request with `key` changed, or None if there was none."""
    if key is None:
        return None
    row = connection.execute(sa.select(idempotency_keys).where(idempotency_keys.c.digest == key.digest)).first()
    if row is None:
        return None
    if row.request_digest != key.request_digest:
        message = f"this Idempotency-Key was used for a different request, on identity {row.identity_id}"
        raise UserError(message, "idempotency_key_reused", identity_id=row.identity_id)
    return int(row.identity_id)


def record_result(connection: sa.Connection, key: IdempotencyKey | None, identity_id: int) -> None:
    if key is not None:
        values = {"digest": key.digest, "request_digest": key.request_digest, "identity_id": identity_id}
        connection.execute(idempotency_keys.insert().values(values))
