"""Optimizers and the learning rate schedule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from runtime.training.config import Recipe
from runtime.training.layers import ZeroInitConv2d

MOMENTUM = 0.9
EPSILON = 1e-12
NEWTON_SCHULZ_STEPS = 5
ADAMW_WEIGHT_DECAY = 0.01
LINEAR_DECAY_FRACTION = 0.8  # the final fraction of a run without milestones
MILESTONE_FACTOR = 0.1


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move all singular values toward 1, by Newton-Schulz iteration with Muon's published coefficients."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    estimate = matrix / (matrix.norm() + EPSILON)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = estimate @ estimate.T
        estimate = 3.4445 * estimate + (-4.775 * gram + 2.0315 * gram @ gram) @ estimate
    return estimate


class Muon(torch.optim.Optimizer):
    """Each step moves a kernel by the fraction `lr` of its norm, and then restores that norm.

    torch.optim.Muon accepts only matrices, and does not preserve their norm.
    """

    def __init__(self, kernels: Iterable[Tensor], lr: float) -> None:
        super().__init__(kernels, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for kernel in group["params"]:
                state = self.state[kernel]
                if not state:
                    state["momentum"] = torch.zeros_like(kernel)
                momentum = state["momentum"].mul_(MOMENTUM).add_(kernel.grad)
                nesterov_gradient = kernel.grad.add(momentum, alpha=MOMENTUM)
                update = orthogonalize_matrix(nesterov_gradient.flatten(1)).float()
                original_norm = kernel.norm()
                step_size = group["lr"] * original_norm / (update.norm() + EPSILON)
                kernel.sub_(update.reshape_as(kernel) * step_size)
                kernel.mul_(original_norm / kernel.norm())


def select_muon_kernels(model: nn.Module) -> list[Tensor]:
    """Return the kernels of the dense, bias-free convolutions, except those that are initialized to zero."""
    return [
        layer.weight
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
        and not isinstance(layer, ZeroInitConv2d)
        and layer.bias is None
        and layer.groups == 1
    ]


def create_optimizers(model: nn.Module, recipe: Recipe) -> dict[str, tuple[torch.optim.Optimizer, float]]:
    """Return each optimizer with its base learning rate, by the name under which state.pt stores it."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(parameters, momentum=MOMENTUM, weight_decay=recipe.weight_decay)
        return {"sgd": (sgd, recipe.learning_rate)}
    if recipe.optimizer == "adam":
        adam = torch.optim.Adam(parameters, weight_decay=recipe.weight_decay, fused=True)
        return {"adam": (adam, recipe.learning_rate)}
    kernels = [kernel for kernel in select_muon_kernels(model) if kernel.requires_grad]
    other_parameters = [parameter for parameter in parameters if all(parameter is not kernel for kernel in kernels)]
    muon = Muon(kernels, recipe.muon_learning_rate)
    adamw = torch.optim.AdamW(other_parameters, weight_decay=ADAMW_WEIGHT_DECAY, fused=True)
    return {"muon": (muon, recipe.muon_learning_rate), "adamw": (adamw, recipe.adamw_learning_rate)}


def compute_lr_factor(step: int, recipe: Recipe) -> float:
    """Return the factor of the base learning rates at the zero-based `step`.

    After a linear warm-up, it drops at each of `recipe.lr_milestones`. Without milestones, it is constant and then
    decays linearly to zero.
    """
    progress = step / recipe.steps
    if recipe.lr_milestones:
        decay_factor = MILESTONE_FACTOR ** sum(progress >= milestone for milestone in recipe.lr_milestones)
    else:
        decay_factor = min(1, (1 - progress) / LINEAR_DECAY_FRACTION)
    warmup_factor = (step + 1) / max(1, recipe.warmup_steps)
    return min(warmup_factor, decay_factor)
