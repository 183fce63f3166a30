"""Train yolov7-nano against a time limit. On a GPU, each step is replayed as a CUDA graph.

Kernel launches dominate an eager step of this network. Unlike a run of `train_model`, a run cannot be resumed.
"""

import copy
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from detector.models.yolov7 import Yolo
from detector.training.losses import compute_aligned_loss
from runtime.common.errors import UserError
from runtime.common.types import FloatArray, Image
from runtime.training.config import Recipe
from runtime.training.metrics_logger import MetricsLogger
from runtime.training.optimizers import compute_lr_factor, create_optimizers
from runtime.training.trainer import EMA_DECAY, create_autocast

log = logging.getLogger(__name__)

EAGER_STEP_COUNT = 3  # for each graph, so that libraries and optimizers allocate their state before capture
STEPS_BETWEEN_SYNCS = 10
LOSS_POINT_COUNT = 25


class TrainingStep:
    """The forward pass, backward pass and optimizer update of one batch, with no host synchronization."""

    def __init__(self, network: Yolo, recipe: Recipe, device: str, cuda_graphs: bool) -> None:
        self._network = network
        self._device = device
        self._cuda_graphs = cuda_graphs and device == "cuda"
        self._optimizers = list(create_optimizers(network, recipe).values())
        self._norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
        self._step_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Tensor]] = {}
        for optimizer, learning_rate in self._optimizers:
            # A graph would keep a Python float as a constant.
            optimizer.param_groups[0].update(
                lr=torch.tensor(learning_rate, device=device), capturable=self._cuda_graphs
            )

    def __call__(self, images: Image, boxes: FloatArray, lr_factor: float, update_norms: bool) -> Tensor:
        """Train on `images` (NHWC, uint8) and padded `boxes` and return the loss. `lr_factor` scales the rates."""
        for optimizer, learning_rate in self._optimizers:
            optimizer.param_groups[0]["lr"].fill_(learning_rate * lr_factor)
        inputs = [torch.from_numpy(images), torch.from_numpy(boxes)]
        if self._device == "cuda":
            inputs = [tensor.pin_memory().to("cuda", non_blocking=True) for tensor in inputs]
        key = images.shape, update_norms
        self._step_counts[key] += 1
        if not self._cuda_graphs or self._step_counts[key] <= EAGER_STEP_COUNT:
            return self._run_eagerly(inputs[0], inputs[1], update_norms)
        if key not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            self._network.zero_grad()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                loss = self._run_eagerly(inputs[0], inputs[1], update_norms)
            self._graphs[key] = graph, inputs[0], inputs[1], loss
        graph, static_images, static_boxes, loss = self._graphs[key]
        static_images.copy_(inputs[0])
        static_boxes.copy_(inputs[1])
        graph.replay()
        return loss.clone()

    def _run_eagerly(self, images: Tensor, boxes: Tensor, update_norms: bool) -> Tensor:
        for norm in self._norms:
            norm.train(update_norms and norm.weight.requires_grad)
        self._network.zero_grad()
        with create_autocast(self._device):
            maps = self._network.forward_maps(images.permute(0, 3, 1, 2) / 255)
        loss = compute_aligned_loss(maps, boxes)
        loss.backward()
        for optimizer, _ in self._optimizers:
            with create_autocast(self._device):
                optimizer.step()
        return loss.detach()


def train_with_time_limit(
    network: Yolo,
    batches: Iterator[tuple[Image, FloatArray]],
    validate: Callable[[Yolo, int], dict[str, float]],
    recipe: Recipe,
    device: str,
    max_seconds: float,
    cuda_graphs: bool = True,
) -> None:
    """Train for `recipe.steps` or `max_seconds`, whichever limit comes first. The learning rates follow that limit.

    `validate` is called `recipe.validation_count` times, with the EMA model and the position in the schedule, in
    steps. The last position is `recipe.steps`.
    """
    if create_autocast(device).fast_dtype == torch.float16:
        raise UserError("`max_seconds` needs a GPU with bfloat16; remove it to train in float16")
    start_time = time.monotonic()
    recipe.output_directory.mkdir(parents=True, exist_ok=True)
    metrics_logger = MetricsLogger(recipe.output_directory)
    # Graphs cannot be captured on the default stream.
    stream = torch.cuda.Stream() if device == "cuda" else None
    if stream is not None:
        torch.cuda.synchronize()
    with nullcontext() if stream is None else torch.cuda.stream(stream):
        network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        ema_model = copy.deepcopy(network).eval()
        ema_tensors = [tensor for tensor in ema_model.state_dict().values() if tensor.is_floating_point()]
        current_tensors = [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
        run_step = TrainingStep(network, recipe, device, cuda_graphs)
        losses: list[Tensor] = []
        progress = 0.0
        for step, (images, boxes) in enumerate(batches, 1):
            warmup_factor = min(1, step / max(1, recipe.warmup_steps))
            lr_factor = compute_lr_factor(int(progress * recipe.steps), recipe) * warmup_factor
            update_norms = progress < 1 - recipe.freeze_bn_fraction
            losses.append(run_step(images, boxes, lr_factor, update_norms))
            ema_decay = min(EMA_DECAY, step / (step + 10))
            torch._foreach_lerp_(ema_tensors, current_tensors, 1 - ema_decay)
            if stream is not None and step % STEPS_BETWEEN_SYNCS == 0:
                stream.synchronize()  # bounds the queued work, and with it the pinned memory

            previous_progress = progress
            progress = min(1, max(step / recipe.steps, (time.monotonic() - start_time) / max_seconds))
            is_validation_due = _crosses_interval(previous_progress, progress, recipe.validation_count)
            if is_validation_due or _crosses_interval(previous_progress, progress, LOSS_POINT_COUNT):
                mean_loss = torch.stack(losses).mean().item()
                losses.clear()
                if not math.isfinite(mean_loss):
                    raise UserError(f"the loss is {mean_loss} at step {step}; lower the learning rates")
                log.info("Step %d (%.0f%%): loss %.3f", step, 100 * progress, mean_loss)
                metrics_logger.log_loss(step, mean_loss)
            if is_validation_due:
                metrics_logger.log_validation(step, validate(ema_model, int(progress * recipe.steps)))
            if progress == 1:
                break


def _crosses_interval(previous_progress: float, progress: float, interval_count: int) -> bool:
    """Return whether a step ends in a later one of `interval_count` equal intervals of [0, 1] than it started in."""
    return int(progress * interval_count) > int(previous_progress * interval_count)
