"""Optimistic concurrency control: a write names the version of the resource that the client last read."""

import hashlib
import json

from runtime.common.errors import UserError

VERSION_LENGTH = 12


class PreconditionFailedError(UserError):
    code = "precondition_failed"
    status = 412


def compute_version(*values: object) -> str:
    """Return an opaque digest of JSON-serializable `values`."""
    serialized = json.dumps(values, sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:VERSION_LENGTH]


def check_version(expected: str | None, actual: str, resource_name: str) -> None:
    """Raise PreconditionFailedError unless `expected` is None or equals `actual`. Call it in the write transaction."""
    if expected is not None and expected != actual:
        raise PreconditionFailedError(f"{resource_name} has changed since it was read; review it and try again")
