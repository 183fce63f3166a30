"""Generate any number of synthetic embeddings with the cluster structure of recorded embeddings.

The recording is the output of `crosscam embed MARKET/bounding_box_test --out FILE`. Its covariance is split into
three levels: between people, between the cameras of a person, and between the crops of a person on a camera. Each
level is sampled from a Gaussian.
"""

import time
from pathlib import Path

import numpy as np

from gallery.db import schema
from gallery.db.database import Database
from runtime.common.embeddings import l2_normalize
from runtime.common.images import encode_jpeg
from runtime.common.types import FloatArray, IntArray

PLACEHOLDER_JPEG = encode_jpeg(np.zeros((16, 8, 3), np.uint8))
CROPS_PER_SIGHTING = 5
SIGHTINGS_PER_PERSON = 4
CAMERA_COUNT = 20
DAY_COUNT = 30
REGISTRATION_STRIDE = 50  # Every 50th person is registered.
INSERT_BATCH_SIZE = 4000


def _compute_group_means(embeddings: FloatArray, labels: list[str]) -> tuple[FloatArray, FloatArray]:
    """Return the mean of each label, shape (labels, D), and the mean of each embedding's label, shape (N, D)."""
    _, group_indices = np.unique(labels, return_inverse=True)
    sums = np.zeros((group_indices.max() + 1, embeddings.shape[1]), np.float32)
    np.add.at(sums, group_indices, embeddings)
    means = sums / np.bincount(group_indices)[:, None]
    return means, means[group_indices]


def _compute_covariance_root(deviations: FloatArray) -> FloatArray:
    """Return a (D, D) matrix R such that R.T @ R is the covariance of the rows of `deviations`."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(deviations.T))
    return (eigenvectors * np.sqrt(eigenvalues.clip(0))).T.astype(np.float32)


def _sample_gaussian(rng: np.random.Generator, means: FloatArray, covariance_root: FloatArray) -> FloatArray:
    return means + rng.standard_normal(means.shape, np.float32) @ covariance_root


class Population:
    """A hierarchical Gaussian model of people, their appearance on a camera, and their crops."""

    def __init__(self, recording_path: Path, seed: int = 0) -> None:
        with np.load(recording_path) as file:
            # Market-1501 labels junk images -1, and distractors 0000.
            is_person = np.array([not name.startswith(("-1", "0000")) for name in file["names"]])
            names = file["names"][is_person]
            embeddings = file["embeddings"][is_person]
        person_means, person_mean_per_crop = _compute_group_means(embeddings, [name[:4] for name in names])
        _, camera_mean_per_crop = _compute_group_means(embeddings, [name[:7] for name in names])
        self.rng = np.random.default_rng(seed)
        self._mean = person_means.mean(0).astype(np.float32)
        self._person_root = _compute_covariance_root(person_means)
        self._camera_root = _compute_covariance_root(camera_mean_per_crop - person_mean_per_crop)
        self._crop_root = _compute_covariance_root(embeddings - camera_mean_per_crop)

    def sample_people(self, count: int) -> FloatArray:
        """Return the mean embeddings of `count` new people, shape (count, D)."""
        return _sample_gaussian(self.rng, np.tile(self._mean, (count, 1)), self._person_root)

    def sample_appearances(self, people: FloatArray) -> FloatArray:
        """Return the mean embedding on a new camera for each row of `people`, shape (N, D)."""
        return _sample_gaussian(self.rng, people, self._camera_root)

    def sample_crop_embeddings(self, appearances: FloatArray) -> FloatArray:
        """Return the L2-normalized embedding of a crop for each row of `appearances`, shape (N, D)."""
        return l2_normalize(_sample_gaussian(self.rng, appearances, self._crop_root))

    def populate_database(self, database: Database, crop_count: int) -> None:
        """Insert `crop_count` crops, with their sightings and identities, spread over the last DAY_COUNT days."""
        person_count = crop_count // CROPS_PER_SIGHTING // SIGHTINGS_PER_PERSON
        people = self.sample_people(person_count)
        now = time.time()
        self._insert_identities(database, people, now)
        sighting_count = person_count * SIGHTINGS_PER_PERSON
        interval_seconds = (DAY_COUNT - 1) * 86_400 / sighting_count
        for first_index in range(0, sighting_count, INSERT_BATCH_SIZE):
            indices = np.arange(first_index, min(sighting_count, first_index + INSERT_BATCH_SIZE))
            start_times = now - (sighting_count - indices) * interval_seconds
            self._insert_sightings(database, people, indices, start_times)

    def _insert_identities(self, database: Database, people: FloatArray, now: float) -> None:
        names = [f"Person {index}" if index % REGISTRATION_STRIDE == 0 else None for index in range(len(people))]
        registered_ids = range(1, len(people) + 1, REGISTRATION_STRIDE)
        embeddings = self.sample_crop_embeddings(self.sample_appearances(people[::REGISTRATION_STRIDE]))
        crop_rows = [
            {"identity_id": identity_id, "time": now, "embedding": embedding, "jpeg": PLACEHOLDER_JPEG}
            for identity_id, embedding in zip(registered_ids, embeddings, strict=True)
        ]
        with database.write_transaction() as connection:
            connection.execute(schema.identities.insert(), [{"name": name, "created": now} for name in names])
            connection.execute(schema.crops.insert(), crop_rows)

    def _insert_sightings(
        self, database: Database, people: FloatArray, indices: IntArray, start_times: FloatArray
    ) -> None:
        appearances = self.sample_appearances(people[indices // SIGHTINGS_PER_PERSON])
        crop_embeddings = self.sample_crop_embeddings(appearances.repeat(CROPS_PER_SIGHTING, 0))
        crop_embeddings = crop_embeddings.reshape(len(indices), CROPS_PER_SIGHTING, -1)
        mean_embeddings = l2_normalize(crop_embeddings.sum(1))
        sighting_rows = []
        frame_rows = []
        crop_rows = []
        for offset, (index, start) in enumerate(zip(indices.tolist(), start_times.tolist(), strict=True)):
            sighting_id = index + 1
            sighting_rows.append(
                {
                    "key": str(index),
                    "camera": f"camera-{self.rng.integers(CAMERA_COUNT)}",
                    "origin": "automatic",
                    "start": start,
                    "end": start + 10,
                    "stored": start,
                    "open": False,
                    "weight": 5,
                    "embedding": mean_embeddings[offset],
                    "identity_id": index // SIGHTINGS_PER_PERSON + 1,
                }
            )
            frame_rows.append({"sighting_id": sighting_id, "jpeg": PLACEHOLDER_JPEG})
            crop_rows += [
                {"sighting_id": sighting_id, "time": start, "embedding": embedding, "jpeg": PLACEHOLDER_JPEG}
                for embedding in crop_embeddings[offset]
            ]
        with database.write_transaction() as connection:
            connection.execute(schema.sightings.insert(), sighting_rows)
            connection.execute(schema.frames.insert(), frame_rows)
            connection.execute(schema.crops.insert(), crop_rows)
