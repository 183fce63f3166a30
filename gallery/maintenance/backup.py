"""Back up, restore and move a whole gallery."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from gallery.db.database import DATABASE_FILE, Database, check_backup, get_existing_location
from gallery.db.disk_space import BALLAST_FILE
from gallery.directory_lock import SCRATCH_DIRECTORY, lock_data_directory
from gallery.encryption import credentials
from gallery.encryption.keyring import Keyring, get_key_file_name
from gallery.gallery import INDEX_FILE, MOVED_FILE
from gallery.maintenance.copying import copy_gallery
from gallery.maintenance.restore import prepare_restored_gallery
from gallery.repositories import audit_log
from gallery.repositories.metadata import GALLERY_ID, delete_metadata_value, get_metadata_value, set_metadata_value
from gallery.repositories.tombstones import Tombstone, TombstoneJournal, list_tombstones
from runtime.common.atomic_write import commit_file
from runtime.common.errors import UserError

log = logging.getLogger(__name__)

SOURCE_DIRECTORY = "backup_source"  # metadata key, only in backups: the data directory that was backed up


@dataclass(frozen=True)
class BackupReport:
    description: str  # the row counts, as text
    key_file_names: list[str]  # the encryption keys that the user must keep, or supply
    applied_tombstone_count: int | None = None  # None if no source of tombstones was found


def create_backup(data_directory: Path, store_url: str | None, output_path: Path) -> BackupReport:
    """Copy the gallery in `data_directory`, or at `store_url`, to a new SQLite file. The service may be running."""
    location = get_existing_location(data_directory, store_url)
    if output_path.exists():
        raise UserError(f"{output_path} exists already; choose a new file")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        closing(Database(location, upgrade=False)) as source,
        TemporaryDirectory(prefix=".crosscam-", dir=output_path.parent) as temporary_directory,
    ):
        temporary_path = Path(temporary_directory, "backup")
        try:
            with source.write_transaction() as connection:  # first, so that no copy exists without its audit row
                audit_log.record_action(connection, "crosscam backup", "backup")
            with closing(Database(temporary_path, bulk_load=True)) as target:
                description = _copy_rows(source, target)
                with target.write_transaction() as connection:
                    set_metadata_value(connection, SOURCE_DIRECTORY, str(data_directory.absolute()))
                    key_ids = credentials.list_key_ids(connection)
        except sa.exc.DatabaseError as error:
            raise UserError(f"nothing was copied: {error.orig}") from None
        commit_file(temporary_path, output_path)
    return BackupReport(description, [get_key_file_name(key_id) for key_id in key_ids])


def restore_backup(
    backup_path: Path, data_directory: Path, store_url: str | None, previous_locations: Sequence[str]
) -> BackupReport:
    """Restore into `data_directory`, or into the database at `store_url`.

    Later tombstones and the encryption keys come from the backup's original data directory, from `data_directory`
    itself, and from `previous_locations`: data directories, backups or PostgreSQL URLs of the same gallery.
    """
    with lock_data_directory(data_directory):
        # A copy, since it is migrated and changed. A copy of a running gallery's file has a write-ahead log.
        temporary_path = shutil.copyfile(backup_path, data_directory / SCRATCH_DIRECTORY / DATABASE_FILE)
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{backup_path}-wal", f"{temporary_path}-wal")
        check_backup(temporary_path, backup_path)
        with closing(Database(temporary_path)) as working_copy:
            with working_copy.read_transaction() as connection:
                source_directory = get_metadata_value(connection, SOURCE_DIRECTORY)
                # Older backups get their id from the migration, so it matches nothing.
                gallery_id = get_metadata_value(connection, GALLERY_ID) if source_directory else None
                key_ids = credentials.list_key_ids(connection, include_current=True)
            default_directories = [data_directory, Path(source_directory or backup_path.parent)]
            tombstones = _collect_tombstones(gallery_id, default_directories, previous_locations)
            with working_copy.write_transaction() as connection:
                applied_count = prepare_restored_gallery(connection, tombstones or [], "crosscam restore")
                delete_metadata_value(connection, SOURCE_DIRECTORY)
                credentials.encrypt_stored_secrets(connection)
                key_ids = sorted({*key_ids, *credentials.list_key_ids(connection, include_current=True)})
            with closing(Database(store_url or data_directory / DATABASE_FILE, bulk_load=True)) as target:
                description = _copy_rows(working_copy, target)
            key_directories = [temporary_path.parent, *default_directories, *map(Path, previous_locations)]
            _copy_keys(key_ids, key_directories, data_directory)
            with working_copy.read_transaction() as connection:
                keyring = Keyring(data_directory)
                missing_key_ids = [
                    key_id for key_id in credentials.list_key_ids(connection) if not keyring.get_key(key_id)
                ]
    key_file_names = [get_key_file_name(key_id) for key_id in missing_key_ids]
    return BackupReport(description, key_file_names, None if tombstones is None else applied_count)


def move_gallery(data_directory: Path, store_url: str) -> str:
    """Copy the SQLite gallery to PostgreSQL, then delete the files that erasure would no longer reach."""
    get_existing_location(data_directory, None)
    sqlite_path = data_directory / DATABASE_FILE
    with lock_data_directory(data_directory):
        with closing(Database(sqlite_path)) as source, closing(Database(store_url)) as target:
            with source.write_transaction(erasing=True) as connection:
                credentials.encrypt_stored_secrets(connection)
            description = _copy_rows(source, target)
            with target.write_transaction() as connection:
                audit_log.record_action(connection, "crosscam move", "move")
        (data_directory / MOVED_FILE).touch()
        real_path = sqlite_path.resolve()
        for path in (real_path, Path(f"{real_path}-wal"), Path(f"{real_path}-shm"), sqlite_path):
            path.unlink(missing_ok=True)
        for name in (INDEX_FILE, BALLAST_FILE):
            (data_directory / name).unlink(missing_ok=True)
    return description


def _copy_rows(source: Database, target: Database) -> str:
    try:
        row_counts = copy_gallery(source, target)
    except sa.exc.DatabaseError as error:
        raise UserError(f"nothing was copied: {error.orig}") from None
    return "{identities} identities, {sightings} sightings and {crops} crops".format_map(row_counts)


def _copy_keys(key_ids: Sequence[str], source_directories: Sequence[Path], data_directory: Path) -> None:
    keyring = Keyring(data_directory)
    for directory in source_directories:
        for key_id in key_ids:
            if keyring.get_key(key_id) is None and (key := Keyring(directory).get_key(key_id)):
                keyring.add_key(key)


def _collect_tombstones(
    gallery_id: str | None, default_directories: Sequence[Path], previous_locations: Sequence[str]
) -> list[Tombstone] | None:
    """Return the tombstones from every location that holds this gallery, or None if none does."""
    results = []
    for location in previous_locations:
        if (tombstones := _read_tombstones(location, gallery_id)) is None:
            name = "the database" if "://" in location else location
            raise UserError(f"--previous: {name} holds no record of the gallery that this backup was made from")
        results.append(tombstones)
    if gallery_id:  # without it, another gallery's tombstones could erase the wrong people
        for directory in default_directories:
            with suppress(PermissionError):
                if (tombstones := _read_tombstones(str(directory), gallery_id)) is not None:
                    results.append(tombstones)
    return [tombstone for tombstones in results for tombstone in tombstones] if results else None


def _read_tombstones(location: str, gallery_id: str | None) -> list[Tombstone] | None:
    """Read a data directory, a backup or a database. Return None if it holds nothing of the gallery `gallery_id`."""
    if "://" in location:
        return _read_store_tombstones(location, gallery_id)
    path = Path(location)
    if not path.is_dir():
        return _read_store_tombstones(path, gallery_id) if path.is_file() else None
    journaled = TombstoneJournal(path).read_tombstones(gallery_id)
    stored = None
    if (path / DATABASE_FILE).is_file():
        try:
            stored = _read_store_tombstones(path / DATABASE_FILE, gallery_id)
        except (UserError, sa.exc.DatabaseError):
            log.warning("%s cannot be read, so only the tombstone journal beside it is used", path / DATABASE_FILE)
    return None if stored is None and journaled is None else [*(stored or []), *(journaled or [])]


def _read_store_tombstones(location: Path | str, gallery_id: str | None) -> list[Tombstone] | None:
    is_backup = (
        isinstance(location, Path) and location.name != DATABASE_FILE
    )  # a backup must not be switched to WAL mode
    with (
        closing(Database(location, upgrade=False, bulk_load=is_backup)) as database,
        database.read_transaction() as connection,
    ):
        return list_tombstones(connection) if gallery_id in (None, get_metadata_value(connection, GALLERY_ID)) else None
