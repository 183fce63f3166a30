"""The embedder's model specification. PyTorch is imported only when a network is built or converted."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.model_card import ModelCard
from runtime.model_spec import ModelSpec

if TYPE_CHECKING:
    from torch import nn

# The input size in pixels of a model that does not specify it.
DEFAULT_HEIGHT = 256
DEFAULT_WIDTH = 128


def _build_network(options: dict[str, Any]) -> "nn.Module":
    from reid.models.config import EmbedderConfig
    from reid.models.factory import build_embedder

    return build_embedder(EmbedderConfig(**options))


def _convert_checkpoint(path: Path) -> tuple["nn.Module", ModelCard]:
    from reid.importers.torchreid import convert_torchreid_checkpoint

    network, config = convert_torchreid_checkpoint(path)
    return network, ModelCard(network=config.network_options, input_shape=(None, 3, DEFAULT_HEIGHT, DEFAULT_WIDTH))


REID_SPEC = ModelSpec(
    task="reid",
    output_name="embeddings",
    mean=(123.675, 116.28, 103.53),  # of ImageNet
    std=(58.395, 57.12, 57.375),
    build_network=_build_network,
    convert_checkpoint=_convert_checkpoint,
)
