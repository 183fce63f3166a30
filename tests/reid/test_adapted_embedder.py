"""siglip2-base-reid, without downloading its base model."""

import pytest
import torch
from safetensors.torch import load_file

from reid.inference import Embedder
from reid.models import siglip
from reid.models.ensemble_net import INPUT_SIZE, SIGLIP_WEIGHT, EnsembleNet
from runtime.common.errors import UserError
from runtime.model_card import read_card
from runtime.model_files import compute_checksum
from runtime.model_registry import get_adapter_path

MODEL_NAME = "siglip2-base-reid"


def test_bundled_adapters_match_their_card_and_the_network():
    adapter_path = get_adapter_path(MODEL_NAME)
    card = read_card(adapter_path)
    assert card.checksums["safetensors"] == compute_checksum(adapter_path)
    assert card.input_shape[2:] == INPUT_SIZE
    assert card.thresholds["link_score"] < card.thresholds["name_score"]
    with torch.device("meta"):
        network = EnsembleNet().siglip
        network.add_adapters()
    expected_shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    assert {name: tensor.shape for name, tensor in load_file(adapter_path).items()}.items() <= expected_shapes.items()


def test_model_that_is_not_pulled_names_the_command():
    with pytest.raises(UserError, match=f"crosscam models pull {MODEL_NAME}"):
        Embedder(MODEL_NAME, "cpu")


def test_ensemble_cosine_is_the_weighted_mean_of_its_networks(monkeypatch):
    torch.manual_seed(0)
    with torch.device("meta"):
        network = EnsembleNet()
    siglip_embeddings = 10 * torch.randn(2, siglip.FEATURE_SIZE)
    resnet_embeddings = torch.rand(2, network.sizes[1])
    monkeypatch.setattr(network.siglip, "extract_features", lambda _: siglip_embeddings)
    monkeypatch.setattr(network.resnet, "forward", lambda _: resnet_embeddings)
    first, second = network(torch.zeros(2, 3, *INPUT_SIZE))
    siglip_cosine = torch.cosine_similarity(*siglip_embeddings, dim=0)
    resnet_cosine = torch.cosine_similarity(*resnet_embeddings, dim=0)
    expected_cosine = SIGLIP_WEIGHT * siglip_cosine + (1 - SIGLIP_WEIGHT) * resnet_cosine
    assert float(first @ second) == pytest.approx(float(expected_cosine), abs=1e-5)
