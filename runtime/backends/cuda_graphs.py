"""Run a PyTorch network on tensors that stay on its device, replaying CUDA graphs for recurring input shapes."""

import threading
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from runtime.backends.acceleration import record_fallback, record_method, summarize_error
from runtime.backends.self_test import check_outputs_match
from runtime.device import Device
from runtime.model_spec import ModelSpec
from runtime.training.layers import fuse_layers

RUNS_BEFORE_CAPTURE = 3
MAX_GRAPHS = 32
GRAPH_METHOD = "cuda (graph replay)"
EAGER_METHOD = "cuda (eager launches)"


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Tensor

    def replay_graph(self, images: Tensor) -> Tensor:
        self.inputs[: len(images)] = images
        self.graph.replay()
        return self.outputs[: len(images)].clone()


class CudaGraphRunner:
    """On CUDA, a recurring input shape is captured as a graph, because kernel launches dominate the run time."""

    # All instances share a lock: starting a capture and emptying the allocator's cache both synchronize the device,
    # which invalidates a capture in another thread. Kernels run asynchronously, so only their launches are serialized.
    _lock = threading.Lock()

    def __init__(self, spec: ModelSpec, network: nn.Module, device: Device, use_fp16: bool) -> None:
        network = fuse_layers(network)
        self._network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for layer in self._network.modules():
            if use_fp16 and isinstance(layer, nn.Conv2d):
                layer.half()  # Otherwise autocast converts the weights at every call.
        self._mean, self._std = torch.tensor([spec.mean, spec.std], device=device)[..., None, None]
        self._device = device
        self._use_fp16 = use_fp16
        self._task = spec.task
        self._graph_stage = f"{spec.task}_graphs"
        self._uses_graphs = device == "cuda"
        self._graphs: dict[tuple[int, ...], _CapturedGraph] = {}
        self._run_counts = Counter[tuple[int, ...]]()
        self._max_batch_sizes: dict[tuple[int, ...], int] = {}  # by image shape, once a batch has run out of memory
        # The allocator reuses memory only within a stream, so all captures use the same stream.
        self._capture_stream = torch.cuda.Stream() if self._uses_graphs else None

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> Tensor:
        """Run RGB levels (0 to 255) of shape (n, 3, height, width). A batch that exhausts GPU memory is split."""
        image_shape = tuple(images.shape[1:])
        with self._lock:
            while True:
                batch_size = min(len(images), self._max_batch_sizes.get(image_shape, len(images)))
                try:
                    outputs = [self._run_batch(batch) for batch in images.split(batch_size)]
                    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
                except torch.OutOfMemoryError:
                    if batch_size == 1 and not self._graphs:
                        raise
                self._reduce_memory_use(image_shape, batch_size)

    def _reduce_memory_use(self, image_shape: tuple[int, ...], failed_batch_size: int) -> None:
        batch_size = max(1, _round_up_to_power_of_two(failed_batch_size) // 2)
        self._max_batch_sizes[image_shape] = batch_size
        reason = f"out of memory on a batch of {failed_batch_size} images of shape {image_shape}"
        record_fallback(f"{self._task}_batches", f"{self._device} (batch size {batch_size})", reason)
        self._graphs.clear()  # frees their memory pool; smaller graphs are captured again
        self._run_counts.clear()
        torch.cuda.empty_cache()

    def _run_batch(self, images: Tensor) -> Tensor:
        if self._device != "cuda":
            return self._forward(images)
        # Padding the batch keeps the shapes few: each costs a graph and a set of cuDNN plans.
        shape = (_round_up_to_power_of_two(len(images)), *images.shape[1:])
        if captured := self._graphs.get(shape):
            return captured.replay_graph(images)
        inputs = torch.zeros(shape, device=self._device).contiguous(memory_format=torch.channels_last)
        inputs[: len(images)] = images
        outputs = self._forward(inputs)
        self._run_counts[shape] += 1
        if self._uses_graphs and self._run_counts[shape] == RUNS_BEFORE_CAPTURE and len(self._graphs) < MAX_GRAPHS:
            self._add_graph(inputs, outputs)
        return outputs[: len(images)]

    def _forward(self, images: Tensor) -> Tensor:
        with torch.autocast(self._device, torch.float16, self._use_fp16, cache_enabled=False):
            normalized = ((images - self._mean) / self._std).contiguous(memory_format=torch.channels_last)
            return self._network(normalized).float()

    def _add_graph(self, inputs: Tensor, eager_outputs: Tensor) -> None:
        """Capture a graph for the shape of `inputs`, and keep it if its replay reproduces `eager_outputs`."""
        try:
            captured = self._capture_graph(inputs)
            captured.graph.replay()
            check_outputs_match(captured.outputs.cpu().numpy(), eager_outputs.cpu().numpy())
        except RuntimeError as error:
            self._uses_graphs = False
            record_fallback(self._graph_stage, EAGER_METHOD, summarize_error(error))
            return
        self._graphs[tuple(inputs.shape)] = captured
        record_method(self._graph_stage, GRAPH_METHOD)

    def _capture_graph(self, inputs: Tensor) -> _CapturedGraph:
        stream = self._capture_stream
        assert stream is not None
        graph = torch.cuda.CUDAGraph()
        # Graphs may share memory, since they never run concurrently and each result is copied immediately.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # torch.cuda.graph does not restore the current stream after a failed capture, so this block does.
            with torch.cuda.stream(stream):
                self._forward(inputs)  # allocates this stream's cuBLAS workspace outside the capture
                # "relaxed" allows cuMemFree, which the garbage collector may call here for a decoded frame.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="relaxed"):
                    outputs = self._forward(inputs)
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        return _CapturedGraph(graph, inputs, outputs)


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
