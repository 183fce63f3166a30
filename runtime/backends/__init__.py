"""Inference back ends (OpenVINO, ONNX Runtime, PyTorch), their selection, and GPU diagnostics."""
