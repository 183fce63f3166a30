"""Disk storage for the frame times and boxes of a `track` run, so that memory does not grow with a stream's length."""

import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gallery.records import Sighting
from runtime.common.types import FloatArray
from tracking.engines.offline import ResultChunk
from tracking.evaluation.mot_format import IdMode, generate_track_rows

ROW_FORMAT = "%d,%d,%.1f,%.1f,%.1f,%.1f,%.2f,-1,-1,-1\n"
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE frames (camera, time, number, PRIMARY KEY (camera, time, number)) WITHOUT ROWID;
    CREATE TABLE observations (key, time, x1, y1, x2, y2, score, PRIMARY KEY (key, time)) WITHOUT ROWID;
    CREATE TABLE result_rows (
        camera, frame, id, x, y, width, height, score, PRIMARY KEY (camera, frame, id)
    ) WITHOUT ROWID;
"""


class ResultSpool:
    """A temporary SQLite file at `path`, for use by a single thread. It is also the `TrackData` of all its cameras."""

    def __init__(self, path: Path, cameras: Iterable[str]) -> None:
        self._connection = sqlite3.connect(path)
        self._connection.executescript(_SCHEMA)
        self._announced_ids: dict[str, int] = {}
        self.frame_counts = dict.fromkeys(cameras, 0)
        self.time_ranges: dict[str, list[float]] = {camera: [] for camera in self.frame_counts}  # first and last

    def close(self) -> None:
        self._connection.close()

    def add_chunk(self, chunk: ResultChunk, new_sightings: Iterable[Sighting]) -> None:
        """`new_sightings` are those that storing the chunk's updates created."""
        self._announced_ids |= {sighting.key: sighting.identity_id for sighting in new_sightings}
        with self._connection:
            for camera, results in chunk.camera_results.items():
                numbered_times = enumerate(results.times, self.frame_counts[camera] + 1)
                frames = [(camera, time, number) for number, time in numbered_times]
                self._connection.executemany("INSERT INTO frames VALUES (?, ?, ?)", frames)
                boxes = [(entry.key, entry.time, *entry.box.tolist()) for entry in results.observations]
                self._connection.executemany("INSERT INTO observations VALUES (?, ?, ?, ?, ?, ?, ?)", boxes)
                self.frame_counts[camera] += len(results.times)
                if results.times:
                    first_time = (self.time_ranges[camera] or results.times)[0]
                    self.time_ranges[camera] = [first_time, results.times[-1]]

    def has_observations(self, key: str) -> bool:
        return bool(self._connection.execute("SELECT 1 FROM observations WHERE key = ? LIMIT 1", [key]).fetchone())

    def get_observations(self, key: str) -> FloatArray:
        """Return rows of time, x1, y1, x2, y2 and score for the sighting with `key`, in time order."""
        query = "SELECT time, x1, y1, x2, y2, score FROM observations WHERE key = ? ORDER BY time"
        return np.fromiter(self._connection.execute(query, [key]), (float, 6))

    def get_frames(self, camera: str, start: float, end: float) -> FloatArray:
        """Return rows of frame number and time for the frames of `camera` from `start` to `end`."""
        query = "SELECT number, time FROM frames WHERE camera = ? AND time BETWEEN ? AND ? ORDER BY time"
        return np.fromiter(self._connection.execute(query, [camera, float(start), float(end)]), (float, 2))

    def write_rows(self, camera: str, sightings: Sequence[Sighting], id_mode: IdMode, path: Path) -> None:
        """Write the MOTChallenge file of `camera`. Each of `sightings` must have observations."""
        if id_mode == "announced":
            sightings = [
                replace(sighting, identity_id=self._announced_ids.get(sighting.key, sighting.identity_id))
                for sighting in sightings
            ]
        # Announced ids are never revised, so two tracks in a frame can have the same id. The earlier keeps it.
        insert = "INSERT OR IGNORE INTO result_rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        with self._connection:
            for rows in generate_track_rows(self, sightings, id_mode):
                self._connection.executemany(insert, ((camera, *row.tolist()) for row in rows))
        query = "SELECT frame, id, x, y, width, height, score FROM result_rows WHERE camera = ? ORDER BY frame, id"
        with path.open("w") as file:
            file.writelines(ROW_FORMAT % row for row in self._connection.execute(query, [camera]))

    def get_frame_rows(self, camera: str, frame_number: int) -> list[tuple[float, ...]]:
        """Return id, x, y, width and height of each box that `write_rows` wrote for `frame_number`, counted from 1."""
        query = "SELECT id, x, y, width, height FROM result_rows WHERE camera = ? AND frame = ? ORDER BY id"
        return self._connection.execute(query, [camera, frame_number]).fetchall()
