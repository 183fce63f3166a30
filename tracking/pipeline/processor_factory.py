"""Choose between the CPU and the GPU frame processor."""

from runtime.backends.acceleration import record_fallback, record_method, summarize_error
from tracking.pipeline.cpu_processor import CpuFrameProcessor
from tracking.pipeline.frame_processor import FrameProcessor
from tracking.pipeline.model_bundle import ModelBundle


def create_frame_processor(models: ModelBundle) -> FrameProcessor:
    """Return the GPU processor if both networks accept CUDA tensors and its self-test passes."""
    backends = (models.detector.backend, models.embedder.backend)
    if not all(backend.device == "cuda" and backend.tensor_runner is not None for backend in backends):
        return CpuFrameProcessor(models)
    try:
        from tracking.pipeline.gpu_processor import GpuFrameProcessor  # imports torch

        processor = GpuFrameProcessor(models)
        processor.run_self_test()
    except Exception as error:  # such as a torchvision that was built without CUDA
        record_fallback("preprocessing", "cpu (OpenCV)", summarize_error(error))
        return CpuFrameProcessor(models)
    record_method("preprocessing", "cuda (PyTorch)")
    return processor
