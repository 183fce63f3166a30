"""Run an ONNX model with ONNX Runtime, which is imported on first use."""

import numpy as np

from runtime.common.types import FloatArray, Image
from runtime.device import Device
from runtime.model_card import Shape
from runtime.model_files import Weights
from runtime.model_spec import ModelSpec
from runtime.process_setup import configure_environment

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"


class OnnxRuntimeBackend:
    """Implements `Backend` on the execution provider `provider`, CPU_PROVIDER or CUDA_PROVIDER."""

    num_streams = 1
    tensor_runner = None

    def __init__(self, spec: ModelSpec, weights: Weights, provider: str) -> None:
        configure_environment()
        import onnxruntime

        self._session = onnxruntime.InferenceSession(weights.path, providers=[provider])
        if provider not in self._session.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start its {provider}")
        self._spec = spec.apply_card(weights.card)
        self._input = self._session.get_inputs()[0]
        self.input_shape: Shape = tuple(size if isinstance(size, int) else None for size in self._input.shape)
        self.device: Device = "cuda" if provider == CUDA_PROVIDER else "cpu"
        self.label = f"{self.device} (ONNX Runtime)"

    def run(self, images: Image) -> FloatArray:
        outputs = self._session.run(None, {self._input.name: self._spec.normalize_images(images)})
        return np.asarray(outputs[0], np.float32)
