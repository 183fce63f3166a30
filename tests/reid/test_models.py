"""The embedder networks and their layers. OSNet is compared with torchreid's implementation."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from torch import nn

from app.api.factory import open_app
from app.demo_data import load_person_crop
from app.settings import Settings
from reid.inference import Embedder
from reid.models.config import EmbedderConfig
from reid.models.factory import build_embedder
from reid.models.layers import InstanceNorm, MultiAttention, PositionAttention, ResidualAttention
from reid.models.osnet import OSNET_VARIANTS
from reid.models.siglip import AdaptedLinear
from reid.spec import REID_SPEC
from runtime.common.embeddings import l2_normalize
from runtime.common.errors import UserError
from runtime.common.images import resize_image
from runtime.export import save_model
from runtime.hub_models import find_checkpoint
from runtime.model_card import ModelCard
from runtime.model_registry import SIGLIP2_BASE
from runtime.training.layers import MultiscaleAttention
from runtime.verified_export import export_onnx
from tests.support.in_process import invoke_cli
from tests.support.processes import API_KEY, REPOSITORY_ROOT
from tests.support.reference_models import calibrate_norm_layers, load_torchreid_module

BASELINE_DIRECTORY = REPOSITORY_ROOT.parent / "shared/baselines"
CROPS = [load_person_crop("light-coat"), load_person_crop("dark-coat")]
INPUTS = torch.from_numpy(REID_SPEC.normalize_images(np.stack([resize_image(crop, 128, 256) for crop in CROPS])))


@pytest.mark.parametrize("layer_class", [MultiscaleAttention, PositionAttention, ResidualAttention])
def test_new_attention_layer_is_identity_and_receives_gradients(layer_class):
    torch.manual_seed(0)
    layer = layer_class(32)
    features = torch.randn(2, 32, 9, 6)
    assert torch.equal(layer(features), features)
    optimizer = torch.optim.SGD(layer.parameters(), 1)
    for _ in range(2):
        layer(features).square().mean().backward()
        optimizer.step()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters() if parameter.ndim > 1)


def test_each_attention_type_arranges_pam_and_eca_differently():
    features = torch.randn(2, 32, 4, 3, generator=torch.manual_seed(0))
    outputs = {}
    for attention_type in ("false", "pam", "eca", "true", "eca-pam", "pam+eca"):
        torch.manual_seed(0)
        layer = MultiAttention(32, attention_type).eval()
        for module in layer.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()
        outputs[attention_type] = layer(features)
    assert torch.equal(outputs["false"], features)
    torch.testing.assert_close(outputs["pam+eca"], (outputs["pam"] + outputs["eca"]) / 2)
    assert len({round(float(output.detach().square().sum()), 2) for output in outputs.values()}) == 6


def test_instance_norm_is_equal_in_training_and_inference():
    norm = InstanceNorm(4)
    features = torch.randn(2, 4, 5, 3, generator=torch.manual_seed(0)) * 3 + 1
    torch.testing.assert_close(norm.train()(features), norm.eval()(features))


def test_merged_adapter_preserves_output():
    torch.manual_seed(0)
    layer = AdaptedLinear(nn.Linear(48, 40))
    nn.init.normal_(layer.up)
    features = torch.randn(5, 48)
    assert not torch.allclose(layer(features), layer.base(features), atol=0.1)
    assert torch.allclose(layer(features), layer.create_fused_layer()(features), atol=1e-4)


def test_missing_or_mismatched_base_checkpoint_is_rejected():
    with pytest.raises(UserError, match="does not exist"):
        find_checkpoint(SIGLIP2_BASE, Path())
    Path("model.safetensors").write_bytes(b"other weights")
    with pytest.raises(UserError, match="is not the checkpoint of google/siglip2"):
        find_checkpoint(SIGLIP2_BASE, Path())


@pytest.mark.parametrize(
    ("backbone", "option", "value"),
    [
        ("siglip2-base", "attention", "false"),
        ("resnet15", "fine_stripes", True),
        ("resnet18-stripes", "stripes", 4),
        ("resnet50", "fine_stripes", True),
    ],
)
def test_unsupported_backbone_option_is_rejected(backbone, option, value):
    with pytest.raises(UserError, match=f"{backbone} does not support the option {option}"):
        build_embedder(EmbedderConfig(backbone=backbone, **{option: value}))


def test_card_may_store_attention_as_json_boolean():
    assert len(REID_SPEC.build_network({"backbone": "resnet18-stripes", "attention": False}).attention) == 0


def build_reference_osnet(name):
    module = load_torchreid_module("models/osnet_ain.py" if "ain" in name else "models/osnet.py")
    return getattr(module, name)(num_classes=7, pretrained=False)


@pytest.mark.parametrize("name", OSNET_VARIANTS)
def test_converted_torchreid_checkpoint_matches_reference_output(name):
    torch.manual_seed(0)
    reference = calibrate_norm_layers(build_reference_osnet(name), torch.randn(8, 3, 64, 32))
    state = {f"module.{key}": tensor for key, tensor in reference.state_dict().items()}
    checkpoint = {"state_dict": state, "rank1": np.float32(0.9), "epoch": 3}
    torch.save(checkpoint, "model.pth.tar", _use_new_zipfile_serialization="x1" in name)
    network, _ = REID_SPEC.convert_checkpoint(Path("model.pth.tar"))
    with torch.no_grad():
        torch.testing.assert_close(network.eval()(INPUTS), reference(INPUTS))


@pytest.mark.skipif(not BASELINE_DIRECTORY.exists(), reason="needs the baselines")
def test_published_torchreid_weights_match_reference_embeddings():
    path = shutil.copy(BASELINE_DIRECTORY / "osnet_x0_25_msmt17.pt", "model.pth.tar-60")
    reference = build_reference_osnet("osnet_x0_25").eval()
    state = {key.removeprefix("module."): tensor for key, tensor in torch.load(path, "cpu").items()}
    reference.load_state_dict({key: tensor for key, tensor in state.items() if "classifier" not in key}, strict=False)
    with torch.no_grad():
        expected_embeddings = l2_normalize(reference(INPUTS).numpy())
    assert Embedder(str(path)).embed(CROPS) == pytest.approx(expected_embeddings, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "osnet_ain_x1_0", "attention": "pam+eca", "attention_after": [3, 4], "stripes": 6},
        {"backbone": "resnet50", "attention": "false", "residual_attention": True, "mas": True},
    ],
    ids=lambda options: options["backbone"],
)
def test_exported_attention_network_searches_gallery_of_original(options, video_directory, jpeg_images):
    torch.manual_seed(0)
    network = calibrate_norm_layers(build_embedder(EmbedderConfig(**options)), torch.randn(8, 3, 128, 64))
    save_model(REID_SPEC, network, Path("model.onnx"), ModelCard(network=options, input_shape=(None, 3, 128, 64)))
    assert export_onnx(REID_SPEC, "model.safetensors", Path("exported.onnx")) < 1e-3

    video_path = video_directory / "hall.mp4"
    summary = invoke_cli("track", video_path, "--out", "out", "--data", "data", "--reid", "model.onnx", "--json")
    assert json.loads(summary)["identities"] >= 1
    with open_app(Settings(data=Path("data"), reid="exported.onnx", api_key=API_KEY)) as app:
        client = TestClient(app, headers={"Authorization": f"Bearer {API_KEY}"})
        (person,) = client.post("/v1/search", files={"image": jpeg_images["light"]}).json()["people"]
    assert person["matches"][0]["sightings"][0]["camera"] == "hall"
