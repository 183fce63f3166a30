"""Zeroing the unallocated regions of SQLite's pages."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from gallery.db import schema
from gallery.db.database import Database
from gallery.repositories.people import identities
from tests.gallery.helpers import read_all_files

DATABASE_PATH = Path("gallery.db")


def raise_os_error(*_):
    raise OSError


@pytest.mark.parametrize("case", ["default", "interrupted", "auto_vacuum"])
def test_rows_moved_between_pages_leave_no_copies(case, monkeypatch):
    """With secure_delete alone, several of these names remain in the file."""
    rng = random.Random(1)
    names_by_id = {identity_id: rng.randbytes(rng.randint(8, 19)).hex() for identity_id in range(1, 3001)}
    shuffled_ids = rng.sample(list(names_by_id), len(names_by_id))
    deleted_ids = shuffled_ids[::2]
    remaining_ids = shuffled_ids[1::2]
    auto_vacuum = "INCREMENTAL" if case == "auto_vacuum" else "NONE"
    with closing(sqlite3.connect(DATABASE_PATH)) as connection:
        connection.executescript(f"PRAGMA auto_vacuum = {auto_vacuum}; VACUUM")

    with closing(Database(DATABASE_PATH)) as database:
        if case == "interrupted":
            monkeypatch.setattr(database._eraser, "_zero_unallocated_regions", raise_os_error)
        with database.write_transaction() as connection:
            identities.create_unnamed_identities(connection, len(names_by_id))
            rows = [(names_by_id[identity_id], identity_id) for identity_id in shuffled_ids]
            connection.exec_driver_sql("UPDATE identities SET name = ? WHERE id = ?", rows)
        with database.write_transaction(erasing=True) as connection:
            rows = [(identity_id,) for identity_id in deleted_ids]
            connection.exec_driver_sql("DELETE FROM identities WHERE id = ?", rows)
        if case == "interrupted":
            Database(DATABASE_PATH).close()

        content = read_all_files(".")
        assert [identity_id for identity_id in deleted_ids if names_by_id[identity_id].encode() in content] == []
        with database.read_transaction() as connection:
            assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
            stored_names = dict(connection.execute(sa.select(schema.identities.c.id, schema.identities.c.name)).all())
        assert stored_names == {identity_id: names_by_id[identity_id] for identity_id in remaining_ids}
