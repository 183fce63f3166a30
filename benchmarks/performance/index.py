"""Compare search on a large gallery with a FAISS flat scan of the same embeddings. Both use one thread.

A gallery of --crops crops is created in DATA_DIRECTORY, unless an earlier run left one there.
"""

import argparse
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import psutil
import sqlalchemy as sa

from app.bootstrap import open_gallery
from benchmarks.population import CROPS_PER_SIGHTING, SIGHTINGS_PER_PERSON, Population
from benchmarks.timing import measure_interleaved
from gallery.db import schema
from gallery.db.database import DATABASE_FILE, Database
from gallery.index.crop_index import MAX_FLAT_INDEX_SIZE
from gallery.repositories.metadata import set_metadata_value
from reid.inference import Embedder
from runtime.common.types import FloatArray
from runtime.model_registry import DEFAULT_MODELS
from runtime.process_setup import configure_environment, limit_library_threads

QUERY_COUNT = 500
TIMED_QUERY_COUNT = 10
CANDIDATE_COUNT = 32
TOP_K = 10


def make_gallery(data_directory: Path, recording_path: Path, crop_count: int, embedder: Embedder) -> None:
    """Create a synthetic gallery and its saved index, unless they already exist."""
    database_path = data_directory / DATABASE_FILE
    index_path = data_directory / "index.faiss"
    if not database_path.exists():
        data_directory.mkdir(parents=True, exist_ok=True)
        with closing(Database(database_path)) as database:
            Population(recording_path).populate_database(database, crop_count)
            with database.write_transaction() as connection:
                set_metadata_value(connection, "embedder_fingerprint", embedder.weights.fingerprint)
    if crop_count >= MAX_FLAT_INDEX_SIZE and not index_path.exists():
        start_time = time.perf_counter()
        with open_gallery(data_directory, embedder):
            print(f"Start with no saved index: {time.perf_counter() - start_time:.1f} s")
            while not index_path.exists():
                time.sleep(1)
            print(f"Compressed and saved after {time.perf_counter() - start_time:.0f} s")


def sample_queries(recording_path: Path, crop_count: int) -> dict[str, FloatArray]:
    """Return QUERY_COUNT embeddings of people in the gallery ("known"), and of other people ("unknown")."""
    population = Population(recording_path)
    # The default seed reproduces the people of make_gallery.
    gallery_people = population.sample_people(crop_count // CROPS_PER_SIGHTING // SIGHTINGS_PER_PERSON)
    population.rng = np.random.default_rng(1)
    people_by_group = {
        "known": population.rng.choice(gallery_people, QUERY_COUNT),
        "unknown": population.sample_people(QUERY_COUNT),
    }
    return {
        group: population.sample_crop_embeddings(population.sample_appearances(people))
        for group, people in people_by_group.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, help="see benchmarks.population")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--crops", type=int, default=1_000_000)
    options = parser.parse_args()
    configure_environment()
    limit_library_threads()
    embedder = Embedder(DEFAULT_MODELS["reid"], "cpu")
    make_gallery(options.data_directory, options.recording, options.crops, embedder)
    queries_by_group = sample_queries(options.recording, options.crops)

    process = psutil.Process()
    initial_rss = process.memory_info().rss
    start_time = time.perf_counter()
    with open_gallery(options.data_directory, embedder) as gallery, gallery.read_transaction() as connection:
        added_gb = (process.memory_info().rss - initial_rss) / 1e9
        print(f"Start: {time.perf_counter() - start_time:.1f} s and {added_gb:.2f} GB")
        flat_index: Any = faiss.IndexIDMap(faiss.IndexFlatIP(embedder.dimensions))
        statement = sa.select(schema.crops.c.id, schema.crops.c.embedding)
        for rows in connection.execute(statement).partitions(10_000):
            flat_index.add_with_ids(np.stack([row.embedding for row in rows]), np.array([row.id for row in rows]))
        print(f"Flat: {flat_index.ntotal} embeddings in {flat_index.ntotal * flat_index.d * 4 / 1e9:.2f} GB")
        faiss.omp_set_num_threads(1)

        def search_gallery(query: FloatArray) -> list[int]:
            """Retrieve candidates from the index, and re-rank them with the stored embeddings."""
            candidate_ids = gallery.index.search(query, CANDIDATE_COUNT, None, np.empty(0, np.int64))
            rows = connection.execute(statement.where(schema.crops.c.id.in_(candidate_ids))).all()
            similarities = np.stack([row.embedding for row in rows]) @ query
            return [rows[index].id for index in np.argsort(-similarities)[:TOP_K]]

        def search_flat_index(query: FloatArray) -> Any:
            return flat_index.search(query[None], TOP_K)

        for group, queries in queries_by_group.items():
            _, expected_rankings = flat_index.search(queries, TOP_K)
            recalls = [
                len(set(search_gallery(query)) & set(expected_ids)) / TOP_K
                for query, expected_ids in zip(queries, expected_rankings, strict=True)
            ]
            timed_queries = list(queries[:TIMED_QUERY_COUNT])
            gallery_ms, flat_ms = measure_interleaved([search_gallery, search_flat_index], timed_queries)
            timings = f"{gallery_ms:.1f} ms against {flat_ms:.0f} ms, speedup {flat_ms / gallery_ms:.0f}"
            print(f"{group} people: recall@{TOP_K} {np.mean(recalls):.3f}, {timings}")


if __name__ == "__main__":
    main()
