"""Self-tests and fallbacks of the back ends, with the CPU simulating a faulty GPU."""

import numpy as np
import pytest

from detector.inference import Detector
from reid.inference import Embedder
from runtime.backends import loader
from runtime.backends.acceleration import list_stage_statuses
from runtime.backends.torch_backend import TorchBackend
from runtime.common.errors import UserError
from runtime.model_registry import DEFAULT_MODELS


def get_stage_status(stage):
    return next(status for status in list_stage_statuses() if status.stage == stage)


def simulate_gpu(monkeypatch, corrupt_output):
    """Make "cuda" back ends compute on the CPU, and pass their output through `corrupt_output(output, use_fp16)`."""

    class SimulatedGpuBackend(TorchBackend):
        def __init__(self, spec, weights, device, use_fp16):
            super().__init__(spec, weights, "cpu", False)
            self.label = f"{device} (PyTorch, {'f16' if use_fp16 else 'f32'})"

        def run(self, images):
            output = super().run(images)
            return corrupt_output(output, "f16" in self.label) if self.label.startswith("cuda") else output

    monkeypatch.setattr(loader, "choose_device", lambda _: "cuda")
    monkeypatch.setattr(loader, "TorchBackend", SimulatedGpuBackend)


def raise_cuda_error(*_arguments):
    raise RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")


def test_overflow_in_float16_falls_back_to_float32(monkeypatch):
    simulate_gpu(monkeypatch, lambda output, use_fp16: output * np.nan if use_fp16 else output)
    assert Detector(DEFAULT_MODELS["detector"], "cuda").backend.label == "cuda (PyTorch, f32)"
    assert "float16 failed: the output contains NaN" in get_stage_status("detector").fallback_reason


@pytest.mark.parametrize(
    ("corrupt_output", "reason"),
    [(raise_cuda_error, "no kernel image"), (lambda output, _: output + np.array([0, 0, 0, 0, 0.1]), "relative error")],
)
def test_faulty_gpu_is_a_fallback_under_auto_and_an_error_under_cuda(monkeypatch, caplog, corrupt_output, reason):
    simulate_gpu(monkeypatch, corrupt_output)
    assert Detector(DEFAULT_MODELS["detector"], "auto").backend.label.startswith("cpu (OpenVINO")
    assert reason in get_stage_status("detector").fallback_reason
    assert reason in caplog.text
    with pytest.raises(UserError, match=f"cannot run on cuda.*{reason}"):
        Detector(DEFAULT_MODELS["detector"], "cuda")


def test_wrong_embeddings_fail_the_self_test(monkeypatch):
    simulate_gpu(monkeypatch, lambda output, _: np.roll(output, 1, axis=1))
    with pytest.raises(UserError, match="relative error"):
        Embedder(DEFAULT_MODELS["reid"], "cuda")
