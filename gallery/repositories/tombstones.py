"""Permanent records of erasures and revocations, which `restore` applies to a backup that predates them.

A tombstone holds ids and hashes only. `TombstoneJournal` mirrors the table to a file, which survives a lost database.
"""

import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa

from gallery.db import schema
from gallery.db.record_mapper import RecordMapper
from gallery.repositories.metadata import GALLERY_ID, get_metadata_value

JOURNAL_FILE = "tombstones.jsonl"
TombstoneKind = Literal["erasure", "unregistration", "key_revocation", "webhook_removal"]


@dataclass(frozen=True)
class Tombstone:
    id: int
    time: float
    kind: TombstoneKind
    subject: str  # an identity id, a key digest or a webhook id
    details: dict[str, Any]


_MAPPER = RecordMapper(Tombstone, schema.tombstones)


def record_tombstone(connection: sa.Connection, kind: TombstoneKind, subject: int | str, **details: object) -> None:
    row = {"time": time.time(), "kind": kind, "subject": str(subject), "details": details}
    connection.execute(schema.tombstones.insert(), row)


def insert_tombstone(connection: sa.Connection, tombstone: Tombstone) -> None:
    """Store a tombstone from another copy of the gallery, with its original time and a new id."""
    values = _MAPPER.get_column_values(tombstone)
    del values["id"]
    connection.execute(schema.tombstones.insert(), values)


def record_erasure(connection: sa.Connection, identity_id: int) -> None:
    """Record everything by which an older backup can hold this identity. Call it before the identity is deleted."""
    sightings = schema.sightings.c
    sighting_keys = connection.scalars(sa.select(sightings.key).where(sightings.identity_id == identity_id)).all()
    # Retention has removed no sighting from this id on, so a newer sighting that the identity lacks was moved out.
    oldest_id = connection.scalar(sa.select(sightings.id).where(~sightings.held).order_by(sightings.id).limit(1))
    record_tombstone(
        connection,
        "erasure",
        identity_id,
        merged_ids=_list_merged_ids(connection, identity_id),
        sighting_keys=list(sighting_keys),
        oldest_sighting_id=oldest_id,
    )


def record_unregistration(connection: sa.Connection, identity_id: int) -> None:
    record_tombstone(connection, "unregistration", identity_id, merged_ids=_list_merged_ids(connection, identity_id))


def list_tombstones(connection: sa.Connection, after_id: int = 0) -> list[Tombstone]:
    query = _MAPPER.query.where(schema.tombstones.c.id > after_id).order_by(schema.tombstones.c.id)
    return _MAPPER.build_records(connection.execute(query))


def _list_merged_ids(connection: sa.Connection, identity_id: int) -> list[int]:
    return list(connection.scalars(sa.select(schema.merges.c.id).where(schema.merges.c.identity_id == identity_id)))


def _serialize_tombstone(tombstone: Tombstone) -> dict[str, Any]:
    return {
        "id": tombstone.id,
        "time": tombstone.time,
        "kind": tombstone.kind,
        "subject": tombstone.subject,
        "details": tombstone.details,
    }


def _parse_tombstone(values: dict[str, Any]) -> Tombstone:
    return Tombstone(
        id=values["id"], time=values["time"], kind=values["kind"], subject=values["subject"], details=values["details"]
    )


class TombstoneJournal:
    """An append-only copy of the tombstones in a data directory, one JSON object a line."""

    def __init__(self, data_directory: Path) -> None:
        self.path = data_directory / JOURNAL_FILE
        self._last_id: int | None = None
        self._lock = threading.Lock()

    def read_tombstones(self, gallery_id: str | None) -> list[Tombstone] | None:
        """Return the tombstones of the gallery `gallery_id` (of any, if None), or None if the file lacks it."""
        entries = []
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else []:
            with suppress(ValueError):  # an interrupted append, which the next append repeated
                entries.append(json.loads(line))
        entries = [entry for entry in entries if gallery_id in (None, entry["gallery_id"])]
        if not entries:
            return None
        return [_parse_tombstone(values) for entry in entries for values in entry["tombstones"]]

    def append_new_tombstones(self, connection: sa.Connection) -> None:
        """Append the tombstones that the file lacks, and flush them. The first line of a gallery may hold none."""
        with self._lock:
            if self._last_id is None:
                journaled = self.read_tombstones(get_metadata_value(connection, GALLERY_ID))
                if journaled is not None:
                    self._last_id = max((tombstone.id for tombstone in journaled), default=0)
            tombstones = list_tombstones(connection, self._last_id or 0)
            if not tombstones and self._last_id is not None:
                return
            if (gallery_id := get_metadata_value(connection, GALLERY_ID)) is None:
                return
            entry = {
                "gallery_id": gallery_id,
                "tombstones": [_serialize_tombstone(tombstone) for tombstone in tombstones],
            }
            with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(f"\n{json.dumps(entry)}".encode())  # the newline ends an interrupted line
                file.flush()
                os.fsync(file.fileno())
            self._last_id = tombstones[-1].id if tombstones else 0
