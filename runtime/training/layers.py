"""Layers that both networks use. Attribute names are tensor keys in stored weights, and must not change."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "ReLU": partial(nn.ReLU, inplace=True),
    "LeakyReLU": partial(nn.LeakyReLU, 0.1, inplace=True),
    "SiLU": partial(nn.SiLU, inplace=True),
    "Identity": nn.Identity,
}


class Fusable(nn.Module):
    """A layer that `fuse_layers` replaces for inference."""

    def create_fused_layer(self) -> nn.Module:
        """Return an equivalent but faster layer for inference."""
        raise NotImplementedError


def fuse_layers(network: nn.Module) -> nn.Module:
    """Switch `network` to evaluation mode, and replace its Fusable descendants in place."""
    for name, layer in network.eval().named_children():
        fused_layer = layer.create_fused_layer() if isinstance(layer, Fusable) else fuse_layers(layer)
        setattr(network, name, fused_layer)
    return network


class Conv(nn.Sequential, Fusable):
    """Convolution, batch norm and activation."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, activation: str = "ReLU"
    ) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
            nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03),
            ACTIVATIONS[activation](),
        )

    def create_fused_layer(self) -> nn.Sequential:
        convolution, batch_norm, activation = self
        return nn.Sequential(fuse_conv_bn_eval(convolution, batch_norm), activation)  # type: ignore[type-var, arg-type]


class ZeroInitConv2d(nn.Conv2d):
    """A bias-free 1x1 convolution that is initialized to zero, so that a new block does not change the output.

    Muon preserves a kernel's norm and could never update this kernel, so `select_muon_kernels` excludes it.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1, bias=False)
        nn.init.zeros_(self.weight)


class MultiscaleAttention(nn.Module):
    """MAS: a softmax over four kernel sizes weights the branches that are added to the input.

    From "A practical object detection-based multiscale attention strategy for person reidentification".
    The paper gives no sizes; here each branch has a quarter of the channels. A new block is the identity function.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        branch_channels = channels // 4
        group_count = max(1, branch_channels // 16)
        groups_by_kernel_size = {3: group_count, 5: group_count, 7: branch_channels, 9: branch_channels}
        self.reduce = Conv(channels, branch_channels)
        self.scales = nn.ModuleList(
            nn.Conv2d(branch_channels, branch_channels, size, padding=size // 2, groups=groups, bias=False)
            for size, groups in groups_by_kernel_size.items()
        )
        self.query = nn.Linear(channels, branch_channels)
        self.key = nn.Linear(branch_channels, branch_channels, bias=False)
        self.expand = ZeroInitConv2d(branch_channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        """Map (n, channels, height, width) to the same shape."""
        branch_count = len(self.scales)
        branch_channels = self.key.in_features
        reduced = self.reduce(features)
        # The branches stay concatenated throughout, because each operation has a fixed overhead in inference.
        branches = torch.cat([scale(reduced) for scale in self.scales], 1)
        query = self.query(features.mean((2, 3))) @ self.key.weight / math.sqrt(branch_channels)
        pooled_branches = branches.mean((2, 3)).reshape(-1, branch_count, branch_channels)
        attention_weights = (pooled_branches * query[:, None]).sum(2, keepdim=True).softmax(1)
        channel_weights = attention_weights.repeat(1, 1, branch_channels)
        channel_weights = channel_weights.reshape(-1, branch_count * branch_channels, 1, 1).to(branches.dtype)
        weighted_branches = branches * channel_weights
        # Repeating the kernel sums the branches and expands them in a single convolution.
        return features + functional.conv2d(weighted_branches, torch.cat([self.expand.weight] * branch_count, 1))
