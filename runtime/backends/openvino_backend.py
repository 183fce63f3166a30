"""Run an ONNX model on the CPU with OpenVINO, which is imported on first use."""

import io
import queue
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from runtime.backends.base import DEFAULT_THREAD_CONFIG, ThreadConfig
from runtime.backends.compilation_cache import read_compiled_model, write_compiled_model
from runtime.common.errors import UserError
from runtime.common.types import FloatArray, Image
from runtime.device import Device
from runtime.model_card import Shape
from runtime.model_files import Weights, compute_checksum
from runtime.model_registry import WEIGHTS_DIRECTORY
from runtime.model_spec import ModelSpec
from runtime.process_setup import configure_environment

RUNS_BEFORE_STATIC_COMPILE = 300
MAX_STATIC_SHAPES = 8


class OpenVinoBackend:
    """Implements `Backend`. Input normalization is compiled into the model."""

    device: Device = "cpu"
    tensor_runner = None

    def __init__(self, spec: ModelSpec, weights: Weights, thread_config: ThreadConfig = DEFAULT_THREAD_CONFIG) -> None:
        configure_environment()
        import openvino

        config: dict[str, Any] = {
            "ENABLE_CPU_PINNING": False,
            "NUM_STREAMS": thread_config.num_streams,
            "INFERENCE_NUM_THREADS": thread_config.num_threads,
        }
        if not weights.card.supports_fp16:  # By default, OpenVINO computes in 16-bit floats if the CPU has them.
            config["INFERENCE_PRECISION_HINT"] = "f32"
        self._config = config
        self._core = openvino.Core()
        self._spec = spec.apply_card(weights.card)
        # Only bundled models are cached: they are few, and keep no tensors in external files that the key would miss.
        self._cache_key = self._build_cache_key(weights.path) if weights.path.parent == WEIGHTS_DIRECTORY else None
        try:
            self._model = self._core.read_model(weights.path)
            dimensions = self._model.input().partial_shape
            self.input_shape: Shape = tuple(size.get_length() if size.is_static else None for size in dimensions)
            compiled_model = self._load_compiled_model()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise UserError(
                f"{weights.path} is not an ONNX model with a single image input that this CPU can run: {cause}"
            ) from None

        precision = compiled_model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if any(operation.get_type_name() == "FakeQuantize" for operation in self._model.get_ops()):
            precision = f"int8 and {precision}"
        self.label = f"cpu (OpenVINO, {precision})"
        self.num_streams = thread_config.num_streams
        self._dynamic_requests = self._create_request_pool(compiled_model)
        self._static_requests: dict[tuple[int, ...], queue.Queue[Any]] = {}
        self._run_counts = Counter[tuple[int, ...]]()
        self._lock = threading.Lock()

    def run(self, images: Image) -> FloatArray:
        request_pool = self._select_request_pool(images.shape)
        request = request_pool.get()
        try:
            return np.asarray(request.infer(images, share_inputs=True)[0], np.float32)
        finally:
            request_pool.put(request)

    def _build_cache_key(self, model_path: Path) -> str:
        """Describe every input of a compilation but the shape. This module's checksum stands for the preprocessing."""
        import openvino

        checksums = [compute_checksum(path) for path in (model_path, Path(__file__))]
        processor = [self._core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
        instruction_sets = np.show_config(mode="dicts").get("SIMD Extensions")
        options = (self._spec.mean, self._spec.std, self._config)
        return repr((checksums, openvino.get_version(), processor, instruction_sets, options))

    def _load_compiled_model(self, static_shape: tuple[int, ...] | None = None) -> Any:
        """Import the compiled model from the cache, or else compile it. `static_shape` is that of an NHWC batch."""
        if self._cache_key is None:
            return self._compile_model(static_shape)
        cache_key = f"{self._cache_key} {static_shape}"
        if content := read_compiled_model(cache_key):
            return self._core.import_model(io.BytesIO(content), "CPU", self._config)
        compiled_model = self._compile_model(static_shape)
        stream = io.BytesIO()
        compiled_model.export_model(stream)
        write_compiled_model(cache_key, stream.getvalue())
        return compiled_model

    def _compile_model(self, static_shape: tuple[int, ...] | None) -> Any:
        model = _add_preprocessing(self._model.clone(), self._spec)
        if static_shape:
            model.reshape(list(static_shape))
        return self._core.compile_model(model, "CPU", self._config)

    def _create_request_pool(self, compiled_model: Any) -> queue.Queue[Any]:
        request_pool: queue.Queue[Any] = queue.LifoQueue()
        for _ in range(self.num_streams):
            request_pool.put(compiled_model.create_infer_request())
        return request_pool

    def _select_request_pool(self, shape: tuple[int, ...]) -> queue.Queue[Any]:
        """Compile a frequent `shape` statically, which makes the detector about 20% faster on a camera's frames."""
        with self._lock:
            self._run_counts[shape] += 1  # Sides are multiples of 32, so the counter stays small.
            is_frequent = self._run_counts[shape] == RUNS_BEFORE_STATIC_COMPILE
        has_dynamic_height = self.input_shape[2] is None
        if is_frequent and has_dynamic_height and len(self._static_requests) < MAX_STATIC_SHAPES:
            self._static_requests[shape] = self._create_request_pool(self._load_compiled_model(shape))
        return self._static_requests.get(shape, self._dynamic_requests)


def _add_preprocessing(model: Any, spec: ModelSpec) -> Any:
    """Return `model` with an input of uint8 NHWC images, which it normalizes by the mean and std of `spec`."""
    import openvino
    from openvino.preprocess import PrePostProcessor

    processor = PrePostProcessor(model)
    processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    processor.input().preprocess().convert_element_type(openvino.Type.f32)
    processor.input().preprocess().mean(list(spec.mean)).scale(list(spec.std))
    return processor.build()
