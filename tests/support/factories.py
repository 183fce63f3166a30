"""Sighting updates and enrollment crops with chosen embeddings, for tests that need no neural network."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from app.services.identity_service import IdentityService
from app.services.search_service import SearchService
from gallery.gallery import Gallery
from gallery.records import Page
from gallery.repositories.people import sightings
from runtime.common.embeddings import l2_normalize
from runtime.common.records import Crop, SightingUpdate
from runtime.model_files import Weights
from tracking.association.associator import IdentityAssociator
from tracking.association.thresholds import MatchThresholds
from tracking.pipeline.model_bundle import ModelBundle

DIMENSIONS = 16
HOUR = 3600
THRESHOLDS = MatchThresholds(
    association_threshold=0.6, name_threshold=0.8, relaxed_threshold=0.8, association_window_seconds=12 * HOUR
)
ANN, BOB, CY = np.eye(DIMENSIONS, dtype=np.float32)[:3]


def open_gallery(directory, fingerprint="made-up", url=None, dimensions=DIMENSIONS):
    weights = Weights(fingerprint, Path(fingerprint), fingerprint)
    return Gallery(directory, weights, dimensions, embed_images=None, url=url)


def make_similar_embedding(embedding, cosine, axis=-1):
    """Return a unit embedding that has `cosine` with `embedding`, and deviates from it along `axis`."""
    return l2_normalize(embedding * cosine + np.eye(DIMENSIONS)[axis] * np.sqrt(1 - cosine**2))


def make_sighting_update(key, embedding, camera="door", start=0.0, end=None, is_open=False, monochrome=False):
    """Return an update with a single crop, which lasts 5 seconds unless `end` is given."""
    end = start + 5 if end is None else end
    crop = Crop(start, f"crop of {key}".encode(), embedding)
    frame = f"frame of {key}".encode()
    return SightingUpdate(key, camera, start, end, is_open, embedding, 3.0, (crop,), frame, monochrome)


def store_updates(gallery, *updates, thresholds=THRESHOLDS):
    return IdentityAssociator(gallery, thresholds).store_updates(updates)


def get_sightings_by_key(gallery):
    with gallery.read_transaction() as connection:
        return {sighting.key: sighting for sighting in sightings.list_sightings(connection, Page(10_000))}


def get_identity_groups(gallery):
    """Return the concatenated sighting keys of each identity, sorted: ["ab", "c"] means that a and b are linked."""
    keys_by_identity = defaultdict(str)
    for key, sighting in sorted(get_sightings_by_key(gallery).items()):
        keys_by_identity[sighting.identity_id] += key
    return sorted(keys_by_identity.values())


def get_names_by_key(gallery):
    return {key: sighting.name for key, sighting in get_sightings_by_key(gallery).items()}


def make_identity_service(gallery, thresholds=THRESHOLDS):
    return IdentityService(gallery, IdentityAssociator(gallery, thresholds), ModelBundle(None, None, 0.5, thresholds))


def make_search_service(gallery, thresholds=THRESHOLDS):
    return SearchService(gallery, IdentityAssociator(gallery, thresholds), ModelBundle(None, None, 0.5, thresholds))


def register_identity(gallery, name, embedding, time=0.0):
    enrollment_crop = Crop(time, f"photo of {name}".encode(), embedding)
    return make_identity_service(gallery).register_identity([enrollment_crop], allow_duplicate=True, name=name)
