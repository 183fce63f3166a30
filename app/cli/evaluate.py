"""`crosscam eval`: evaluate a detector, an embedder or tracking results."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from app.cli.options import ConfigOption, DetectorOption, DeviceOption, EmbedderOption, LayoutOption, SubsetOption
from app.settings import load_settings
from runtime.common.errors import UserError

commands = typer.Typer(help="Evaluate a model on a dataset.", no_args_is_help=True)


@commands.command("detector")
def print_detector_metrics(
    image_directory: Annotated[Path, Argument(metavar="images", help="The directory of images.")],
    label_path: Annotated[
        Path | None, Argument(metavar="labels", help="A directory of YOLO labels or a COCO .json file.")
    ] = None,
    person_class: Annotated[str, Option("--person", help="The class: its number, or its name in a COCO file.")] = "",
    config_path: ConfigOption = None,
    device: DeviceOption = None,
    detector_model: DetectorOption = None,
) -> None:
    """Print a detector's AP50, AP50-95 and AP by size of person as JSON."""
    settings = load_settings(config_path, device=device, detector=detector_model)
    from detector.evaluation import evaluate_detector
    from detector.inference import Detector
    from detector.training.annotations import DetectionDatasetConfig, load_annotated_images

    dataset = DetectionDatasetConfig(image_directory=image_directory, label_path=label_path, person_class=person_class)
    annotated_images = load_annotated_images(dataset)
    detector = Detector(settings.detector, settings.device, settings.min_height)
    print(json.dumps(evaluate_detector(detector, annotated_images).metrics))


@commands.command("reid")
def print_embedder_metrics(
    dataset_directory: Annotated[Path, Argument(metavar="folder", help="The dataset, as it is distributed.")],
    layout: LayoutOption = "market1501",
    subset: SubsetOption = "both",
    rerank: Annotated[bool, Option("--rerank", help="Also print the metrics after k-reciprocal re-ranking.")] = False,
    visualization_path: Annotated[
        Path | None, Option("--picture", help="Draw sample queries and their results into this .png or .jpg file.")
    ] = None,
    config_path: ConfigOption = None,
    device: DeviceOption = None,
    embedder_model: EmbedderOption = None,
) -> None:
    """Print an embedder's CMC and mAP as JSON."""
    settings = load_settings(config_path, device=device, reid=embedder_model)
    from reid.datasets.loaders import ReidDatasetConfig, read_test_splits
    from reid.evaluation.evaluate import evaluate_embedder
    from reid.inference import Embedder

    if visualization_path and visualization_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--picture {visualization_path} must end in .png or .jpg")
    queries, gallery = read_test_splits(ReidDatasetConfig(layout=layout, directory=dataset_directory, subset=subset))
    embedder = Embedder(settings.reid, settings.device)
    print(json.dumps(evaluate_embedder(embedder, queries, gallery, rerank, visualization_path)))


@commands.command("tracking")
def print_tracking_metrics(
    labels_path: Annotated[
        Path,
        Argument(metavar="labels", help="A file of MOTChallenge rows, or a directory with a <camera>.txt per camera."),
    ],
    results_path: Annotated[Path, Argument(metavar="results", help="The same from `crosscam track`.")],
    iou_threshold: Annotated[
        float, Option("--overlap", min=0.01, max=1, help="The minimum IoU at which a box matches a label.")
    ] = 0.5,
) -> None:
    """Print IDF1, HOTA and MOTA as JSON."""
    from tracking.evaluation.metrics import evaluate_tracking

    print(json.dumps(evaluate_tracking(labels_path, results_path, iou_threshold)))
