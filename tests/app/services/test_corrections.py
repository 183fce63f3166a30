"""A user's merges and splits, and the events that report them."""

import json
import shutil

import pytest

from app.services.search_service import ImageQuery
from gallery.records import NO_FILTER
from gallery.repositories.people import crops, identities
from runtime.common.errors import ConflictError, NotFoundError, UserError
from tests.support.factories import (
    ANN,
    BOB,
    CY,
    get_identity_groups,
    get_names_by_key,
    get_sightings_by_key,
    make_identity_service,
    make_search_service,
    make_sighting_update,
    make_similar_embedding,
    register_identity,
    store_updates,
)
from tests.support.processes import run_service


def get_identity_id(gallery, key):
    return get_sightings_by_key(gallery)[key].identity_id


def test_merge_survives_reassociation_and_merged_id_still_resolves(gallery):
    store_updates(
        gallery, make_sighting_update("a", ANN, is_open=True), make_sighting_update("b", BOB, "hall", is_open=True)
    )
    target_id = get_identity_id(gallery, "a")
    source_id = get_identity_id(gallery, "b")
    assert make_identity_service(gallery).merge_identities(target_id, source_id).sighting_count == 2
    store_updates(
        gallery,
        make_sighting_update("a", ANN, end=9),
        make_sighting_update("b", CY, "hall", end=9),
        make_sighting_update("c", CY, "hall", 2),
    )
    assert (get_identity_id(gallery, "a"), get_identity_id(gallery, "b")) == (target_id, target_id)
    ann = register_identity(gallery, "Ann", ANN)
    assert get_identity_groups(gallery) == ["ab", "c"]
    with gallery.read_transaction() as connection:
        assert (
            identities.get_identity(connection, source_id).id
            == identities.get_identity(connection, target_id).id
            == ann.id
        )
    make_identity_service(gallery).erase_identity(ann.id)
    with gallery.read_transaction() as connection, pytest.raises(NotFoundError):
        identities.get_identity(connection, source_id)


def test_split_survives_reassociation_of_identical_embeddings(gallery):
    store_updates(gallery, *(make_sighting_update(key, ANN, start=10 * index) for index, key in enumerate("abc")))
    original_id = get_identity_id(gallery, "a")
    make_identity_service(gallery).split_identity(original_id, [get_sightings_by_key(gallery)["b"].id])
    store_updates(gallery, make_sighting_update("d", BOB, start=40))
    assert get_identity_groups(gallery) == ["ac", "b", "d"]
    assert get_identity_id(gallery, "a") == original_id


def test_rejection_prevents_naming_the_same_impostor_later(gallery):
    ann = register_identity(gallery, "Ann", ANN)
    impostor_embedding = make_similar_embedding(ANN, 0.88)
    store_updates(gallery, make_sighting_update("a", impostor_embedding))
    assert get_names_by_key(gallery) == {"a": "Ann"}
    assert make_identity_service(gallery).split_identity(ann.id, [get_sightings_by_key(gallery)["a"].id]).name is None
    store_updates(
        gallery, make_sighting_update("b", impostor_embedding, start=60), make_sighting_update("c", ANN, start=90)
    )
    assert get_names_by_key(gallery) == {"a": None, "b": None, "c": "Ann"}
    assert get_identity_groups(gallery) == ["ab", "c"]
    with gallery.read_transaction() as connection:
        matches = make_search_service(gallery).search_identities(
            connection, ImageQuery(impostor_embedding), 2, -1, NO_FILTER
        )
    assert [match.confident for match in matches] == [True, False]
    register_identity(gallery, "Bea", impostor_embedding)
    assert get_names_by_key(gallery) == {"a": "Bea", "b": "Bea", "c": "Ann"}


def test_merged_sightings_are_named_as_a_group(gallery):
    store_updates(
        gallery, make_sighting_update("a", make_similar_embedding(ANN, 0.95)), make_sighting_update("b", CY, "hall")
    )
    make_identity_service(gallery).merge_identities(get_identity_id(gallery, "a"), get_identity_id(gallery, "b"))
    register_identity(gallery, "Ann", ANN)
    store_updates(gallery, make_sighting_update("c", make_similar_embedding(ANN, 0.95), start=60))
    assert get_names_by_key(gallery) == {"a": "Ann", "b": "Ann", "c": "Ann"}


