"""The cache of compiled OpenVINO models."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import openvino
import pytest

from detector.spec import DETECTOR_SPEC
from reid.spec import REID_SPEC
from runtime.backends.base import ThreadConfig
from runtime.backends.compilation_cache import get_compilation_directory
from runtime.backends.openvino_backend import OpenVinoBackend
from runtime.backends.self_test import draw_sample_image
from runtime.model_registry import DEFAULT_MODELS
from runtime.model_resolver import find_weights

IMAGES = draw_sample_image(64, 128, 0)[None]


@pytest.fixture(autouse=True)
def compile_spy(isolated_environment, monkeypatch, tmp_path):
    """A spy on OpenVINO's compiler, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    compile_model = openvino.Core.compile_model
    with mock.patch.object(openvino.Core, "compile_model", autospec=True, side_effect=compile_model) as spy:
        yield spy


def load_default_backend(spec, **options):
    return OpenVinoBackend(spec, find_weights(spec, DEFAULT_MODELS[spec.task], ".onnx"), **options)


@pytest.mark.parametrize("spec", [DETECTOR_SPEC, REID_SPEC], ids=["detector", "reid"])
def test_cached_model_equals_compiled_model(compile_spy, spec):
    compiled_backend = load_default_backend(spec)
    cached_backend = load_default_backend(spec)
    assert compile_spy.call_count == 1
    assert (cached_backend.label, cached_backend.input_shape) == (compiled_backend.label, compiled_backend.input_shape)
    np.testing.assert_array_equal(cached_backend.run(IMAGES), compiled_backend.run(IMAGES))


def test_other_options_or_damaged_entry_cause_compilation(compile_spy):
    expected_output = load_default_backend(REID_SPEC).run(IMAGES)
    (entry_path,) = get_compilation_directory().iterdir()
    load_default_backend(REID_SPEC, thread_config=ThreadConfig(2, 2))
    weights = find_weights(REID_SPEC, DEFAULT_MODELS["reid"], ".onnx")
    OpenVinoBackend(REID_SPEC, replace(weights, card=weights.card.model_copy(update={"mean": (0.0, 1.0, 2.0)})))
    assert compile_spy.call_count == 3

    entry_path.write_bytes(entry_path.read_bytes()[:-1])
    np.testing.assert_array_equal(load_default_backend(REID_SPEC).run(IMAGES), expected_output)
    assert compile_spy.call_count == 4


def test_model_loads_with_unwritable_cache():
    Path("cache").write_text("not a directory")
    assert np.isfinite(load_default_backend(REID_SPEC).run(IMAGES)).all()
