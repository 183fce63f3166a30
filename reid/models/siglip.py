"""`siglip2-base`: the image encoder of SigLIP 2 as an embedder, and the low-rank adapters that fit it to Re-ID."""

import copy
from pathlib import Path
from typing import cast

import timm
import torch
from safetensors import safe_open
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from reid.models.layers import BaseEmbedder
from runtime.training.layers import Fusable

INPUT_SIZE = (256, 128)  # height, width
FEATURE_SIZE = 768
EMBEDDING_SIZE = 512
BLOCK_COUNT = 12
ADAPTER_RANK = 32

# timm's layer names, and those in the published checkpoint.
LAYER_NAMES = {
    "patch_embed.proj": "embeddings.patch_embedding",
    "norm": "post_layernorm",
    "attn_pool.proj": "head.attention.out_proj",
    "attn_pool.norm": "head.layernorm",
    "attn_pool.mlp.fc1": "head.mlp.fc1",
    "attn_pool.mlp.fc2": "head.mlp.fc2",
}
BLOCK_LAYER_NAMES = {
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    "attn.proj": "self_attn.out_proj",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}


def read_published_state(checkpoint_path: Path) -> dict[str, Tensor]:
    """Read the image encoder from the model.safetensors of google/siglip2-base-patch16-224, with timm's keys."""
    with safe_open(checkpoint_path, "pt") as checkpoint:

        def read_tensor(name: str) -> Tensor:
            return checkpoint.get_tensor(f"vision_model.{name}")

        state = {
            "pos_embed": read_tensor("embeddings.position_embedding.weight")[None],
            "attn_pool.latent": read_tensor("head.probe"),
        }
        for suffix in ("weight", "bias"):
            for name, published_name in LAYER_NAMES.items():
                state[f"{name}.{suffix}"] = read_tensor(f"{published_name}.{suffix}")
            pooling_projection = read_tensor(f"head.attention.in_proj_{suffix}")
            state[f"attn_pool.q.{suffix}"] = pooling_projection[:FEATURE_SIZE]
            state[f"attn_pool.kv.{suffix}"] = pooling_projection[FEATURE_SIZE:]
            for index in range(BLOCK_COUNT):
                block = f"encoder.layers.{index}"
                for name, published_name in BLOCK_LAYER_NAMES.items():
                    state[f"blocks.{index}.{name}.{suffix}"] = read_tensor(f"{block}.{published_name}.{suffix}")
                projections = [read_tensor(f"{block}.self_attn.{role}_proj.{suffix}") for role in "qkv"]
                state[f"blocks.{index}.attn.qkv.{suffix}"] = torch.cat(projections)
    return state


class AdaptedLinear(Fusable):
    """A linear layer with a frozen weight and a trainable low-rank update (LoRA; Hu et al., 2021)."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.base.weight.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(ADAPTER_RANK, base.in_features) * base.in_features**-0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, ADAPTER_RANK))

    def forward(self, features: Tensor) -> Tensor:
        return self.base(features) + features @ self.down.T @ self.up.T

    def create_fused_layer(self) -> nn.Linear:
        merged = copy.deepcopy(self.base)
        merged.weight.data += self.up.data @ self.down.data
        return merged


class SiglipNet(BaseEmbedder):
    """The encoder, a batch norm without affine parameters, and a PCA projection."""

    projection: Tensor
    input_scale: Tensor
    input_offset: Tensor

    def __init__(
        self, published_state: dict[str, Tensor] | None = None, input_size: tuple[int, int] = INPUT_SIZE
    ) -> None:
        """`published_state` comes from `read_published_state`. Without it, the encoder is uninitialized."""
        super().__init__()
        encoder = timm.create_model("vit_base_patch16_siglip_224", act_layer="gelu_tanh", weight_init="skip")
        self.encoder = cast(VisionTransformer, encoder)
        if published_state:
            self.encoder.load_state_dict(published_state)
        self.encoder.set_input_size(img_size=input_size)
        self.neck = nn.BatchNorm1d(FEATURE_SIZE, affine=False)
        self.register_buffer("projection", torch.eye(FEATURE_SIZE, EMBEDDING_SIZE))
        # Embedders get ImageNet-normalized input, and SigLIP expects [-1, 1].
        self.register_buffer("input_scale", 2 * torch.tensor(IMAGENET_DEFAULT_STD)[:, None, None], persistent=False)
        self.register_buffer(
            "input_offset", 2 * torch.tensor(IMAGENET_DEFAULT_MEAN)[:, None, None] - 1, persistent=False
        )
        self.sizes = [EMBEDDING_SIZE]

    def extract_features(self, images: Tensor) -> Tensor:
        """(n, 3, *input_size) -> (n, FEATURE_SIZE), standardized but not yet projected."""
        return self.neck(self.encoder(images * self.input_scale + self.input_offset).float())

    def forward_parts(self, images: Tensor) -> list[Tensor]:
        return [self.extract_features(images) @ self.projection]

    def get_adapter_state(self) -> dict[str, Tensor]:
        """Return every tensor that differs from the published encoder."""
        return {name: tensor for name, tensor in self.state_dict().items() if not _is_frozen(name)}

    def add_adapters(self) -> None:
        """Freeze the large matrices and give each a low-rank update, which `fuse_layers` merges again."""
        self.encoder.patch_embed.requires_grad_(False)
        for name, layer in list(self.encoder.named_modules()):
            if isinstance(layer, nn.Linear):
                self.encoder.set_submodule(name, AdaptedLinear(layer))


def _is_frozen(tensor_name: str) -> bool:
    return tensor_name.endswith(".base.weight") or tensor_name.startswith("encoder.patch_embed.")
