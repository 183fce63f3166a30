"""Compression, persistence and consistency of a gallery's index. The crop of sighting "n" has the id n + 1."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.services.search_service import ImageQuery
from gallery.index import crop_index, gpu_replica, ivfpq, serialization
from gallery.index.ivfpq import IvfPqIndex
from gallery.maintenance import retention
from gallery.records import NO_FILTER, SightingFilter
from gallery.repositories import change_log
from gallery.repositories.people import identities, sightings
from runtime.common.embeddings import l2_normalize
from tests.support.factories import (
    DIMENSIONS,
    THRESHOLDS,
    get_sightings_by_key,
    make_identity_service,
    make_search_service,
    make_sighting_update,
    open_gallery,
    register_identity,
    store_updates,
)
from tracking.association.associator import IdentityAssociator
from tracking.association.config import AssociationConfig

EMBEDDINGS = l2_normalize(np.random.default_rng(0).normal(size=(2000, DIMENSIONS)))
NO_IDS = np.empty(0, np.int64)
DATA_DIRECTORY = Path("data")
INDEX_PATH = DATA_DIRECTORY / "index.faiss"


@pytest.fixture(autouse=True)
def small_index_without_background_maintenance(monkeypatch):
    monkeypatch.setattr(crop_index, "MAX_FLAT_INDEX_SIZE", 1000)
    monkeypatch.setattr(ivfpq, "EMBEDDINGS_PER_LIST", 50)
    monkeypatch.setattr(ivfpq, "MAX_EXHAUSTIVE_COUNT", 20)
    monkeypatch.setattr("gallery.gallery.MAINTENANCE_INTERVAL_SECONDS", 1000)


@pytest.fixture(params=["cpu", "simulated_gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def index_device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(ivfpq, "try_create_gpu_index", lambda _: None)
    elif request.param == "simulated_gpu":
        monkeypatch.setattr(ivfpq, "try_create_gpu_index", faiss.IndexFlatIP)
    elif faiss.get_num_gpus():
        gpu_replica.configure_gpu_index("cuda")
    else:
        pytest.skip("needs faiss-gpu")
    monkeypatch.setattr(gpu_replica, "MAX_STALE_COUNT", 1)


def add_sightings(gallery, rows):
    """Store a sighting for each of the `rows` of EMBEDDINGS, every hundredth on camera "b", and maintain the index."""
    updates = [
        make_sighting_update(str(row), EMBEDDINGS[row], "a" if row % 100 else "b", start=10.0 * row) for row in rows
    ]
    with gallery.write_transaction() as connection:
        sightings.upsert_sightings(connection, updates)
    gallery.index.run_maintenance()


def search_identities(gallery, query_row, count, sighting_filter=NO_FILTER):
    query = ImageQuery(EMBEDDINGS[query_row])
    with gallery.read_transaction() as connection:
        return make_search_service(gallery).search_identities(connection, query, count, -1, sighting_filter)


def search_rows(gallery, query_row, count=1, sighting_filter=NO_FILTER):
    """Return the rows of EMBEDDINGS whose sightings are the best matches for `query_row`."""
    return [int(match.sightings[0].key) for match in search_identities(gallery, query_row, count, sighting_filter)]


def list_indexed_ids(gallery):
    return sorted(gallery.index.search(EMBEDDINGS[0], len(EMBEDDINGS), None, NO_IDS))


def erase_sighting_identity(gallery, key):
    with gallery.read_transaction() as connection:
        identity_id = sightings.get_sightings_by_keys(connection, [key])[key].identity_id
    make_identity_service(gallery).erase_identity(identity_id)


def test_compressed_index_supports_filters_erasure_and_association(index_device, gallery):
    add_sightings(gallery, range(999))
    assert not gallery.index.is_compressed
    add_sightings(gallery, range(999, 1500))
    assert gallery.index.is_compressed
    add_sightings(gallery, range(1500, 2000))
    assert [search_rows(gallery, row)[0] for row in (0, 1234, 1999)] == [0, 1234, 1999]
    assert sorted(search_rows(gallery, 5, 100, SightingFilter("b", 5000))) == list(range(500, 2000, 100))
    assert search_rows(gallery, 13, 1, SightingFilter("a")) == [13]
    assert search_rows(gallery, 13, 1, SightingFilter("a", 1000)) != [13]
    for row in (7, 8, 9):
        erase_sighting_identity(gallery, str(row))
        assert row + 1 not in gallery.index.search(EMBEDDINGS[row], 10, None, NO_IDS)
        assert len(search_rows(gallery, row, 5)) == 5
    assert len(gallery.index) == 1997
    expected_identity_id = get_sightings_by_key(gallery)["1990"].identity_id
    (new_sighting,) = store_updates(gallery, make_sighting_update("new", EMBEDDINGS[1990], "b", start=20_500))
    assert new_sighting.identity_id == expected_identity_id


def test_writes_during_training_reach_new_index(gallery, monkeypatch):
    train_index = IvfPqIndex.train_index

    def write_and_train(*arguments):
        erase_sighting_identity(gallery, "0")
        store_updates(gallery, make_sighting_update("1999", EMBEDDINGS[1999], start=1e6))
        return train_index(*arguments)

    monkeypatch.setattr(IvfPqIndex, "train_index", write_and_train)
    add_sightings(gallery, range(1000))
    assert gallery.index.is_compressed
    assert list_indexed_ids(gallery) == list(range(2, 1002))


def test_new_index_serves_searches_only_after_synchronization(gallery, monkeypatch):
    train_index = IvfPqIndex.train_index
    read_embeddings = crop_index._read_embeddings
    result_ids = set()

    def search_and_read(*arguments):
        result_ids.update(gallery.index.search(EMBEDDINGS[1999], 1, None, NO_IDS))
        return read_embeddings(*arguments)

    def write_and_train(*arguments):
        register_identity(gallery, "Ann", EMBEDDINGS[1999])
        monkeypatch.setattr(crop_index, "_read_embeddings", search_and_read)
        return train_index(*arguments)

    monkeypatch.setattr(IvfPqIndex, "train_index", write_and_train)
    add_sightings(gallery, range(1000))
    assert gallery.index.is_compressed
    assert result_ids == {1001}


@pytest.mark.parametrize(
    "fault", ["none", "stale", "missing", "truncated", "bit_flip", "other_gallery", "older_than_change_log"]
)
def test_index_file_is_loaded_if_valid_and_otherwise_rebuilt(fault, monkeypatch):
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        add_sightings(gallery, range(1000))
    stale_content = INDEX_PATH.read_bytes()
    monkeypatch.setattr(change_log, "MAX_CHANGE_COUNT", 1 if fault == "older_than_change_log" else 100)
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        erase_sighting_identity(gallery, "0")
        add_sightings(gallery, [1000])

    content = bytearray(INDEX_PATH.read_bytes())
    if fault in ("stale", "older_than_change_log"):
        INDEX_PATH.write_bytes(stale_content)
    elif fault == "missing":
        INDEX_PATH.unlink()
    elif fault == "truncated":
        INDEX_PATH.write_bytes(content[:-100])
    elif fault == "bit_flip":
        content[9000] ^= 1
        INDEX_PATH.write_bytes(content)
    elif fault == "other_gallery":
        with closing(open_gallery(Path("other"))) as other_gallery:
            add_sightings(other_gallery, range(1000))
        shutil.copy("other/index.faiss", INDEX_PATH)

    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        assert gallery.index.is_compressed == (fault in ("none", "stale"))
        assert INDEX_PATH.exists() == (fault == "none")  # the stale file holds an erased embedding
        assert list_indexed_ids(gallery) == list(range(2, 1002))


@pytest.mark.parametrize("is_erasure", [False, True])
def test_writes_proceed_while_index_is_saved(is_erasure, monkeypatch):
    monkeypatch.setattr(crop_index, "CHUNK_SIZE", 300)
    save_array = np.save
    with closing(open_gallery(DATA_DIRECTORY)) as gallery, ThreadPoolExecutor(1) as executor:
        add_sightings(gallery, range(1000))
        add_sightings(gallery, [1000])
        sightings_by_key = get_sightings_by_key(gallery)

        def remove_and_add_sightings():
            with gallery.write_transaction() as connection:
                retention.delete_sightings(connection, [sightings_by_key["900"].id])
                if is_erasure:
                    identities.erase_identity(connection, sightings_by_key["0"].identity_id)
                else:
                    retention.delete_sightings(connection, [sightings_by_key["0"].id])
                sightings.upsert_sightings(connection, [make_sighting_update("1001", EMBEDDINGS[1001], start=1e6)])

        def write_during_save(file, array):
            save_array(file, array)
            if array.dtype == np.uint8:  # the first chunk of codes is in the file
                monkeypatch.setattr(np, "save", save_array)
                executor.submit(remove_and_add_sightings).result(timeout=10)

        monkeypatch.setattr(np, "save", write_during_save)
        monkeypatch.setattr(crop_index, "SAVE_INTERVAL_SECONDS", 0)
        gallery.index.run_maintenance()
        assert list(DATA_DIRECTORY.glob("index.*")) == ([] if is_erasure else [INDEX_PATH])
        shutil.copytree(DATA_DIRECTORY, "crashed")
    with closing(open_gallery(Path("crashed"))) as gallery:
        assert gallery.index.is_compressed != is_erasure
        assert list_indexed_ids(gallery) == [*range(2, 901), *range(902, 1003)]
        assert [search_rows(gallery, row)[0] for row in (1, 950, 1001)] == [1, 950, 1001]


def test_index_file_of_format_3_loads():
    """Format 3 stored the SQ8 codes inside the FAISS index, without chunks."""
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        add_sightings(gallery, range(1000))
    header_line, _, _ = INDEX_PATH.read_bytes().partition(b"\n")
    assert list(json.loads(header_line)) == ["token", "position", "last_id", "retrain_at"]
    index, header = serialization.load_index(INDEX_PATH)
    head = io.BytesIO()
    np.save(head, index.projection)
    for faiss_index in (index.pq_index, index.sq8_index):
        head.write(faiss.serialize_index(faiss_index).tobytes())
    serialization.write_temporary_file(header, head.getvalue(), [], INDEX_PATH)
    serialization.get_temporary_path(INDEX_PATH).replace(INDEX_PATH)
    with closing(open_gallery(DATA_DIRECTORY)) as gallery:
        assert (gallery.index.is_compressed, len(gallery.index), search_rows(gallery, 500)) == (True, 1000, [500])


def test_bulk_association_through_index_equals_association_by_scan(tmp_path):
    person_embeddings = np.eye(DIMENSIONS, dtype=np.float32)
    configs = {
        "scan": AssociationConfig(bulk_update_threshold=1000, max_scanned_sightings=1000, max_revised_sightings=600),
        "bulk": AssociationConfig(bulk_update_threshold=4, max_scanned_sightings=4, max_revised_sightings=5),
    }
    states = {}
    for name, config in configs.items():
        with closing(open_gallery(tmp_path / name)) as gallery:
            register_identity(gallery, "early", person_embeddings[0])
            for start in (0, 20):
                for age in range(1, 7):
                    updates = [
                        make_sighting_update(
                            f"{person} {start}", embedding, f"{person % 3} {start}", start, start + age, age < 6
                        )
                        for person, embedding in enumerate(person_embeddings)
                    ]
                    IdentityAssociator(gallery, THRESHOLDS, config=config).store_updates(updates)
            register_identity(gallery, "late", person_embeddings[1])
            sightings_by_key = get_sightings_by_key(gallery)
        identity_ids = {key: sighting.identity_id for key, sighting in sightings_by_key.items()}
        assert all(identity_ids[f"{person} 0"] == identity_ids[f"{person} 20"] for person in range(DIMENSIONS))
        assert len(set(identity_ids.values())) == DIMENSIONS
        states[name] = {key: (sighting.name, sighting.end, sighting.open) for key, sighting in sightings_by_key.items()}
    assert states["bulk"] == states["scan"]
    assert [states["bulk"][f"{person} 20"][0] for person in range(3)] == ["early", "late", None]


ACTIONS = st.sampled_from(["register"] * 3 + ["merge", "erase", "unregister", "reopen"])


@settings(max_examples=15)
@given(st.lists(st.tuples(ACTIONS, st.integers(0, 99)), min_size=5, max_size=25))
def test_random_operations_match_reference_model(steps):
    rows_by_identity = {}  # the reference model: the rows of EMBEDDINGS that each identity has
    issued_ids = set()
    with TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(crop_index, "MAX_FLAT_INDEX_SIZE", 4)
        gallery = open_gallery(Path(directory))
        for row, (action, choice) in enumerate(steps):
            identity_ids = list(rows_by_identity)
            if action == "reopen":
                gallery.close()
                gallery = open_gallery(Path(directory))
            elif action == "register" or len(identity_ids) < 2:
                new_id = register_identity(gallery, "Ann", EMBEDDINGS[row]).id
                assert new_id not in issued_ids
                issued_ids.add(new_id)
                rows_by_identity[new_id] = [row]
            elif action == "merge":
                target_id, *other_ids = identity_ids
                source_id = other_ids[choice % len(other_ids)]
                make_identity_service(gallery).merge_identities(target_id, source_id)
                rows_by_identity[target_id] += rows_by_identity.pop(source_id)
            else:
                service = make_identity_service(gallery)
                remove_identity = service.erase_identity if action == "erase" else service.unregister_identity
                removed_id = identity_ids[choice % len(identity_ids)]
                remove_identity(removed_id)
                del rows_by_identity[removed_id]
            gallery.index.run_maintenance()

            scores = {
                identity_id: (EMBEDDINGS[rows] @ EMBEDDINGS[choice]).max()
                for identity_id, rows in rows_by_identity.items()
            }
            expected_ids = sorted(scores, key=scores.get, reverse=True)[:3]
            assert [match.identity.id for match in search_identities(gallery, choice, 3)] == expected_ids
            with gallery.read_transaction() as connection:
                assert identities.get_identities_by_ids(connection, issued_ids).keys() == rows_by_identity.keys()
            assert len(gallery.index) == sum(map(len, rows_by_identity.values()))
        gallery.close()
