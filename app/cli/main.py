"""The entry point and the top-level commands.

Import no library here that reads the variables of `configure_environment`: `main` must set them first.
"""

import json
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from app.cli import database, datasets, evaluate, keys, models
from app.cli.options import (
    BoxOption,
    ConfigOption,
    DataDirectoryOption,
    DetectorOption,
    DeviceOption,
    EmbedderOption,
    HostOption,
    JsonOption,
    ModeOption,
    PortOption,
    RayAddressOption,
    ServiceUrlOption,
    StoreUrlOption,
)
from app.log_config import configure_logging
from app.settings import load_settings
from runtime.common.errors import UserError
from runtime.device import choose_device
from runtime.process_setup import configure_environment, suspend_garbage_collection
from runtime.training.config import read_recipe

cli = typer.Typer(
    help="Detect people in video, track them across cameras, and search for them by image.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
cli.add_typer(evaluate.commands, name="eval")
cli.add_typer(models.commands, name="models")
cli.add_typer(keys.commands, name="keys")
cli.add_typer(database.commands)
cli.add_typer(datasets.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"crosscam {version('crosscam')}")
        raise typer.Exit


@cli.callback()
def declare_global_options(
    show_version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@cli.command("serve")
def run_service(
    config_path: ConfigOption = None,
    data_directory: DataDirectoryOption = None,
    store_url: StoreUrlOption = None,
    ray_address: RayAddressOption = None,
    host: HostOption = None,
    port: PortOption = None,
    certificate_path: Annotated[Path | None, Option("--tls-cert", help="A PEM certificate, for HTTPS.")] = None,
    private_key_path: Annotated[Path | None, Option("--tls-key", help="The certificate's private key.")] = None,
    device: DeviceOption = None,
    detector_model: DetectorOption = None,
    embedder_model: EmbedderOption = None,
) -> None:
    """Run the REST API and the web page."""
    settings = load_settings(
        config_path,
        data=data_directory,
        store=store_url,
        ray=ray_address,
        host=host,
        port=port,
        tls_cert=certificate_path,
        tls_key=private_key_path,
        device=device,
        detector=detector_model,
        reid=embedder_model,
    )
    with suspend_garbage_collection():
        from app.api.server import run_server

    run_server(settings)


@cli.command("demo")
def run_demo_service(
    config_path: ConfigOption = None,
    host: HostOption = None,
    port: PortOption = None,
    device: DeviceOption = None,
    detector_model: DetectorOption = None,
    embedder_model: EmbedderOption = None,
) -> None:
    """Run the service on two sample cameras. Its data is deleted when it stops."""
    settings = load_settings(
        config_path, host=host, port=port, device=device, detector=detector_model, reid=embedder_model
    )
    with suspend_garbage_collection():
        from app.cli.demo import run_demo

    run_demo(settings)


@cli.command("track")
def track_sources(
    sources: Annotated[
        list[str],
        Argument(metavar="sources", help="Video files, directories of video files, or RTSP URLs (also as NAME=URL)."),
    ],
    output_directory: Annotated[Path, Option("--out", help="The directory for <camera>.txt and report.html.")],
    data_directory: Annotated[Path | None, Option("--data", help="Also store the results in this gallery.")] = None,
    id_mode: Annotated[
        Literal["global", "camera", "announced"],
        Option("--ids", help="An id per person, track ids per camera, or each sighting's first announced identity."),
    ] = "global",
    write_videos: Annotated[bool, Option("--video", help="Also write <camera>.mp4 with boxes and ids drawn.")] = False,
    start_arguments: Annotated[
        list[str] | None, Option("--start", help="The videos' start time: TIME or CAMERA=TIME. Repeatable.")
    ] = None,
    ray_address: RayAddressOption = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
    device: DeviceOption = None,
    detector_model: DetectorOption = None,
    embedder_model: EmbedderOption = None,
) -> None:
    """Track people in video files or streams, with the same id on all cameras. Ctrl-C ends a stream."""
    settings = load_settings(config_path, ray=ray_address, device=device, detector=detector_model, reid=embedder_model)
    with suspend_garbage_collection():
        from app.cli.track import REPORT_FILE_NAME, run_tracking

    summary = run_tracking(
        settings, sources, output_directory, data_directory, id_mode, start_arguments or [], write_videos
    )
    summary_line = "{identities} identities in {frames} frames, in {seconds:.1f} s.".format_map(summary)
    print(json.dumps(summary) if as_json else f"{summary_line} Report: {output_directory / REPORT_FILE_NAME}")


@cli.command("node")
def run_cluster_node(
    address: Annotated[str, Argument(metavar="address", help="The head's HOST:PORT, as the other machines reach it.")],
    is_head: Annotated[bool, Option("--head", help="Start the head node, rather than join it.")] = False,
    cpu_count: Annotated[int | None, Option("--cpus", min=0, help="The CPUs to offer; all by default.")] = None,
    gpu_count: Annotated[int | None, Option("--gpus", min=0, help="The GPUs to offer; all by default.")] = None,
    check_only: Annotated[bool, Option("--check", help="Only check that a node on this machine is alive.")] = False,
) -> None:
    """Run a node of a Ray cluster, for `serve --ray` and `track --ray`. RAY_AUTH_TOKEN is the cluster's secret."""
    configure_logging(load_settings(None).log_format)
    with suspend_garbage_collection():
        from tracking.engines.ray_cluster.nodes import check_node, run_node

    if check_only:
        check_node(address)
    else:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        run_node(address, is_head, cpu_count, gpu_count)


@cli.command("register")
def register_identity(
    name: Annotated[str, Argument(metavar="name", help="The person's name.")],
    image_paths: Annotated[list[Path], Argument(metavar="images", help="Images of the person.")],
    box: BoxOption = None,
    mode: ModeOption = "auto",
    external_id: Annotated[str | None, Option("--external-id", help="The person's unique id in your system.")] = None,
    capture_time: Annotated[
        str | None, Option("--taken", help="The capture time (ISO 8601). By default each image's EXIF time, or now.")
    ] = None,
    identity_id: Annotated[int | None, Option("--add-to", help="Add the images to this identity id.")] = None,
    allow_duplicate: Annotated[
        bool,
        Option(
            "--allow-duplicate/--no-allow-duplicate",
            help="Register a different person who has the same name or appearance.",
        ),
    ] = False,
    service_url: ServiceUrlOption = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Register a person with a running service, from one or more images."""
    from app.cli.remote import format_registration, open_client, register_person

    with open_client(load_settings(config_path, url=service_url)) as client:
        identity = register_person(
            client,
            name,
            image_paths,
            identity_id=identity_id,
            box=box,
            mode=mode,
            external_id=external_id,
            capture_time=capture_time,
            allow_duplicate=allow_duplicate,
        )
    print(json.dumps(identity.raw) if as_json else format_registration(identity))


@cli.command("register-folder")
def register_directory(
    directory: Annotated[
        Path, Argument(metavar="folder", help="Contains a directory of images for each person, named after them.")
    ],
    mode: ModeOption = "auto",
    allow_duplicate: Annotated[
        bool, Option("--allow-duplicate", help="Register people whose images match someone who is registered.")
    ] = False,
    service_url: ServiceUrlOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Register many people with a running service. Names that are already registered are skipped."""
    from app.cli.remote import open_client, register_people

    failure_count = 0
    with open_client(load_settings(config_path, url=service_url)) as client:
        for outcome in register_people(client, directory, mode, allow_duplicate):
            print(f"{outcome.name}: {outcome.message}", flush=True)
            failure_count += not outcome.is_registered
    if failure_count:
        raise UserError(f"{failure_count} of the people could not be registered; fix their images and run this again")


@cli.command("search")
def search_by_image(
    image_path: Annotated[Path, Argument(metavar="image", help="The query image.")],
    match_count: Annotated[int | None, Option("-k", "--k", help="Identities for each person; 5 by default.")] = None,
    min_score: Annotated[float | None, Option("--min-score", help="Omit matches with a lower score.")] = None,
    camera: Annotated[str | None, Option("--camera", help="Only sightings on this camera.")] = None,
    since: Annotated[str | None, Option("--since", help="Only sightings from this ISO 8601 time on.")] = None,
    until: Annotated[str | None, Option("--until", help="Only sightings up to this ISO 8601 time.")] = None,
    box: BoxOption = None,
    mode: ModeOption = "auto",
    service_url: ServiceUrlOption = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Search a running service for sightings of the people in an image."""
    from app.cli.remote import format_search_result, open_client

    with open_client(load_settings(config_path, url=service_url)) as client:
        result = client.search_by_image(
            image_path, k=match_count, min_score=min_score, camera=camera, since=since, until=until, box=box, mode=mode
        )
    print(json.dumps(result.raw) if as_json else format_search_result(result))


@cli.command("detect")
def detect_people(
    input_paths: Annotated[list[Path], Argument(metavar="images", help="Images, or directories of images.")],
    min_score: Annotated[
        float | None, Option("--min-score", min=0, max=1, help="Omit boxes with a lower confidence.")
    ] = None,
    as_json: JsonOption = False,
    config_path: ConfigOption = None,
    device: DeviceOption = None,
    detector_model: DetectorOption = None,
) -> None:
    """Detect the people in images."""
    settings = load_settings(config_path, device=device, detector=detector_model)
    from detector.inference import Detector
    from runtime.common.images import list_images, read_image

    image_paths = []
    for path in input_paths:
        image_paths += list_images(path) if path.is_dir() else [path]
    detector = Detector(settings.detector, settings.device, settings.min_height)
    score_threshold = settings.min_score if min_score is None else min_score
    for path in image_paths:
        (detections,) = detector.detect([read_image(path)], score_threshold)
        boxes = [
            [round(x1, 1), round(y1, 1), round(x2, 1), round(y2, 1), round(confidence, 4)]
            for x1, y1, x2, y2, confidence in detections.tolist()
        ]
        lines = [f"{path}: {len(boxes)} found"]
        lines += ["  {:.0f},{:.0f},{:.0f},{:.0f}  {:.2f}".format(*box) for box in boxes]
        print(json.dumps({"image": str(path), "boxes": boxes}) if as_json else "\n".join(lines), flush=True)


@cli.command("embed")
def embed_crops(
    crop_directory: Annotated[
        Path, Argument(metavar="folder", help="Crops of a single person each; subdirectories are read too.")
    ],
    output_path: Annotated[Path, Option("--out", help="The .npz file for `names` and `embeddings`.")],
    config_path: ConfigOption = None,
    device: DeviceOption = None,
    embedder_model: EmbedderOption = None,
) -> None:
    """Compute the L2-normalized embeddings of a directory of crops."""
    settings = load_settings(config_path, device=device, reid=embedder_model)
    import numpy as np

    from reid.inference import Embedder
    from runtime.common.images import list_images

    image_paths = list_images(crop_directory)
    embeddings = Embedder(settings.reid, settings.device).embed_files(image_paths)
    names = [path.relative_to(crop_directory).as_posix() for path in image_paths]
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with output_path.open("wb") as file:
        np.savez(file, names=names, embeddings=embeddings)
    print(f"Wrote {len(image_paths)} embeddings to {output_path}")


@cli.command("train")
def train_model(
    task: Annotated[Literal["detector", "reid"], Argument(metavar="task", help="The kind of model to train.")],
    recipe_path: Annotated[Path, Argument(metavar="recipe", help="A YAML recipe, like those in configs/.")],
    device: DeviceOption = None,
) -> None:
    """Train a network. Run the same command again to resume."""
    training_device = choose_device(load_settings(None, device=device).device)
    if task == "detector":
        from detector.train import train_detector
        from detector.training.recipe import DetectorRecipe

        print(train_detector(read_recipe(DetectorRecipe, recipe_path), training_device))
    else:
        from reid.train import train_embedder
        from reid.training.recipe import read_reid_recipe

        print(train_embedder(read_reid_recipe(recipe_path), training_device))


def main() -> None:
    configure_environment()
    configure_logging()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # SystemExit removes temporary files.
    try:
        cli()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except UnicodeError as error:
        sys.exit(f"Error: an argument or a file is not UTF-8: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}")
