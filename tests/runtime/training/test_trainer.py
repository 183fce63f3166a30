"""The training loop and its optimizers."""

from pathlib import Path

import pytest
import torch
from torch import nn

from reid.models.layers import ResidualAttention
from runtime.common.errors import UserError
from runtime.training import trainer
from runtime.training.config import Recipe
from runtime.training.layers import Conv, MultiscaleAttention
from runtime.training.optimizers import select_muon_kernels


def train_autoencoder(output_directory, interrupt_after_steps=None):
    """Train a small network for 40 steps. Return its EMA state and the losses that this call computed."""
    torch.manual_seed(0)
    model = nn.Sequential(Conv(3, 8, 3), nn.Conv2d(8, 3, 1))
    losses = []

    def sample_batch(generator):
        return torch.from_numpy(generator.normal(size=(4, 3, 8, 8))).float()

    def compute_loss(batch):
        if len(losses) == interrupt_after_steps:
            raise KeyboardInterrupt
        losses.append((model(batch) - batch).square().mean())
        return losses[-1]

    recipe = Recipe(
        output_directory=Path(output_directory),
        steps=40,
        muon_learning_rate=0.1,
        adamw_learning_rate=0.05,
        warmup_steps=2,
        validation_count=2,
    )
    ema_model = trainer.train_model(model, sample_batch, compute_loss, lambda *_: {}, recipe, "cpu")
    return ema_model.state_dict(), losses


def test_resumed_run_equals_uninterrupted_run(monkeypatch):
    expected_state, losses = train_autoencoder("uninterrupted")
    assert losses[-1] < losses[0] / 2
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            train_autoencoder("interrupted", interrupt_after_steps=15)
    resumed_state, losses = train_autoencoder("interrupted")
    assert len(losses) == 25
    torch.testing.assert_close(resumed_state, expected_state, rtol=0, atol=0)


def test_freezing_an_unknown_module_lists_the_valid_names():
    with pytest.raises(UserError, match="no module 'stem'; it has reduce, scales"):
        trainer.freeze_modules(MultiscaleAttention(16), ["stem"])


@pytest.mark.parametrize("layer_type", [MultiscaleAttention, ResidualAttention])
def test_muon_excludes_zero_initialized_kernels(layer_type):
    layer = layer_type(64)
    kernels = select_muon_kernels(layer)
    assert not layer.expand.weight.any()
    assert kernels
    assert all(kernel.any() for kernel in kernels)
