"""Waist-up queries, with an embedder that describes the colors of an image's top and bottom."""

from dataclasses import replace

import numpy as np

from app.services.search_service import SearchService
from gallery.records import NO_FILTER
from runtime.common.embeddings import l2_normalize
from tests.support.factories import DIMENSIONS, THRESHOLDS, get_sightings_by_key, make_sighting_update, store_updates
from tracking.association.associator import IdentityAssociator
from tracking.pipeline.model_bundle import ModelBundle
from tracking.single_camera.sighting_builder import make_crop


class ColorEmbedder:
    def embed(self, images, use_flip_tta=True):
        embeddings = np.zeros((len(images), DIMENSIONS))
        for embedding, image in zip(embeddings, images, strict=True):
            embedding[:6] = np.r_[image[5, 5], image[-5, 5]]
        return l2_normalize(embeddings)


def make_person_image(shirt_color, trousers_color):
    image = np.empty((120, 40, 3), np.uint8)
    image[:70] = shirt_color
    image[70:] = trousers_color
    image[20:40] = np.roll(shirt_color, 1)  # an image of a single hue would count as monochrome
    return image


def store_people(gallery, images):
    for index, image in enumerate(images):
        embedding = ColorEmbedder().embed([image])[0]
        update = make_sighting_update(str(index), embedding, camera=str(index))
        store_updates(gallery, replace(update, crops=(make_crop(0, image, embedding),)))


def list_confident_ids(gallery, image):
    search_service = SearchService(
        gallery, IdentityAssociator(gallery, THRESHOLDS), ModelBundle(None, ColorEmbedder(), 0.5, THRESHOLDS)
    )
    ((_, query),) = search_service.extract_queries(image, "crop", None)
    with gallery.read_transaction() as connection:
        matches = search_service.search_identities(connection, query, 5, -1, NO_FILTER)
    return [match.identity.id for match in matches if match.confident]


RED, GREEN, BLUE = 200 * np.eye(3)


def test_waist_up_query_matches_the_same_part_of_stored_crops(gallery):
    images = [make_person_image(RED, GREEN), make_person_image(GREEN, BLUE), make_person_image(BLUE, RED)]
    store_people(gallery, images)
    assert list_confident_ids(gallery, images[0][:60]) == [get_sightings_by_key(gallery)["0"].identity_id]


def test_waist_up_query_is_not_confident_when_upper_bodies_are_identical(gallery):
    images = [make_person_image(RED / 2, trousers_color) for trousers_color in (GREEN, BLUE, np.zeros(3))]
    store_people(gallery, images)
    assert len({sighting.identity_id for sighting in get_sightings_by_key(gallery).values()}) == 3
    assert list_confident_ids(gallery, make_person_image((100, 30, 0), GREEN)[:60]) == []
