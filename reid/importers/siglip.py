"""Merge adapters into SigLIP 2's image encoder, join it with the ResNet, and save both as an ordinary embedder."""

from pathlib import Path

from safetensors.torch import load_file

from reid.models.ensemble_net import EnsembleNet
from reid.models.siglip import read_published_state
from reid.spec import REID_SPEC
from runtime.common.errors import UserError
from runtime.export import save_model
from runtime.model_card import read_card
from runtime.model_files import compute_checksum
from runtime.model_resolver import find_torch_weights
from runtime.training.layers import fuse_layers

RESNET_MODEL = "resnet18-stripes"


def save_merged_model(checkpoint_path: Path, adapter_path: Path, output_path: Path) -> None:
    """Write the .onnx, .safetensors and card at `output_path`. The card is a copy of the adapters' card.

    The model's fingerprint is the adapters' checksum, so galleries accept it whichever machine merged it.
    """
    card = read_card(adapter_path)
    fingerprint = compute_checksum(adapter_path)
    if fingerprint != card.checksums.get("safetensors"):
        raise UserError(f"{adapter_path} is damaged: its checksum differs from that in its card")
    network = EnsembleNet(read_published_state(checkpoint_path))
    network.resnet.load_state_dict(load_file(find_torch_weights(REID_SPEC, RESNET_MODEL).path))
    network.siglip.add_adapters()
    network.siglip.load_state_dict(network.siglip.state_dict() | load_file(adapter_path))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    save_model(REID_SPEC, fuse_layers(network), output_path, card.replace_fields(source_fingerprint=fingerprint))
