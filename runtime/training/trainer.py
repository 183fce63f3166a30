"""The resumable training loop of both networks."""

import copy
import logging
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from runtime.common.atomic_write import write_atomically
from runtime.common.errors import UserError
from runtime.common.progress import show_progress
from runtime.common.types import Image
from runtime.training.config import Recipe
from runtime.training.metrics_logger import MetricsLogger
from runtime.training.optimizers import compute_lr_factor, create_optimizers

log = logging.getLogger(__name__)
Model = TypeVar("Model", bound=nn.Module)
Batch = TypeVar("Batch")

SAVE_INTERVAL_SECONDS = 60
EMA_DECAY = 0.995
LOSS_POINT_COUNT = 200
INT8_BATCH_COUNT = 40
INT8_BATCH_SIZE = 4


def create_autocast(device: str) -> torch.autocast:
    """Use bfloat16 if the hardware has it, since emulation is slower than float32. Older GPUs use float16."""
    if device == "cuda":
        return torch.autocast(device, torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16)
    return torch.autocast(device, torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())


def freeze_modules(network: nn.Module, module_names: list[str]) -> None:
    """Disable the gradients of the submodules with these dotted names."""
    for module_name in module_names:
        try:
            network.get_submodule(module_name).requires_grad_(False)
        except AttributeError:
            child_names = ", ".join(name for name, _ in network.named_children())
            raise UserError(f"frozen: the network has no module '{module_name}'; it has {child_names}") from None


def train_model(
    model: Model,
    sample_batch: Callable[[np.random.Generator], Batch],
    compute_loss: Callable[[Batch], Tensor],
    validate: Callable[[Model, int], dict[str, float]],
    recipe: Recipe,
    device: str,
) -> Model:
    """Train `model`, and return the exponential moving average (EMA) of its weights.

    If `recipe.output_directory` holds a saved state, training resumes from it.

    Args:
        model: The model to train, in place.
        sample_batch: Returns a batch. Its generator is seeded by the step, so resuming does not change the result.
        compute_loss: Returns the scalar loss of `model` on a batch.
        validate: Receives the EMA model and the number of completed steps, and returns metrics to plot. It is called
            `recipe.validation_count` times, the last time after the last step.
        recipe: The schedule and the optimizer's settings.
        device: "cpu" or "cuda".
    """
    log.info("Training on %s", device)
    model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    batch_norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    ema_model = copy.deepcopy(model).eval()
    optimizers = create_optimizers(model, recipe)
    scaler = torch.GradScaler(device, enabled=create_autocast(device).fast_dtype == torch.float16)

    recipe.output_directory.mkdir(parents=True, exist_ok=True)
    metrics_logger = MetricsLogger(recipe.output_directory)
    state_path = recipe.output_directory / "state.pt"
    components: dict[str, Any] = {"model": model, "average": ema_model}  # by their keys in state.pt
    components |= {name: optimizer for name, (optimizer, _) in optimizers.items()}
    first_step = _load_state(state_path, components, device) if state_path.exists() else 0

    ema_tensors = _list_float_tensors(ema_model)
    model_tensors = _list_float_tensors(model)
    freeze_bn_step = (1 - recipe.freeze_bn_fraction) * recipe.steps
    last_save_time = time.monotonic()
    recent_losses: list[float] = []
    batches = _prefetch_batches(sample_batch, recipe.seed, range(first_step, recipe.steps))
    with show_progress("Training", recipe.steps, first_step) as advance_progress, closing(batches):
        for step, batch in enumerate(batches, first_step):
            for batch_norm in batch_norms:
                batch_norm.train(batch_norm.weight.requires_grad and step < freeze_bn_step)
            loss = compute_loss(batch)
            loss_value = loss.item()
            if not np.isfinite(loss_value):
                raise UserError(f"the loss is {loss_value} at step {step}; lower the learning rates")
            recent_losses.append(loss_value)

            model.zero_grad()
            scaler.scale(loss).backward()
            for optimizer, base_learning_rate in optimizers.values():
                optimizer.param_groups[0]["lr"] = base_learning_rate * compute_lr_factor(step, recipe)
                with create_autocast(device):
                    scaler.step(optimizer)
            scaler.update()
            ema_decay = min(EMA_DECAY, step / (step + 10))
            torch._foreach_lerp_(ema_tensors, model_tensors, 1 - ema_decay)
            advance_progress(note=f"loss {np.mean(recent_losses):.3f}")

            completed_steps = step + 1
            is_validation_step = _is_interval_end(completed_steps, recipe.steps, recipe.validation_count)
            if is_validation_step or _is_interval_end(completed_steps, recipe.steps, LOSS_POINT_COUNT):
                metrics_logger.log_loss(completed_steps, float(np.mean(recent_losses)))
                recent_losses = []
            if is_validation_step or time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                _save_state(state_path, components, completed_steps)
                last_save_time = time.monotonic()
            if is_validation_step and completed_steps < recipe.steps:
                metrics_logger.log_validation(completed_steps, validate(ema_model, completed_steps))
    completed_steps = max(first_step, recipe.steps)
    metrics_logger.log_validation(completed_steps, validate(ema_model, completed_steps))
    return ema_model


def sample_int8_batches(
    sample_batch: Callable[[np.random.Generator], tuple[Image, object]], step: int, recipe: Recipe
) -> list[Image]:
    """Return small calibration batches if `recipe.int8` is set and `step` is the last, or else an empty list."""
    if not recipe.int8 or step < recipe.steps:
        return []
    calibration_batches = []
    for seed in range(INT8_BATCH_COUNT):
        images, _ = sample_batch(np.random.default_rng(seed))
        calibration_batches.append(images[:INT8_BATCH_SIZE])
    return calibration_batches


def _list_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def _is_interval_end(completed_steps: int, total_steps: int, interval_count: int) -> bool:
    """Return whether the step just completed is the last of any of `interval_count` equal intervals of the run."""
    return completed_steps * interval_count // total_steps > (completed_steps - 1) * interval_count // total_steps


def _save_state(path: Path, components: dict[str, Any], completed_steps: int) -> None:
    state = {"step": completed_steps} | {name: component.state_dict() for name, component in components.items()}
    with write_atomically(path) as file:
        torch.save(state, file)


def _load_state(path: Path, components: dict[str, Any], device: str) -> int:
    """Restore `components` from `path`, and return the number of completed steps."""
    try:
        state = torch.load(path, map_location=device, weights_only=True)
        for name, component in components.items():
            component.load_state_dict(state[name])
    except (RuntimeError, ValueError, KeyError) as error:
        raise UserError(f"{path} is not a run of this recipe; delete it or choose another `out`") from error
    log.info("Resuming at step %d", state["step"])
    return int(state["step"])


def _prefetch_batches(
    sample_batch: Callable[[np.random.Generator], Batch], seed: int, steps: range
) -> Generator[Batch, None, None]:
    """Yield the batch of each step. A thread pool samples them in advance, so that a GPU does not wait."""
    worker_count = torch.get_num_threads()
    pending_batches: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(worker_count) as executor:
        for step in steps:
            pending_batches.append(executor.submit(sample_batch, np.random.default_rng([seed, step])))
            if len(pending_batches) > worker_count:
                yield pending_batches.popleft().result()
        for future in pending_batches:
            yield future.result()
