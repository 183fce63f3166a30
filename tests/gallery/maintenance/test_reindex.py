"""Changing the embedder of a gallery."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from app.bootstrap import load_models
from gallery.gallery import Gallery
from reid.models.config import EmbedderConfig
from reid.models.factory import build_embedder
from reid.spec import REID_SPEC
from runtime.common.errors import UserError
from runtime.export import save_model
from runtime.model_card import ModelCard
from runtime.model_files import Weights
from tests.app.api.helpers import register_image, search_by_image
from tests.support.in_process import invoke_cli
from tests.support.processes import run_crosscam
from tests.support.reference_models import calibrate_norm_layers

# The fingerprint of the embedder that was bundled when format 1 was released.
FORMAT_1_FINGERPRINT = "a7ec056e1fcaebea78ad568cb47c4bd2b86299c49330a88da6a10ebc9b0e0c5b"
DATA_DIRECTORY = Path("data")


def list_resources(client):
    return client.get("/v1/identities").json(), client.get("/v1/sightings").json()


def find_best_match(client, image):
    (person,) = search_by_image(client, image)
    return person["matches"][0]


@pytest.fixture
def ann_image(jpeg_images):
    return jpeg_images["light"]


@pytest.fixture
def original_resources(start_app, ann_image):
    """The identities and sightings of the tracked gallery in DATA_DIRECTORY, after registering Ann."""
    with start_app() as client:
        assert register_image(client, ann_image).is_success
    with start_app() as client:
        return list_resources(client)


def test_reindex_to_different_dimensions_preserves_identities(original_resources, start_app, ann_image, monkeypatch):
    monkeypatch.setattr("app.api.factory.load_models", load_models)  # `start_app` substitutes the default models
    torch.manual_seed(0)
    options = {"backbone": "osnet_x0_25", "attention": "false", "stripes": 2}
    network = calibrate_norm_layers(build_embedder(EmbedderConfig(**options)), torch.randn(8, 3, 128, 64))
    save_model(REID_SPEC, network, Path("other.onnx"), ModelCard(network=options, input_shape=(None, 3, 128, 64)))
    with pytest.raises(UserError, match="crosscam reindex"), start_app(reid="other.onnx"):
        pass

    invoke_cli("reindex", "--data", DATA_DIRECTORY, "--reid", "other.onnx")
    with start_app(reid="other.onnx") as client:
        assert list_resources(client) == original_resources
        assert find_best_match(client, ann_image)["identity"]["name"] == "Ann"


def test_reindex_requires_existing_gallery():
    assert "holds no gallery" in run_crosscam("reindex", "--data", "missing").stderr


def test_gallery_of_replaced_embedder_is_reindexed_automatically(original_resources, start_app, ann_image):
    with closing(sqlite3.connect(DATA_DIRECTORY / "gallery.db")) as connection, connection:
        connection.execute("UPDATE facts SET value = ? WHERE key = 'embedder_fingerprint'", [FORMAT_1_FINGERPRINT])
        for table in ("crops", "sightings"):
            connection.execute(f"UPDATE {table} SET vector = zeroblob(2048)")
    with start_app() as client:
        assert list_resources(client) == original_resources
        match = find_best_match(client, ann_image)
    assert (match["identity"]["name"], match["confident"]) == ("Ann", True)


def test_interrupted_reindex_is_rolled_back(original_resources, start_app, ann_image, monkeypatch):
    with start_app() as client:
        original_match = find_best_match(client, ann_image)
    batches = []

    def embed_until_interrupted(images):
        batches.append(images)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return np.ones((len(images), 4), np.float32)

    monkeypatch.setattr("gallery.maintenance.reindex.BATCH_SIZE", 2)
    with pytest.raises(KeyboardInterrupt):
        Gallery(DATA_DIRECTORY, Weights("other", Path("other"), "other"), 4, embed_until_interrupted, reindex=True)
    with start_app() as client:
        assert list_resources(client) == original_resources
        assert find_best_match(client, ann_image) == original_match
