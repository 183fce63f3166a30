"""OSNet checkpoints of torchreid."""

from pathlib import Path

from torch import Tensor

from reid.models.config import EmbedderConfig
from reid.models.factory import build_embedder
from reid.models.layers import BaseEmbedder
from reid.models.osnet import OSNET_VARIANTS
from runtime.checkpoints import match_tensors_by_order, read_checkpoint
from runtime.common.errors import UserError


def convert_torchreid_checkpoint(path: Path) -> tuple[BaseEmbedder, EmbedderConfig]:
    """Return the OSNet variant whose tensor shapes match the checkpoint, with its weights loaded, and its config."""
    checkpoint = read_checkpoint(path)
    tensors = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if isinstance(tensors, dict) and all(isinstance(value, Tensor) for value in tensors.values()):
        source_state = {key: tensor for key, tensor in tensors.items() if "classifier." not in key}
        for backbone in OSNET_VARIANTS:
            config = EmbedderConfig(backbone=backbone, attention="false", head="torchreid")
            network = build_embedder(config)
            state = match_tensors_by_order(network.state_dict(), source_state)
            if state:
                network.load_state_dict(network.state_dict() | state)
                return network, config
    raise UserError(f"{path} is not a torchreid checkpoint of {', '.join(OSNET_VARIANTS)}")
