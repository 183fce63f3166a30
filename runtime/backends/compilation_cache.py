"""Store compiled models in the user's cache directory, where later processes find them.

The cache is optional: a missing, damaged or unwritable entry only costs a compilation.
"""

import hashlib
import logging
import secrets
from pathlib import Path

from runtime.common.atomic_write import TEMPORARY_SUFFIX, write_atomically
from runtime.model_registry import get_cache_directory

log = logging.getLogger(__name__)

DIGEST_BYTES = hashlib.sha256().digest_size


def get_compilation_directory() -> Path:
    return get_cache_directory() / "compiled"


def read_compiled_model(key: str) -> bytes | None:
    """Return the content that was stored for `key`, or None if it is missing or fails its checksum."""
    try:
        entry = _get_entry_path(key).read_bytes()
    except OSError:
        return None
    digest = entry[:DIGEST_BYTES]
    content = entry[DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write_compiled_model(key: str, content: bytes) -> None:
    """Store `content` for `key`, which must describe every input of the compilation. Concurrent calls are safe."""
    path = _get_entry_path(key)
    temporary_path = path.with_name(secrets.token_hex() + TEMPORARY_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path, temporary_path) as file:
            file.write(hashlib.sha256(content).digest())
            file.write(content)
    except OSError as error:
        log.debug("The compiled model was not cached: %s", error)


def _get_entry_path(key: str) -> Path:
    return get_compilation_directory() / hashlib.sha256(key.encode()).hexdigest()
