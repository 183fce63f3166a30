"""Helpers that the gallery's tests share."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from gallery.records import NO_FILTER, Page
from gallery.repositories.people import identities
from gallery.search import rank_identities
from runtime.common.records import Camera
from tests.support.factories import ANN

FORMATS_DIRECTORY = Path(__file__).with_name("formats")
CAMERA_WITH_PASSWORD = Camera("gate", "rtsp://admin:hunter2pass@127.0.0.1/gate")
SQLITE_ONLY = pytest.mark.parametrize("store_url", [None])


def create_sqlite_gallery(format_version, directory):
    """Write the sample gallery of `format_version` to the new `directory`, and return the path of its file."""
    directory.mkdir()
    path = directory / "gallery.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((FORMATS_DIRECTORY / f"gallery-{format_version}.sql").read_text())
    return path


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file())


def list_identity_names(connection):
    return sorted(identity.name for identity in identities.list_identities(connection, Page(), NO_FILTER, named=True))


def rank_by_similarity_to_ann(connection, gallery, count, sighting_filter=NO_FILTER):
    """Return the scores of the top `count` identities by id, in rank order."""

    def compute_similarities(rows):
        return np.array([row.embedding @ ANN for row in rows])

    candidates = rank_identities(connection, gallery.index, ANN, count, sighting_filter, compute_similarities)
    return {identity_id: candidate.score for identity_id, candidate in candidates.items()}
