"""The YOLOv7 variants, the checkpoints of other projects, and ONNX export."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch

from app.demo_data import load_sample_image
from detector.constants import DYNAMIC_INPUT_SHAPE
from detector.inference import Detector
from detector.models.heads import ANCHORS_PER_CELL
from detector.models.yolov7 import Yolo
from detector.spec import DETECTOR_SPEC
from runtime import export
from runtime.backends.openvino_backend import OpenVinoBackend
from runtime.common.errors import UserError
from runtime.common.images import resize_image
from runtime.model_card import ModelCard
from runtime.model_files import compute_checksum
from runtime.model_registry import PUBLISHED_MODELS
from runtime.model_resolver import find_weights
from runtime.training.initialization import load_initial_weights
from runtime.training.layers import MultiscaleAttention, fuse_layers
from runtime.verified_export import export_onnx
from tests.support.in_process import invoke_cli
from tests.support.processes import REPOSITORY_ROOT, run_crosscam
from tests.support.reference_models import calibrate_norm_layers, save_yolov7_checkpoint

COCO_CLASS_NAMES = ["person", *(f"class {index}" for index in range(1, 80))]
IMAGES = resize_image(load_sample_image(), 160, 224)[None]
INPUTS = torch.from_numpy(DETECTOR_SPEC.normalize_images(IMAGES))


def convert_to_corners(rows):
    centers = rows[..., :2]
    half_sizes = rows[..., 2:4] / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def run_with_openvino(model):
    weights = find_weights(DETECTOR_SPEC, str(model), ".onnx")
    return torch.from_numpy(OpenVinoBackend(DETECTOR_SPEC, weights).run(IMAGES))


@pytest.mark.parametrize(("variant", "expected_count"), [("yolov7-tiny", 6_219_709), ("yolov7", 36_905_341)])
def test_fused_network_has_published_parameter_count(variant, expected_count):
    with torch.device("meta"):
        network = fuse_layers(Yolo(variant, attention=False))
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    other_class_parameter_count = sum(79 * ANCHORS_PER_CELL * (head[1].in_channels + 1) for head in network.heads)
    assert parameter_count + other_class_parameter_count == expected_count


@pytest.mark.usefixtures("in_process_conversion")
@pytest.mark.parametrize(
    ("variant", "head", "class_names", "person_class"),
    [
        ("yolov7", "Detect", COCO_CLASS_NAMES, 0),
        ("yolov7-tiny", "IDetect", ["car", "dog", "Person"], 2),
        ("yolov7-tiny", "IDetect", ["worker"], None),
    ],
)
def test_converted_yolov7_checkpoint_matches_reference_output(variant, head, class_names, person_class):
    with torch.no_grad():
        reference_rows = save_yolov7_checkpoint(variant, head, class_names, "model.pt")(INPUTS)[0]
    class_scores = 1 if person_class is None else reference_rows[..., 5 + person_class]
    expected_scores = reference_rows[..., 4] * class_scores
    assert expected_scores.std() > 0.05

    onnx_output = run_with_openvino("model.pt")
    network_with_attention = Yolo(variant, attention=True).eval()
    load_initial_weights(network_with_attention, DETECTOR_SPEC, "model.pt", (MultiscaleAttention,))
    with torch.no_grad():
        torch_output = network_with_attention(INPUTS)
    for output in (onnx_output, torch_output):
        torch.testing.assert_close(output[..., :4], convert_to_corners(reference_rows), atol=0.05, rtol=1e-3)
        torch.testing.assert_close(output[..., 4], expected_scores, atol=1e-4, rtol=0)


class DirectoryCreatingPickle:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.parametrize("is_zip_format", [True, False])
def test_checkpoint_cannot_execute_code(is_zip_format):
    torch.save({"model": DirectoryCreatingPickle()}, "bad.pt", _use_new_zipfile_serialization=is_zip_format)
    with pytest.raises(UserError, match=r"no part of a network|plain weights"):
        DETECTOR_SPEC.convert_checkpoint(Path("bad.pt"))
    assert not Path("created").exists()


def test_unusable_checkpoint_reports_cause():
    save_yolov7_checkpoint("yolov7-tiny", "Detect", ["car", "dog"], "cars.pt")
    Path("truncated.pt").write_bytes(Path("cars.pt").read_bytes()[:100_000])
    Path("html.pt").write_text("<html>Not found</html>")
    torch.save({"weight": torch.zeros(1)}, "tensors.pt")
    expected_messages = {"cars": "no class named", "truncated": "damaged", "html": "damaged", "tensors": "neither"}
    for name, expected_message in expected_messages.items():
        with pytest.raises(UserError, match=expected_message):
            DETECTOR_SPEC.convert_checkpoint(Path(f"{name}.pt"))
    assert run_crosscam("detect", ".", "--detector", "cars.pt").stderr.startswith("Error: ")


@contextmanager
def serve_working_directory():
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=".")) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.usefixtures("in_process_conversion")
def test_published_model_resolves_by_name_only_after_successful_pull(monkeypatch):
    save_yolov7_checkpoint("yolov7-tiny", "Detect", COCO_CLASS_NAMES, "tiny.pt")
    Path("html.pt").write_text("<html>Sign in</html>")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish_model(url, checksum_path):
        model = replace(PUBLISHED_MODELS["yolov7"], url=url, sha256=compute_checksum(checksum_path))
        monkeypatch.setitem(PUBLISHED_MODELS, "yolov7-tiny", model)

    with serve_working_directory() as base_url:
        for file_name, expected_message in (("missing.pt", "404"), ("tiny.pt", "checksum"), ("html.pt", "damaged")):
            publish_model(f"{base_url}/{file_name}", Path("html.pt"))
            with pytest.raises(UserError, match=expected_message):
                invoke_cli("models", "pull", "yolov7-tiny")
            with pytest.raises(UserError, match="models pull yolov7-tiny"):
                Detector("yolov7-tiny")
        publish_model(f"{base_url}/tiny.pt", Path("tiny.pt"))
        invoke_cli("models", "pull", "yolov7-tiny")
    assert len(Detector("yolov7-tiny").detect(list(IMAGES), 0.1)[0])
    states = {model["name"]: model["state"] for model in json.loads(invoke_cli("models", "list", "--json"))}
    assert [states[name] for name in ("yolov7-nano", "yolov7-tiny", "yolov7")] == ["bundled", "pulled", "published"]


ULTRALYTICS_SCRIPT = """
import sys
from pathlib import Path

