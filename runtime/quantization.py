"""Reduce the precision of an ONNX model, to make it smaller or faster."""

import logging
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx

from runtime.common.errors import MissingExtraError
from runtime.common.types import FloatArray
from runtime.process_setup import configure_environment

MIN_FP16_TENSOR_SIZE = 1024
QUANTIZED_CHANNEL_MULTIPLE = 16


def convert_weights_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store the large tensors of `model` in float16, in place. The network still computes in float32."""
    graph = model.graph
    for tensor in graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        original_name = tensor.name
        if values.dtype == np.float32 and values.size >= MIN_FP16_TENSOR_SIZE:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float16), f"{original_name}.half"))
            cast_node = onnx.helper.make_node("Cast", [tensor.name], [original_name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast_node)
    return model


def quantize_to_int8(model: onnx.ModelProto, calibration_inputs: Iterable[FloatArray]) -> onnx.ModelProto:
    """Return `model` with int8 convolutions.

    Activation ranges are moving averages over `calibration_inputs`: normalized batches of shape (n, 3, height, width).
    """
    configure_environment()
    try:
        from onnxruntime import quantization
    except ModuleNotFoundError:
        raise MissingExtraError("int8", "train") from None

    # Output layers and attention gates need full precision and are cheap. Their channel counts identify them.
    excluded_kernels = {
        tensor.name
        for tensor in model.graph.initializer
        if len(tensor.dims) > 2 and tensor.dims[0] % QUANTIZED_CHANNEL_MULTIPLE
    }
    excluded_nodes = [node.name for node in model.graph.node if excluded_kernels.intersection(node.input)]
    input_feeds = ({"images": batch} for batch in calibration_inputs)
    logging.disable(logging.WARNING)  # The quantizer's warnings apply to models whose batch norms are not fused.
    try:
        with TemporaryDirectory() as directory:
            output_path = Path(directory, "model.onnx")
            quantization.quantize_static(
                model,
                output_path,
                SimpleNamespace(get_next=lambda: next(input_feeds, None)),
                op_types_to_quantize=["Conv", "Relu"],
                nodes_to_exclude=excluded_nodes,
                per_channel=True,
                reduce_range=True,  # 7-bit kernels, because 8-bit sums overflow on CPUs without VNNI
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1},
            )
            return onnx.load(output_path)
    finally:
        logging.disable(logging.NOTSET)