def test_merge_keeps_name_enrollment_images_and_metadata(gallery):
    store_updates(gallery, make_sighting_update("a", CY))
    ann = register_identity(gallery, "Ann", ANN)
    duplicate = register_identity(gallery, "Ann again", BOB)
    make_identity_service(gallery).update_identity(duplicate.id, external_id="7", metadata={"floor": 2})
    assert (
        make_identity_service(gallery).merge_identities(get_identity_id(gallery, "a"), duplicate.id).id == duplicate.id
    )
    merged_identity = make_identity_service(gallery).merge_identities(ann.id, duplicate.id)
    assert (
        merged_identity.name,
        merged_identity.external_id,
        merged_identity.metadata,
        merged_identity.sighting_count,
    ) == ("Ann", "7", {"floor": 2}, 1)
    with gallery.read_transaction() as connection:
        assert len(crops.list_enrollment_images(connection, ann.id)) == 2


def test_invalid_corrections_change_nothing(gallery):
    store_updates(gallery, make_sighting_update("a", ANN), make_sighting_update("b", BOB))
    first = get_sightings_by_key(gallery)["a"]
    second = get_sightings_by_key(gallery)["b"]
    with pytest.raises(ConflictError, match="at once"):
        make_identity_service(gallery).merge_identities(first.identity_id, second.identity_id)
    with pytest.raises(ConflictError, match="not one of"):
        make_identity_service(gallery).split_identity(first.identity_id, [second.id])
    with pytest.raises(UserError, match="no sightings"):
        make_identity_service(gallery).split_identity(first.identity_id, [first.id])
    assert [sighting.origin for sighting in get_sightings_by_key(gallery).values()] == ["automatic"] * 2


def read_stream_events(lines, count):
    """Return the id, the kind and the data of the next `count` server-sent events."""
    events = []
    fields = {}
    while len(events) < count:
        name, _, value = next(lines).partition(": ")
        if name:
            fields[name] = value
        else:
            if "data" in fields:  # a stream begins with a message that has only an id
                events.append((fields["id"], fields["event"], json.loads(fields["data"])))
            fields = {}
    return events


def test_corrections_are_published_as_events_and_stream_resumes(tracking_run):
    with run_service("serve", "--data", shutil.copytree(tracking_run.directory / "data", "data")) as (_, client):
        (moved_sighting,) = client.get("/v1/sightings", params={"camera": "hall"}).json()["items"]
        original_id = moved_sighting["identity"]["id"]
        with client.stream("GET", "/v1/events") as response:
            new_id = client.post(
                f"/v1/identities/{original_id}/split", json={"sighting_ids": [moved_sighting["id"]]}
            ).json()["id"]
            (_, move_kind, move_data), (split_event_id, split_kind, split_data) = read_stream_events(
                response.iter_lines(), 2
            )
        assert move_kind == "sighting_moved"
        expected_ids = {"sighting_id": moved_sighting["id"], "from_identity_id": original_id, "identity_id": new_id}
        assert move_data == {"time": move_data["time"], **expected_ids}
        assert (split_kind, split_data["into_identity_id"]) == ("identity_split", new_id)

        assert (
            client.post(f"/v1/identities/{original_id}/merge", json={"identity_id": new_id}).json()["id"] == original_id
        )
        with client.stream("GET", "/v1/events", headers={"Last-Event-ID": split_event_id}) as response:
            assert [kind for _, kind, _ in read_stream_events(response.iter_lines(), 2)] == [
                "sighting_moved",
                "identity_merged",
            ]
        with client.stream("GET", "/v1/events", params={"after": 0}) as response:
            assert [kind for _, kind, _ in read_stream_events(response.iter_lines(), 1)] == ["sighting_appeared"]
        assert client.get("/v1/events", params={"after": 10**9}).status_code == 409
        assert client.get("/v1/events", headers={"Authorization": ""}).status_code == 401
