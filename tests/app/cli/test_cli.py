"""The entry point and the commands that run models locally."""

import json
import re
import shutil
import signal
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from app.cli.main import main
from runtime.device import choose_device
from tests.support.processes import API_KEY, find_free_port, run_crosscam, run_service, wait_until


@pytest.fixture
def run_main(monkeypatch):
    """Yield a function that runs the entry point in this process, and returns the argument of its `sys.exit`."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["crosscam", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield run_command
    signal.signal(signal.SIGTERM, sigterm_handler)


def read_ids(path):
    """Return the id of each row of a MOTChallenge file."""
    return np.loadtxt(path, delimiter=",")[:, 1].tolist()


def test_version_option_prints_the_distribution_version(run_main, capsys):
    assert run_main("--version") == 0
    assert capsys.readouterr().out == f"crosscam {version('crosscam')}\n"


def test_track_assigns_the_same_id_to_a_person_on_both_cameras(tracking_run):
    directory, process = tracking_run
    summary = json.loads(process.stdout)
    assert (summary["frames"], summary["identities"]) == (140, 2)
    assert "runs on" in process.stderr
    door_ids = read_ids(directory / "out/door.txt")
    assert len(set(door_ids)) == 2
    assert set(read_ids(directory / "out/hall.txt")) == {door_ids[0]}
    assert (directory / "out/report.html").read_text().count("<section>") == 2


def test_track_replaces_only_the_files_of_its_previous_run(run_main, video_directory, tracking_run):
    shutil.copytree(tracking_run.directory / "out", "out")
    Path("out/notes.txt").write_text("user content")
    shutil.copy(video_directory / "hall.mp4", "<b>50%d: é.mp4")
    assert run_main("track", "<b>50%d: é.mp4", "--out", "out", "--ids", "camera") == 0
    assert {path.name for path in Path("out").glob("[!.]*")} == {"<b>50%d: é.txt", "notes.txt", "report.html"}
    assert "<b>" not in Path("out/report.html").read_text()

    shutil.copy(video_directory / "hall.mp4", "notes.mp4")
    assert "notes.txt was not written by" in run_main("track", "notes.mp4", "--out", "out")
    assert Path("out/notes.txt").read_text() == "user content"


def test_tracking_the_same_video_twice_stores_no_duplicates(run_main, video_directory, start_app):
    options = ["--out", "out", "--data", "gallery", "--start", "hall=2027-01-04T15:00+01"]
    for _ in range(2):
        assert run_main("track", video_directory / "hall.mp4", *options) == 0
        assert len(set(read_ids("out/hall.txt"))) == 1
    with start_app(data="gallery") as api:
        (sighting,) = api.get("/v1/sightings").json()["items"]
    assert sighting["start"].startswith("2027-01-04T14:00:02")


def test_detect_prints_the_boxes_above_min_score(run_main, jpeg_images, capsys):
    Path("street.jpg").write_bytes(jpeg_images["street"])
    assert run_main("detect", "street.jpg", "--json", "--min-score", "0.6") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["image"] == "street.jpg"
    assert len(result["boxes"]) >= 2
    assert all(confidence >= 0.6 for *_, confidence in result["boxes"])


def test_embed_writes_normalized_embeddings_for_a_directory_tree(run_main, jpeg_images):
    Path("crops/more").mkdir(parents=True)
    Path("crops/a.jpg").write_bytes(jpeg_images["light"])
    Path("crops/more/b.JPG").write_bytes(jpeg_images["dark"])
    Path("crops/Thumbs.db").write_text("not an image")
    assert run_main("embed", "crops", "--out", "embeddings.npz") == 0
    with np.load("embeddings.npz") as arrays:
        assert list(arrays["names"]) == ["a.jpg", "more/b.JPG"]
        assert np.linalg.norm(arrays["embeddings"], axis=1) == pytest.approx([1, 1], abs=1e-5)


def test_demo_supports_the_register_and_search_commands():
    with run_service("demo") as (_, client):
        image_path = re.search(r"search (\S+)", Path("service.log").read_text())[1]
        wait_until(lambda: client.get("/v1/sightings", params={"camera": "hall"}).json()["items"])
        environment = {"CROSSCAM_API_KEY": API_KEY, "CROSSCAM_URL": str(client.base_url)}
        assert "Registered Ann" in run_crosscam("register", "Ann", image_path, **environment).stdout
        search_output = run_crosscam("search", image_path, **environment).stdout
        assert re.search(r"\(Ann\): [\d.]+, confident\n.*(entrance|hall)", search_output)
        process = run_crosscam("search", image_path, **environment | {"CROSSCAM_API_KEY": "x"})
        assert process.returncode == 1
        assert "key is missing or wrong" in process.stderr
        assert "Traceback" not in process.stderr
    assert not Path(image_path).parent.exists()


@pytest.mark.parametrize(
    ("command", "expected_cause"),
    [
        ("track missing.mp4 --out out --data data", "No such file"),
        ("track {videos} junk.mp4 --out out --data data", "junk.mp4: the file is damaged, or is not a video"),
        ("track {videos} {videos}/door.mp4 --out out", "both be the camera 'door'"),
        ("track rtsp://u:secret@127.0.0.1:{closed_port}/a --out out", "Connection refused"),
        ("track {videos} --out out --start noon", "not a time"),
        ("track {videos} --out out --detector yolov9", "neither a file nor one of"),
        ("track {videos} --out out --reid junk.onnx", "junk.onnx is not an ONNX model"),
        ("detect junk.mp4", "not an image"),
        ("detect missing.jpg", "missing.jpg: No such file"),
        ("embed . --out out/a.npz", "contains no images"),
        ("serve --config typo.yaml", "unknown setting 'prot' in typo.yaml; did you mean port?"),
        ("serve --port {busy_port}", "already in use"),
        ("search junk.mp4 --url http://127.0.0.1:{closed_port}", "cannot reach the service"),
        ("train reid typo.yaml", "unknown setting 'prot'"),
    ],
)
def test_invalid_input_reports_its_cause_and_creates_no_files(
    run_main, video_directory, monkeypatch, capfd, caplog, command, expected_cause
):
    monkeypatch.setenv("CROSSCAM_API_KEY", API_KEY)
    input_files = {"junk.mp4": "text", "junk.onnx": "text", "typo.yaml": "prot: 1"}
    for name, text in input_files.items():
        Path(name).write_text(text)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        values = {"videos": video_directory, "closed_port": find_free_port(), "busy_port": listener.getsockname()[1]}
        message = run_main(*(argument.format_map(values) for argument in command.split()))
    assert isinstance(message, str)  # Python prints it, and exits with status 1.
    assert expected_cause in message
    assert not re.search("Traceback|secret", message + capfd.readouterr().err + caplog.text)
    assert {path.name for path in Path().iterdir()} == input_files.keys()


@pytest.mark.skipif(choose_device("auto") == "cuda", reason="needs a machine without a GPU")
def test_device_cuda_fails_without_a_gpu(video_directory):
    assert "cuda is unusable" in run_crosscam("track", video_directory, "--out", "out", "--device", "cuda").stderr


def test_entry_point_configures_the_environment_before_any_library_reads_it():
    script = """
import os, sys
os.environ.pop("RAY_AUTH_MODE")
from app.cli import main
libraries = {"huggingface_hub", "onnxruntime", "openvino", "ray", "timm", "torch", "ultralytics"}
print(os.environ.get("RAY_AUTH_MODE"))
main.cli = lambda: print(os.environ["RAY_AUTH_MODE"], sorted(libraries & sys.modules.keys()))
main.main()
"""
    assert run_crosscam("-c", script, executable=sys.executable).stdout == "None\ntoken []\n"


def test_serving_on_the_cpu_imports_neither_torch_nor_ultralytics():
    script = """
import sys
from app.api import factory, server
from app.cli import demo, main, track
from app.settings import Settings
with factory.open_app(Settings(device="cpu", api_key="k")):
    print({"torch", "ultralytics", "openvino"} & sys.modules.keys())
"""
    assert run_crosscam("-c", script, executable=sys.executable).stdout == "{'openvino'}\n"