from runtime.process_setup import suspend_garbage_collection

with suspend_garbage_collection():
    import torch
    import ultralytics

    from detector.spec import DETECTOR_SPEC
    from runtime.export import save_model
    from tests.support.reference_models import calibrate_norm_layers

directory = Path(sys.argv[1])
inputs = torch.load(directory / "inputs")
for architecture in ("yolov8n", "yolo11n-pose", "yolo26n"):
    torch.manual_seed(0)
    model = calibrate_norm_layers(ultralytics.YOLO(f"{architecture}.yaml").model, torch.rand(2, 3, 96, 96))
    checkpoint_path = directory / f"{architecture}.pt"
    torch.save({"model": model.half(), "train_args": {}}, checkpoint_path)
    torch.save(model.float()(inputs)[0].detach().transpose(1, 2), checkpoint_path.with_suffix(".rows"))
    if architecture != "yolov8n":
        network, card = DETECTOR_SPEC.convert_checkpoint(checkpoint_path)
        save_model(DETECTOR_SPEC, network, checkpoint_path.with_suffix(".onnx"), card, compact=False)
"""


def test_converted_ultralytics_checkpoints_match_reference_output(tmp_path):
    """A subprocess writes the checkpoints, because importing ultralytics patches Pillow.

    It also converts two of them. The third is converted on first use, in another process, as for a user.
    """
    torch.save(INPUTS, "inputs")
    subprocess.run([sys.executable, "-c", ULTRALYTICS_SCRIPT, tmp_path], cwd=REPOSITORY_ROOT, check=True)
    for path in map(Path, ("yolov8n.pt", "yolo11n-pose.onnx", "yolo26n.onnx")):
        reference_rows = torch.load(path.with_suffix(".rows"))
        output = run_with_openvino(path)
        torch.testing.assert_close(output[..., :4], convert_to_corners(reference_rows), atol=0.05, rtol=1e-3)
        torch.testing.assert_close(output[..., 4], reference_rows[..., 4], atol=0, rtol=1e-2)


def test_track_runs_full_size_yolov7_with_attention(video_directory, monkeypatch, caplog):
    """The weights are random, except that the coarsest head gives a box of known size at an input-dependent offset."""
    torch.manual_seed(0)
    network = calibrate_norm_layers(Yolo("yolov7", attention=True), INPUTS)
    output_conv = network.heads[2][1].conv
    with torch.no_grad():
        output_conv.weight[:2] *= 8
        output_conv.weight[2:] = 0
        output_conv.bias[:6] = torch.tensor([0, 0, -1, -1, 5, 5])
    card = ModelCard(network={"size": "yolov7", "attention": True}, input_shape=DYNAMIC_INPUT_SHAPE)
    export.save_model(DETECTOR_SPEC, network, Path("full.onnx"), card)
    monkeypatch.setenv("CROSSCAM_MAX_FPS", "1")
    with caplog.at_level("INFO"):
        invoke_cli("track", video_directory / "hall.mp4", "--out", "out", "--detector", "full.onnx")
    assert "detector model full runs on" in caplog.text
    box_widths = np.loadtxt("out/hall.txt", delimiter=",")[:, 4]
    expected_width = network.anchors[2, 0, 0].item() * (2 / (1 + np.e)) ** 2
    assert box_widths.max() == pytest.approx(expected_width, rel=0.1)


def test_export_command_writes_equivalent_model_and_does_not_overwrite(models):
    invoke_cli("models", "export", "yolov7-nano", "--out", "new/nano.onnx")
    expected_boxes = models.detector.detect([load_sample_image()], 0.6)[0][:, :4]
    exported_boxes = Detector("new/nano.onnx").detect([load_sample_image()], 0.6)[0][:, :4]
    assert np.sort(exported_boxes, 0) == pytest.approx(np.sort(expected_boxes, 0), abs=15)
    with pytest.raises(UserError, match="exists already"):
        invoke_cli("models", "export", "yolov7-nano", "--out", "new/nano.onnx")


def test_export_writes_nothing_if_outputs_differ(monkeypatch):
    def fuse_with_bias_error(network):
        network.stem[0][1].bias.data += 0.05
        return fuse_layers(network)

    monkeypatch.setattr(export, "fuse_layers", fuse_with_bias_error)
    with pytest.raises(UserError, match="differs"):
        export_onnx(DETECTOR_SPEC, "yolov7-nano", Path("nano.onnx"))
    assert not list(Path().glob("nano*"))
