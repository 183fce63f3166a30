"""The keys that encrypt camera passwords and webhook secrets. They are files, and never enter the database."""

import hashlib
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet

from runtime.common.atomic_write import write_atomically


def get_key_id(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:16]


def get_key_file_name(key_id: str) -> str:
    """Each key has a unique file name, so that copying a key into a data directory never overwrites another."""
    return f"secret-{key_id}.key"


class Keyring:
    def __init__(self, directory: Path | None) -> None:
        """With no `directory` it holds no keys, and cannot store any."""
        self._directory = directory and directory.absolute()
        self._keys: dict[str, bytes] = {}

    def get_key(self, key_id: str) -> bytes | None:
        """Return the key, or None if its file is missing or damaged. A file that is added later is found."""
        if key_id not in self._keys and self._directory:
            with suppress(OSError):
                key = (self._directory / get_key_file_name(key_id)).read_bytes().strip()
                if get_key_id(key) == key_id:
                    self._keys[key_id] = key
        return self._keys.get(key_id)

    def add_key(self, key: bytes) -> str:
        """Write `key` to its file durably, and return its id."""
        if self._directory is None:
            raise ValueError("a database that was opened without data_directory cannot encrypt secrets")
        key_id = get_key_id(key)
        path = self._directory / get_key_file_name(key_id)
        with write_atomically(path, permissions=0o600) as file:
            file.write(key + b"\n")
        self._keys[key_id] = key
        return key_id

    def generate_key(self) -> str:
        return self.add_key(Fernet.generate_key())
