"""Build an embedder network from its config."""

from reid.models.attention_net import AttentionReidNet
from reid.models.config import EmbedderConfig
from reid.models.ensemble_net import EnsembleNet
from reid.models.layers import BaseEmbedder
from reid.models.osnet import OSNET_VARIANTS
from reid.models.pooled_net import PooledNet
from reid.models.siglip import SiglipNet
from reid.models.stripe_net import StripeNet
from runtime.common.errors import UserError

BACKBONES = (
    "resnet15",
    "siglip2-base",
    "siglip2-base-ensemble",
    "resnet18-stripes",
    "resnet18",
    "resnet50",
    *OSNET_VARIANTS,
)


def build_embedder(config: EmbedderConfig, pretrained: bool = False) -> BaseEmbedder:
    """Return a new network. `pretrained` initializes a ResNet backbone from ImageNet weights, which timm downloads."""
    if config.backbone not in BACKBONES:
        raise UserError(f"unknown backbone '{config.backbone}'; the backbones are {', '.join(BACKBONES)}")
    if config.stripes < 0:
        raise UserError(f"stripes must be 0 or more, got {config.stripes}")
    if not set(config.attention_after) <= {1, 2, 3, 4}:
        raise UserError(f"attention_after must list stages from 1 to 4, got {config.attention_after}")
    if config.backbone == "siglip2-base":
        _check_options(config, supported_options=set())
        return SiglipNet()
    if config.backbone == "siglip2-base-ensemble":
        _check_options(config, supported_options=set())
        return EnsembleNet()
    if config.backbone == "resnet15":
        _check_options(config, supported_options={"attention"})
        return PooledNet(config.attention, pretrained)
    if config.backbone == "resnet18-stripes":
        _check_options(config, supported_options={"attention", "fine_stripes"})
        return StripeNet(config.attention, config.fine_stripes, pretrained)
    _check_options(config, supported_options=set(EmbedderConfig.model_fields) - {"fine_stripes"})
    return AttentionReidNet(config, pretrained)


def _check_options(config: EmbedderConfig, supported_options: set[str]) -> None:
    """Raise UserError if an option that is not in `supported_options` differs from its default."""
    defaults = EmbedderConfig(backbone=config.backbone).network_options
    for name, value in config.network_options.items():
        if name not in supported_options and value != defaults[name]:
            raise UserError(f"the backbone {config.backbone} does not support the option {name}, got {value}")
