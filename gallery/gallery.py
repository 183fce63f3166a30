"""A gallery: a database, and a vector index that is synchronized with it."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from gallery.db import postgresql
from gallery.db.database import DATABASE_FILE, UNAVAILABLE_ERRORS, Database
from gallery.db.disk_space import DiskSpace
from gallery.db.schema import crops
from gallery.directory_lock import lock_data_directory
from gallery.encryption import credentials
from gallery.encryption.key_exchange import KeyExchange
from gallery.index.crop_index import CropIndex
from gallery.leader_election import LeaderElection
from gallery.maintenance.reindex import EmbedFunction, recompute_embeddings
from gallery.repositories import change_log
from gallery.repositories.metadata import (
    EMBEDDER_FINGERPRINT,
    EMBEDDER_NAME,
    GALLERY_ID,
    INDEX_TOKEN,
    get_metadata_value,
    set_metadata_value,
)
from gallery.repositories.people import sightings
from runtime.common.errors import UserError
from runtime.common.periodic_task import PeriodicTask
from runtime.model_files import Weights

log = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = 1
TASK_STOP_TIMEOUT_SECONDS = 1
KEY_TIMEOUT_SECONDS = 5  # how long a starting process waits for a running process to send the encryption keys
KEY_POLL_INTERVAL_SECONDS = 0.1
INDEX_FILE = "index.faiss"
MOVED_FILE = "moved-to-postgresql"  # the marker with which `crosscam move` replaces the SQLite file


class Gallery:
    """Locks a data directory, opens its database and index, and maintains both in background threads."""

    def __init__(
        self,
        data_directory: Path,
        embedder: Weights,
        dimensions: int,
        embed_images: EmbedFunction,
        reindex: bool = False,
        url: str | None = None,
    ) -> None:
        """Open or create the gallery for `embedder`, whose embeddings have `dimensions` values.

        If other weights filled the gallery, `embed_images` re-embeds its crops. That requires `reindex`, unless the
        embedder's card lists those weights in `replaces`. With a PostgreSQL `url`, `data_directory` holds only the
        files of this process, such as its index and uploads.
        """
        self.data_directory = data_directory
        sqlite_path = data_directory / DATABASE_FILE
        with ExitStack() as resources:
            resources.enter_context(lock_data_directory(data_directory))
            if url is None and (data_directory / MOVED_FILE).exists() and not sqlite_path.exists():
                raise UserError(f"the gallery in {data_directory} was moved to PostgreSQL; pass its URL as --store")
            self.database = Database(url or sqlite_path, data_directory=data_directory)
            resources.callback(self.database.close)
            self.disk = self.database.sqlite_disk or DiskSpace(data_directory)
            self.leader_election = LeaderElection(self.database)
            resources.callback(self.leader_election.close)
            self._key_exchange = KeyExchange(self.database)

            index_token = self._initialize_database(embedder, embed_images, reindex)
            if self.is_postgresql:
                self.leader_election.register_process()
            self.index = CropIndex(self.database, dimensions, data_directory / INDEX_FILE, index_token)
            resources.callback(self.index.close)
            if self.is_postgresql:
                self._wait_for_keys()
            self.database.grow_ballast()

            for name, job in (("gallery", self._run_maintenance), ("index", self.index.run_maintenance)):
                task = PeriodicTask(name, job, MAINTENANCE_INTERVAL_SECONDS)
                resources.callback(task.stop, TASK_STOP_TIMEOUT_SECONDS)
            self._resources = resources.pop_all()

    @property
    def is_postgresql(self) -> bool:
        return self.database.is_postgresql

    def read_transaction(self) -> AbstractContextManager[sa.Connection]:
        """See `Database.read_transaction`."""
        return self.database.read_transaction()

    @contextmanager
    def write_transaction(self, erasing: bool = False) -> Iterator[sa.Connection]:
        """Run `Database.write_transaction`, and apply its changes to the index when the block ends."""
        with self.database.write_transaction(erasing) as connection:
            if self.is_postgresql:
                self.index.sync_index()
            yield connection
            change_log.trim_changes(connection, self.index.position)
        # The transaction is committed, so a failure here must not fail it. The background thread retries.
        with suppress(*UNAVAILABLE_ERRORS):
            self.index.sync_index()

    def get_storage_problem(self) -> str | None:
        """Return why new sightings cannot be stored, or None. Runs no query, and the text contains no path."""
        if self.disk.is_full():
            return "the disk is full; free some space on it"
        if self.database.has_recent_write_failure():
            return "the store cannot write to its disk; see the log"
        return None

    def try_acquire_leadership(self) -> bool:
        """Return whether this is the single process on the database that runs cameras, deliveries and retention."""
        return self.leader_election.try_acquire_leadership()

    def close(self) -> None:
        self._resources.close()

    def _initialize_database(self, embedder: Weights, embed_images: EmbedFunction, reindex: bool) -> str:
        """Run the start-up writes in one transaction, and return the index token."""
        with self.database.write_transaction(erasing=True) as connection:
            postgresql.allow_long_transaction(connection)
            index_token = self._bind_embedder(connection, embedder, embed_images, reindex)
            credentials.encrypt_stored_secrets(connection)
            if get_metadata_value(connection, GALLERY_ID) is None:
                set_metadata_value(connection, GALLERY_ID, secrets.token_hex(16))
            if not self.is_postgresql:
                sightings.close_open_sightings(connection)
        return index_token

    def _bind_embedder(
        self, connection: sa.Connection, embedder: Weights, embed_images: EmbedFunction, reindex: bool
    ) -> str:
        """Make `embedder` the gallery's only model, as embeddings of different models are not comparable.

        Return the index token, which is new if the embedder changed.
        """
        name = self.database.name
        index_token = get_metadata_value(connection, INDEX_TOKEN)
        if get_metadata_value(connection, EMBEDDER_FINGERPRINT) != embedder.fingerprint:
            if self.is_postgresql and not postgresql.try_exclude_other_processes(connection):
                raise UserError(f"other processes use {name} with other weights; stop them, or pass their --reid")
            if not reindex:
                check_embedder(connection, embedder, name)
            if _has_crops(connection):
                log.info("Re-embedding the crops of %s with %s", name, embedder.name)
                recompute_embeddings(connection, embed_images)
            set_metadata_value(connection, EMBEDDER_FINGERPRINT, embedder.fingerprint)
            set_metadata_value(connection, EMBEDDER_NAME, embedder.name)
            index_token = None
        if index_token is None:
            index_token = secrets.token_hex()
            set_metadata_value(connection, INDEX_TOKEN, index_token)
        return index_token

    def _run_maintenance(self) -> None:
        self.leader_election.send_heartbeat()
        self.database.checkpoint_wal()
        self.index.sync_index()
        self.database.update_journal()
        self.database.grow_ballast()
        if self.is_postgresql:
            self._key_exchange.exchange_keys()

    def _wait_for_keys(self) -> None:
        """Wait for the encryption keys that this process lacks, as long as another process runs that may have them."""
        deadline = time.monotonic() + KEY_TIMEOUT_SECONDS
        while self._key_exchange.exchange_keys() and time.monotonic() < deadline:
            if self.leader_election.is_only_process():
                return
            time.sleep(KEY_POLL_INTERVAL_SECONDS)


def check_embedder(connection: sa.Connection, embedder: Weights, gallery_name: str) -> None:
    """Raise UserError if the gallery holds embeddings of weights that `embedder` neither equals nor replaces."""
    accepted_fingerprints = embedder.fingerprint, *embedder.card.replaces
    if get_metadata_value(connection, EMBEDDER_FINGERPRINT) not in accepted_fingerprints and _has_crops(connection):
        stored_name = get_metadata_value(connection, EMBEDDER_NAME)
        raise UserError(
            f"{gallery_name} was filled by other weights ({stored_name}) than {embedder.path}; "
            "pass that model as --reid, choose another --data directory, or change over with `crosscam reindex`"
        )


def _has_crops(connection: sa.Connection) -> bool:
    return connection.scalar(sa.select(crops.c.id).limit(1)) is not None
