"""The caches of references and of the site model."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from app.services.search_service import ImageQuery, SearchService
from gallery.maintenance import retention
from gallery.records import NO_FILTER
from tests.support.factories import (
    ANN,
    BOB,
    THRESHOLDS,
    get_names_by_key,
    get_sightings_by_key,
    make_identity_service,
    make_sighting_update,
    register_identity,
    store_updates,
)
from tracking.association.associator import IdentityAssociator
from tracking.association.site.site_model import SiteModel
from tracking.association.storage import reference_cache, site_model_cache
from tracking.pipeline.model_bundle import ModelBundle


def test_references_are_reloaded_only_when_they_change(gallery, monkeypatch):
    """The associator of `make_identity_service` stands for another process on the same store."""
    associator = IdentityAssociator(gallery, THRESHOLDS)
    service = SearchService(gallery, associator, ModelBundle(None, None, 0.5, THRESHOLDS))
    ann = register_identity(gallery, "Ann", ANN)
    associator.store_updates([make_sighting_update("a", ANN)])
    with monkeypatch.context() as patch, gallery.read_transaction() as connection:
        patch.setattr(reference_cache, "list_references", lambda _: pytest.fail("the references were reloaded"))
        associator.store_updates([make_sighting_update("b", ANN, start=10)])
        assert service.search_identities(connection, ImageQuery(ANN), 1, -1, NO_FILTER)[0].confident
    register_identity(gallery, "Bob", BOB)
    make_identity_service(gallery).unregister_identity(ann.id)
    associator.store_updates([make_sighting_update("c", BOB, start=20), make_sighting_update("d", ANN, start=30)])
    assert get_names_by_key(gallery) == {"a": None, "b": None, "c": "Bob", "d": None}


def test_expired_sighting_stops_being_a_reference(gallery):
    associator = IdentityAssociator(gallery, THRESHOLDS)
    associator.store_updates([make_sighting_update("a", ANN)])
    make_identity_service(gallery).update_identity(get_sightings_by_key(gallery)["a"].identity_id, name="Ann")
    associator.store_updates([make_sighting_update("b", BOB, start=10)])
    with gallery.write_transaction() as connection:
        retention.delete_sightings(connection, [get_sightings_by_key(gallery)["a"].id])
    associator.store_updates([make_sighting_update("c", ANN, start=20)])
    assert get_names_by_key(gallery)["c"] is None


def run_in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def test_references_loaded_during_an_erasure_are_not_cached(gallery, monkeypatch):
    associator = IdentityAssociator(gallery, THRESHOLDS)
    register_identity(gallery, "Ann", ANN)
    list_references = reference_cache.list_references

    def list_references_during_erasure(connection):
        references = list_references(connection)
        run_in_thread(associator.clear_references)
        return references

    with gallery.read_transaction() as connection:
        site_model = associator.get_site_model(connection)
        with monkeypatch.context() as patch:
            patch.setattr(reference_cache, "list_references", list_references_during_erasure)
            stale_references = associator.get_references(connection, site_model)
        references = associator.get_references(connection, site_model)
        assert references is not stale_references
        assert associator.get_references(connection, site_model) is references


def test_slow_request_does_not_replace_newer_site_model(gallery, monkeypatch):
    associator = IdentityAssociator(gallery, THRESHOLDS)
    site_models = []

    def get_site_model():
        with gallery.read_transaction() as connection:
            return associator.get_site_model(connection)

    def fit_during_write(*arguments):
        monkeypatch.setattr(site_model_cache, "SiteModel", SiteModel)
        run_in_thread(associator.store_updates, [make_sighting_update("b", BOB)])
        site_models.append(run_in_thread(get_site_model))
        return SiteModel(*arguments)

    store_updates(gallery, make_sighting_update("a", ANN))
    monkeypatch.setattr(site_model_cache, "SiteModel", fit_during_write)
    stale_site_model = get_site_model()
    assert site_models == [get_site_model()]
    assert stale_site_model not in site_models
