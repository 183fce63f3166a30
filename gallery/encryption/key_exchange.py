"""Pass encryption keys between the processes that share a PostgreSQL database, without storing any as plaintext.

A process that lacks a key publishes an RSA public key whose private half exists only in its memory. A process that has
the key encrypts it to that public key. Reading the database, a dump or a backup therefore reveals no key.
"""

import time
from functools import cached_property

import sqlalchemy as sa
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from gallery.db.database import Database
from gallery.db.schema import key_requests
from gallery.encryption.credentials import list_missing_key_ids

REQUEST_LIFETIME_SECONDS = 3600
_PADDING = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), label=None)


class KeyExchange:
    def __init__(self, database: Database) -> None:
        self._database = database

    def exchange_keys(self) -> bool:
        """Answer other processes' requests, and advance this process's. Return whether a key is still missing."""
        with self._database.read_transaction() as connection:
            missing_key_ids = list_missing_key_ids(connection, include_current=True)
            requests = connection.execute(sa.select(key_requests)).all()
        for request in requests:
            if request.wrapped_key is None and (key := self._database.keyring.get_key(request.key_id)):
                self._answer_request(request.public_key, request.key_id, key)
        if not missing_key_ids:
            return False
        wrapped_keys = {row.key_id: row.wrapped_key for row in requests if row.public_key == self._public_key}
        for key_id in missing_key_ids:
            if key_id not in wrapped_keys:
                self._request_key(key_id)
            elif wrapped_keys[key_id] is not None:
                self._database.keyring.add_key(self._private_key.decrypt(wrapped_keys[key_id], _PADDING))
                with self._database.write_transaction() as connection:
                    connection.execute(key_requests.delete().filter_by(public_key=self._public_key, key_id=key_id))
        return any(self._database.keyring.get_key(key_id) is None for key_id in missing_key_ids)

    @cached_property
    def _private_key(self) -> rsa.RSAPrivateKey:
        return rsa.generate_private_key(public_exponent=65537, key_size=2048)

    @cached_property
    def _public_key(self) -> str:
        public_key = self._private_key.public_key()
        return public_key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.PKCS1).decode()

    def _request_key(self, key_id: str) -> None:
        now = time.time()
        with self._database.write_transaction() as connection:
            connection.execute(key_requests.delete().where(key_requests.c.time < now - REQUEST_LIFETIME_SECONDS))
            connection.execute(key_requests.insert().values(public_key=self._public_key, key_id=key_id, time=now))

    def _answer_request(self, public_key: str, key_id: str, key: bytes) -> None:
        recipient = serialization.load_pem_public_key(public_key.encode())
        if isinstance(recipient, rsa.RSAPublicKey):
            request = key_requests.update().filter_by(public_key=public_key, key_id=key_id)
            with self._database.write_transaction() as connection:
                connection.execute(request.values(wrapped_key=recipient.encrypt(key, _PADDING)))
