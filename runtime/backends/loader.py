"""Load a model on the back end that suits its file format and the device."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runtime.backends.acceleration import record_fallback, record_method, summarize_error
from runtime.backends.base import DEFAULT_THREAD_CONFIG, Backend, ThreadConfig
from runtime.backends.cuda_driver import is_driver_installed
from runtime.backends.onnxruntime_backend import CPU_PROVIDER, CUDA_PROVIDER, OnnxRuntimeBackend
from runtime.backends.openvino_backend import OpenVinoBackend
from runtime.backends.self_test import check_outputs_match, draw_sample_image
from runtime.backends.torch_backend import TorchBackend
from runtime.common.errors import UserError
from runtime.device import DeviceChoice, choose_device, find_cuda_problem
from runtime.model_files import Weights
from runtime.model_resolver import find_weights
from runtime.model_spec import ModelSpec

log = logging.getLogger(__name__)

SAMPLE_SIDE = 192  # of the self-test's images, where the network accepts any size
SELF_TEST_RUNS = 4  # enough for the last run to replay a CUDA graph


@dataclass(frozen=True)
class FormatBackends:
    """The factories of the back ends that run a file format."""

    cpu: Callable[[ModelSpec, Weights, ThreadConfig], Backend]
    gpu_candidates: dict[str, Callable[[ModelSpec, Weights], Backend]]  # by display name, fastest first
    self_test_reference: Callable[[ModelSpec, Weights], Backend]  # computes the output that a candidate must match


BACKENDS_BY_SUFFIX = {
    ".safetensors": FormatBackends(
        cpu=lambda spec, weights, _: TorchBackend(spec, weights, "cpu", use_fp16=False),
        gpu_candidates={
            "PyTorch in float16": lambda spec, weights: TorchBackend(spec, weights, "cuda", use_fp16=True),
            "PyTorch in float32": lambda spec, weights: TorchBackend(spec, weights, "cuda", use_fp16=False),
        },
        self_test_reference=lambda spec, weights: TorchBackend(spec, weights, "cpu", use_fp16=False),
    ),
    ".onnx": FormatBackends(
        cpu=OpenVinoBackend,
        gpu_candidates={"onnxruntime-gpu": lambda spec, weights: OnnxRuntimeBackend(spec, weights, CUDA_PROVIDER)},
        self_test_reference=lambda spec, weights: OnnxRuntimeBackend(spec, weights, CPU_PROVIDER),
    ),
}


def load_backend(
    spec: ModelSpec, model: str, device_choice: DeviceChoice, thread_config: ThreadConfig = DEFAULT_THREAD_CONFIG
) -> tuple[Backend, Weights]:
    """Load `model`, a name or a path, on the fastest back end that passes the self-test.

    If no GPU back end passes, `device_choice` "auto" falls back to the CPU, and "cuda" raises UserError.
    """
    backend: Backend | None = None
    failure_reasons: list[str] = []
    if choose_device(device_choice) == "cuda":
        weights = find_weights(spec, model, ".safetensors")
        backend, failure_reasons = _load_gpu_backend(spec, weights)
        if backend is None and device_choice == "cuda":
            raise UserError(f"the {spec.task} model {weights.path} cannot run on cuda: {'; '.join(failure_reasons)}")
    elif device_choice == "auto" and is_driver_installed():
        failure_reasons = [find_cuda_problem()]
    if backend is None:
        weights = find_weights(spec, model, ".onnx")
        backend = BACKENDS_BY_SUFFIX[weights.path.suffix].cpu(spec, weights, thread_config)
    if failure_reasons:
        record_fallback(spec.task, backend.label, "; ".join(failure_reasons))
    else:
        record_method(spec.task, backend.label)
    log.info("The %s model %s runs on %s", spec.task, weights.name, backend.label)
    return backend, weights


def _load_gpu_backend(spec: ModelSpec, weights: Weights) -> tuple[Backend | None, list[str]]:
    """Return the first GPU back end that matches the CPU, if any, and why each earlier candidate was rejected."""
    factories = BACKENDS_BY_SUFFIX[weights.path.suffix]
    failure_reasons = []
    for name, create_backend in factories.gpu_candidates.items():
        try:
            backend = create_backend(spec, weights)
            _run_self_test(backend, factories.self_test_reference(spec, weights))
        except Exception as error:  # The CUDA errors of PyTorch and ONNX Runtime share no base class.
            failure_reasons.append(f"{name} failed: {summarize_error(error)}")
        else:
            return backend, failure_reasons
    return None, failure_reasons


def _run_self_test(backend: Backend, reference: Backend) -> None:
    """Raise SelfTestError unless `backend` and `reference` give matching outputs for the built-in sample."""
    batch_size, _, height, width = backend.input_shape
    images = np.stack(
        [draw_sample_image(width or SAMPLE_SIDE, height or SAMPLE_SIDE, seed) for seed in range(batch_size or 1)]
    )
    expected = reference.run(images)
    for _ in range(SELF_TEST_RUNS):
        check_outputs_match(backend.run(images), expected)
