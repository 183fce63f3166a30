"""A second registration of a person under a different name."""

from contextlib import closing

import pytest

from app.services import identity_service
from runtime.common.errors import ConflictError
from runtime.common.records import Crop
from tests.support import factories
from tests.support.factories import ANN, BOB, HOUR


@pytest.fixture
def gallery(tmp_path):
    with closing(factories.open_gallery(tmp_path / "gallery")) as sqlite_gallery:
        yield sqlite_gallery


def register_similar_person(gallery, embedding, time=0.0):
    crop = Crop(time, b"image", factories.make_similar_embedding(embedding, 0.99))
    return factories.make_identity_service(gallery).register_identity([crop], name="Second name")


def test_match_with_an_unwatched_identity_is_refused_within_the_association_window(gallery):
    ann = factories.register_identity(gallery, "Ann", ANN)
    with pytest.raises(ConflictError) as error:
        register_similar_person(gallery, ANN)
    assert (error.value.code, error.value.details) == ("already_registered", {"identity_id": ann.id})
    assert register_similar_person(gallery, ANN, 25 * HOUR).id != ann.id


def test_large_gallery_refuses_only_a_match_that_has_sightings(gallery, monkeypatch):
    monkeypatch.setattr(identity_service, "MAX_STRICT_IDENTITY_COUNT", 1)
    factories.register_identity(gallery, "Ann", ANN)
    factories.register_identity(gallery, "Bob", BOB)
    factories.store_updates(gallery, factories.make_sighting_update("a", ANN))
    with pytest.raises(ConflictError, match="the photos match"):
        register_similar_person(gallery, ANN)
    assert factories.get_names_by_key(gallery) == {"a": "Ann"}
    assert register_similar_person(gallery, BOB).name == "Second name"
