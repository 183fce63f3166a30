"""Erasing and unregistering identities."""

from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa

from gallery.db.schema import crops, frames, sightings
from gallery.index import crop_index
from gallery.repositories.people import identities
from runtime.common.errors import NotFoundError
from tests.app.api.helpers import register_image, search_by_image
from tests.gallery.helpers import SQLITE_ONLY, read_all_files
from tests.support.factories import (
    ANN,
    BOB,
    get_sightings_by_key,
    make_identity_service,
    make_sighting_update,
    make_similar_embedding,
    register_identity,
    store_updates,
)
from tests.support.processes import wait_until


def test_erasure_removes_names_images_and_embeddings_from_all_files(start_app, jpeg_images, monkeypatch):
    monkeypatch.setattr(crop_index, "MAX_FLAT_INDEX_SIZE", 2)
    with start_app() as api:
        ann_id = register_image(api, jpeg_images["light"], "Annabel Lee", external_id="badge-4711").json()["id"]
        merged_id = register_image(api, jpeg_images["dark"], "Her Other Name").json()["id"]
        # The second identity exchanges the dark coat's sighting for a sighting of Ann, so the merged id has a sighting.
        bystander = api.post(f"/v1/identities/{merged_id}/split", json={"sighting_ids": [2]})
        split = api.post(f"/v1/identities/{ann_id}/split", json={"sighting_ids": [3]})
        assert (bystander.status_code, split.status_code) == (201, 201)
        assert api.post(f"/v1/identities/{merged_id}/merge", json={"identity_id": split.json()["id"]}).is_success
        assert api.post(f"/v1/identities/{ann_id}/merge", json={"identity_id": merged_id}).is_success
        assert api.post(f"/v1/identities/{ann_id}/hold", json={"held": True}).is_success
        sighting_ids = [item["id"] for item in api.get(f"/v1/identities/{ann_id}/sightings").json()["items"]]

        crop_query = sa.select(crops).where(crops.c.sighting_id.in_(sighting_ids) | (crops.c.identity_id == ann_id))
        with api.app.state.context.gallery.read_transaction() as connection:
            crop_rows = connection.execute(crop_query).all()
            embeddings = [row.embedding for row in crop_rows]
            embeddings += connection.scalars(sa.select(sightings.c.embedding).where(sightings.c.id.in_(sighting_ids)))
            jpegs = [row.jpeg for row in crop_rows]
            jpegs += connection.scalars(sa.select(frames.c.jpeg).where(frames.c.sighting_id.in_(sighting_ids)))
        assert sorted(sighting_ids) == [1, 3]
        assert sum(row.sighting_id is None for row in crop_rows) == 2

        # Both ends of each value are sampled, since either can span two database pages.
        values = [embedding.tobytes() for embedding in embeddings] + [jpeg[len(jpeg) // 2 : -2] for jpeg in jpegs]
        sample_groups = [(b"Annabel Lee",), (b"badge-4711",), *((value[:64], value[-64:]) for value in values)]
        wait_until(Path("data/index.faiss").exists)
        content = read_all_files("data")
        assert all(any(sample in content for sample in samples) for samples in sample_groups)

        assert api.delete(f"/v1/identities/{ann_id}").status_code == 204
        content = read_all_files("data")
        assert not any(sample in content for samples in sample_groups for sample in samples)
        assert b"Her Other Name" not in content
        assert not Path("data/index.faiss").exists()
        assert api.get(f"/v1/identities/{merged_id}").status_code == 404
        matches = search_by_image(api, jpeg_images["light"])[0]["matches"]
        assert [match["identity"]["id"] for match in matches] == [bystander.json()["id"]]


@SQLITE_ONLY
def test_erased_open_sighting_is_not_stored_again(gallery):
    embedding = make_similar_embedding(ANN, 0.93)
    update = make_sighting_update("first", embedding, is_open=True)
    store_updates(gallery, update, make_sighting_update("other", BOB))
    merged_id = get_sightings_by_key(gallery)["first"].identity_id
    identity = register_identity(gallery, "Annabel", ANN)
    personal_data = [b"Annabel", b"crop of first", b"frame of first", embedding.tobytes()]

    def find_personal_data():
        content = read_all_files(gallery.data_directory)
        return [value for value in personal_data if value in content]

    assert find_personal_data() == personal_data
    make_identity_service(gallery).erase_identity(identity.id)
    assert find_personal_data() == []
    store_updates(gallery, replace(update, end=9))
    assert (list(get_sightings_by_key(gallery)), len(gallery.index)) == (["other"], 1)
    with gallery.read_transaction() as connection, pytest.raises(NotFoundError):
        identities.get_identity(connection, merged_id)
    assert register_identity(gallery, "Cy", ANN).id > identity.id


@SQLITE_ONLY
def test_erasure_blocked_by_long_read_completes_afterward(gallery, monkeypatch):
    monkeypatch.setattr("gallery.db.database.ERASE_CHECKPOINT_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr("gallery.db.database.CHECKPOINT_RETRY_SECONDS", 0.05)
    ann = register_identity(gallery, "Annabel", ANN)
    with gallery.read_transaction() as connection:
        identities.get_identity(connection, ann.id)
        make_identity_service(gallery).erase_identity(ann.id)
        assert b"Annabel" in Path("gallery/gallery.db-wal").read_bytes()
    wait_until(lambda: b"Annabel" not in read_all_files("gallery"), 10)


def test_unregistration_deletes_details_and_enrollment_images_but_not_sightings(api, jpeg_images):
    before = register_image(api, jpeg_images["light"], external_id="7", watched=True).json()
    url = f"/v1/identities/{before['id']}"
    assert api.post(f"{url}/unregister").status_code == 204
    after = api.get(url).json()
    assert (after["name"], after["external_id"], after["watched"], after["sighting_count"]) == (None, None, False, 2)
    assert (api.get(before["picture_url"]).status_code, api.get(after["picture_url"]).status_code) == (404, 200)
    assert api.post(f"{url}/unregister").status_code == 409
