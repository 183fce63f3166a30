"""The back ends give equivalent outputs for the bundled models."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

from app.demo_data import load_person_crop, load_sample_image
from detector.inference import Detector
from detector.spec import DETECTOR_SPEC
from reid.inference import Embedder
from reid.spec import REID_SPEC
from runtime.backends.onnxruntime_backend import CPU_PROVIDER, OnnxRuntimeBackend
from runtime.backends.openvino_backend import OpenVinoBackend
from runtime.backends.torch_backend import TorchBackend
from runtime.common.boxes import compute_iou
from runtime.common.embeddings import l2_normalize
from runtime.common.errors import UserError
from runtime.common.images import resize_image
from runtime.model_registry import DEFAULT_MODELS
from runtime.model_resolver import find_weights
from runtime.verified_export import export_onnx

SAMPLE_IMAGE_BOXES = np.array([[53, 398, 245, 902], [225, 407, 343, 858]])
FLOAT_TOLERANCES = {"min_similarity": 0.998, "max_pixel_error": 1, "max_score_error": 0.03}
INT8_TOLERANCES = {"min_similarity": 0.99, "max_pixel_error": 3, "max_score_error": 0.05}

create_onnxruntime_backend = partial(OnnxRuntimeBackend, provider=CPU_PROVIDER)


def find_default_weights(spec, suffix):
    return find_weights(spec, DEFAULT_MODELS[spec.task], suffix)


def compute_outputs(create_backend):
    """Return a sample embedding and sample detection rows. `create_backend` takes a ModelSpec."""
    crop = resize_image(load_person_crop("dark-coat"), 64, 128)
    scene = resize_image(load_sample_image(), 192, 256)
    embedding = l2_normalize(create_backend(REID_SPEC).run(crop[None]))[0]
    detections = create_backend(DETECTOR_SPEC).run(scene[None])[0]
    return embedding, detections


def assert_outputs_match(actual, expected, min_similarity, max_pixel_error, max_score_error):
    embedding, detections = actual
    expected_embedding, expected_detections = expected
    assert embedding @ expected_embedding > min_similarity
    best_index = expected_detections[:, 4].argmax()
    assert detections[best_index, :4] == pytest.approx(expected_detections[best_index, :4], abs=max_pixel_error)
    assert detections[best_index, 4] == pytest.approx(expected_detections[best_index, 4], abs=max_score_error)


@pytest.fixture(scope="module")
def float_onnx_weights(tmp_path_factory):
    """The default models, exported to float32 ONNX, by ModelSpec."""
    weights_by_spec = {}
    for spec in (DETECTOR_SPEC, REID_SPEC):
        path = tmp_path_factory.mktemp("exported") / "model.onnx"
        export_onnx(spec, DEFAULT_MODELS[spec.task], path)
        weights_by_spec[spec] = find_weights(spec, str(path), ".onnx")
    return weights_by_spec


@pytest.fixture(scope="module")
def openvino_float_outputs(float_onnx_weights):
    return compute_outputs(lambda spec: OpenVinoBackend(spec, float_onnx_weights[spec]))


@pytest.fixture(scope="module")
def openvino_int8_outputs():
    return compute_outputs(lambda spec: OpenVinoBackend(spec, find_default_weights(spec, ".onnx")))


@pytest.mark.parametrize(
    ("device", "use_fp16"), [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=pytest.mark.gpu)]
)
def test_torch_matches_openvino(device, use_fp16, openvino_float_outputs, openvino_int8_outputs):
    outputs = compute_outputs(
        lambda spec: TorchBackend(spec, find_default_weights(spec, ".safetensors"), device, use_fp16)
    )
    assert_outputs_match(outputs, openvino_float_outputs, **FLOAT_TOLERANCES)
    assert_outputs_match(outputs, openvino_int8_outputs, **INT8_TOLERANCES)


def test_onnxruntime_matches_openvino_in_float32(float_onnx_weights, openvino_float_outputs, openvino_int8_outputs):
    outputs = compute_outputs(lambda spec: create_onnxruntime_backend(spec, float_onnx_weights[spec]))
    assert_outputs_match(outputs, openvino_float_outputs, **FLOAT_TOLERANCES)
    assert_outputs_match(outputs, openvino_int8_outputs, **INT8_TOLERANCES)


def test_onnxruntime_matches_openvino_in_int8(openvino_int8_outputs):
    outputs = compute_outputs(lambda spec: create_onnxruntime_backend(spec, find_default_weights(spec, ".onnx")))
    assert_outputs_match(outputs, openvino_int8_outputs, **INT8_TOLERANCES)


@pytest.mark.parametrize(
    ("create_backend", "suffix"),
    [
        pytest.param(OpenVinoBackend, ".onnx", id="openvino"),
        pytest.param(create_onnxruntime_backend, ".onnx", id="onnxruntime"),
        pytest.param(partial(TorchBackend, device="cpu", use_fp16=False), ".safetensors", id="torch"),
    ],
)
def test_card_normalization_overrides_the_spec(create_backend, suffix, openvino_int8_outputs):
    spec = replace(REID_SPEC, mean=(0, 0, 0), std=(1, 1, 1))
    crop = resize_image(load_person_crop("dark-coat"), 64, 128)
    backend = create_backend(spec, find_default_weights(spec, suffix))
    expected_embedding, _ = openvino_int8_outputs
    assert l2_normalize(backend.run(crop[None]))[0] @ expected_embedding > 0.99


def test_flip_tta_makes_embeddings_flip_invariant(models):
    crop = resize_image(load_person_crop("dark-coat"), 64, 128)
    crops = [crop, crop[:, ::-1]]
    with_tta = models.embedder.embed(crops, use_flip_tta=True)
    without_tta = models.embedder.embed(crops, use_flip_tta=False)
    assert with_tta[0] @ with_tta[1] > 0.9999 > without_tta[0] @ without_tta[1]


def test_embeddings_do_not_depend_on_the_batch(models):
    crops = [load_person_crop("light-coat"), load_person_crop("dark-coat")]
    embeddings = models.embedder.embed(crops * 20)
    assert embeddings.shape == (40, 512)
    assert embeddings[-1] @ models.embedder.embed(crops[1:])[0] > 0.999
    assert embeddings[0] @ embeddings[1] < models.thresholds.association_threshold


def test_third_party_onnx_files_with_static_shapes_load():
    for spec, shape in ((DETECTOR_SPEC, (1, 3, 640, 640)), (REID_SPEC, (4, 3, 128, 64))):
        model = onnx.load(find_default_weights(spec, ".onnx").path)
        for axis, size in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
            axis.dim_value = size
        onnx.save(model, f"{spec.task}.onnx")
    for boxes in Detector("detector.onnx").detect([load_sample_image()] * 2, 0.5):
        assert compute_iou(SAMPLE_IMAGE_BOXES, boxes).max(1).min() > 0.7
    assert Embedder("reid.onnx").embed([load_person_crop("dark-coat")] * 5).shape == (5, 512)
    with pytest.raises(UserError, match="no detector"):
        Detector("reid.onnx")
    with pytest.raises(UserError, match="no embedder"):
        Embedder("detector.onnx")
