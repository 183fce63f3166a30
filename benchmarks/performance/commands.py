"""Time each CLI command from start to exit, on a small and a large input. pg_ctl must be on PATH.

DATASET_DIRECTORY contains people/images/test/{coco,inria} with their labels, market1501 and viper. DIRECTORY is as
for benchmarks.accuracy.tracking_accuracy.
"""

import argparse
import shutil
import time
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from benchmarks.performance.index import make_gallery
from reid.inference import Embedder
from runtime.common.images import list_images
from runtime.model_registry import DEFAULT_MODELS
from runtime.process_setup import configure_environment
from tests.support.processes import API_KEY, run_crosscam, run_postgres_server, run_service

GALLERY_SIZES = {"1,000 crops": "1000", "20,000": "20000"}  # Each size is also the name of a data directory.

CommandInput = tuple[str, Sequence[object]]  # A label, and the command's arguments.


def time_command(command: str, *inputs: CommandInput, **environment: str) -> None:
    """Run `command` on each of at most two `inputs`, and print a table row."""
    cells = ["", ""]
    for column, (label, arguments) in enumerate(inputs):
        start_time = time.perf_counter()
        process = run_crosscam(*command.split(), *arguments, **environment)
        if process.returncode:
            raise SystemExit(process.stdout + process.stderr)
        duration = f"{time.perf_counter() - start_time:.1f} s"
        cells[column] = f"{duration}, {label}" if label else duration
    print(f"| `{command}` | {' | '.join(cells)} |", flush=True)


def time_gallery_command(command: str, *argument_templates: str) -> None:
    """Time `command` for each of GALLERY_SIZES, which replaces "{}" in `argument_templates`."""
    inputs = [
        (label, [template.format(size) for template in argument_templates]) for label, size in GALLERY_SIZES.items()
    ]
    time_command(command, *inputs)


def copy_images(image_paths: list[Path], output_directory: Path, use_subdirectories: bool = False) -> Path:
    for image_path in image_paths:
        directory = output_directory / image_path.stem if use_subdirectories else output_directory
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, directory)
    return output_directory


def time_file_commands(dataset_directory: Path, scenes_directory: Path) -> None:
    coco_directory = dataset_directory / "people/images/test/coco"
    query_directory = dataset_directory / "market1501/query"
    time_command("--help", ("", []))
    time_command("detect", ("1 image", [list_images(coco_directory)[0]]), ("297", [coco_directory]))
    subset_directory = copy_images(list_images(query_directory)[:10], Path("subset"))
    time_command(
        "embed", ("10 crops", [subset_directory, "--out", "a.npz"]), ("3,368", [query_directory, "--out", "a.npz"])
    )
    scenes = {"179 frames": scenes_directory / "tud-stadtmitte", "6,000": scenes_directory / "terrace-25fps"}
    time_command("track", *((label, [scene, "--out", scene.name]) for label, scene in scenes.items()))
    time_command("eval tracking", *((label, [scene, scene.name]) for label, scene in scenes.items()))
    time_command("eval detector", ("297 images", [coco_directory]))
    time_command(
        "eval reid",
        ("VIPeR", [dataset_directory / "viper", "--layout", "viper"]),
        ("Market-1501", [dataset_directory / "market1501", "--layout", "market1501"]),
    )
    time_command("models list", ("", []))
    time_command("models export", ("the detector", [DEFAULT_MODELS["detector"], "--out", "a.onnx"]))
    time_command("models export", ("the embedder", [DEFAULT_MODELS["reid"], "--out", "other.onnx"]))


def time_gallery_commands(recording_path: Path) -> None:
    embedder = Embedder(DEFAULT_MODELS["reid"], "cpu")
    for size in GALLERY_SIZES.values():
        make_gallery(Path(size), recording_path, int(size), embedder)
    time_gallery_command("keys add", "desk", "--data", "{}")
    time_gallery_command("doctor", "--data", "{}")
    time_gallery_command("backup", "{}.db", "--data", "{}")
    time_gallery_command("restore", "{}.db", "--data", "restored-{}")
    with run_postgres_server() as url, psycopg.connect(f"{url}postgres", autocommit=True) as connection:
        for size in GALLERY_SIZES.values():
            connection.execute(f"CREATE DATABASE g{size}")
        time_gallery_command("move", "--data", "{}", "--to", f"{url}g{{}}")
    Path("other.card.json").unlink()  # Without its card, the export has a different fingerprint.
    time_gallery_command("reindex", "--data", "restored-{}", "--reid", "other.onnx")


def time_client_commands(dataset_directory: Path) -> None:
    crop_paths = list_images(dataset_directory / "market1501/query")
    small_directory = copy_images(crop_paths[:2], Path("2"), use_subdirectories=True)
    large_directory = copy_images(crop_paths[10:3010:15], Path("200"), use_subdirectories=True)
    with run_service("serve", "--data", "20000") as (_, client):
        environment = {"CROSSCAM_API_KEY": API_KEY, "CROSSCAM_URL": str(client.base_url)}
        time_command("search", ("a crop", [crop_paths[0]]), **environment)
        time_command(
            "register --mode crop --allow-duplicate",
            ("1 image", ["Ann", crop_paths[0]]),
            ("32", ["Bob", *crop_paths[:32]]),
            **environment,
        )
        time_command(
            "register-folder --mode crop --allow-duplicate",
            ("2 people", [small_directory]),
            ("200", [large_directory]),
            **environment,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("dataset_directory", "directory", "recording"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    options = parser.parse_args()
    configure_environment()
    print("| Command | Small | Large |\n|---|---|---|")
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        time_file_commands(options.dataset_directory, options.directory / "footage")
        time_gallery_commands(options.recording)
        time_client_commands(options.dataset_directory)


if __name__ == "__main__":
    main()
