"""`crosscam models`: list, download, export and calibrate models."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from app.cli.options import ConfigOption, DeviceOption, EmbedderOption, JsonOption, LayoutOption, SubsetOption
from app.settings import load_settings
from runtime.common.errors import UserError
from runtime.model_registry import (
    ADAPTED_EMBEDDERS,
    BUNDLED_MODELS,
    PUBLISHED_MODELS,
    WEIGHTS_DIRECTORY,
    get_adapter_path,
    get_download_path,
)

if TYPE_CHECKING:
    from runtime.model_spec import ModelSpec

commands = typer.Typer(help="List, download, export and calibrate models.", no_args_is_help=True)


@commands.command("list")
def list_models(as_json: JsonOption = False) -> None:
    """List the named models, and whether each is on this machine."""
    from runtime.model_card import get_card_path
    from runtime.model_resolver import get_merged_path

    rows = [
        {"name": name, "task": task, "state": "bundled", "source": str(WEIGHTS_DIRECTORY / f"{name}.onnx")}
        for name, task in BUNDLED_MODELS.items()
    ]
    for name, base_model in ADAPTED_EMBEDDERS.items():
        path = get_merged_path(name)
        if get_card_path(path).exists():
            rows.append({"name": name, "task": "reid", "state": "pulled", "source": str(path)})
        else:
            source = f"https://huggingface.co/{base_model.repository}"
            rows.append({"name": name, "task": "reid", "state": "published", "source": source})
    for name, model in PUBLISHED_MODELS.items():
        path = get_download_path(name)
        if path.exists():
            rows.append({"name": name, "task": model.task, "state": "pulled", "source": str(path)})
        else:
            rows.append({"name": name, "task": model.task, "state": "published", "source": model.url})
    lines = ["{name:24} {task:9} {state:10} {source}".format_map(row) for row in rows]
    print(json.dumps(rows) if as_json else "\n".join(lines))


@commands.command("pull")
def pull_model(
    name: Annotated[str, Argument(metavar="name", help="A name from `crosscam models list`.")],
    source_directory: Annotated[
        Path | None, Option("--source", help="For siglip2-base-reid: a directory that holds the base model already.")
    ] = None,
) -> None:
    """Download a published model, so that it can be selected by name."""
    from runtime.download import download_model
    from runtime.model_resolver import find_weights

    if name in ADAPTED_EMBEDDERS:
        _pull_adapted_embedder(name, source_directory)
        return
    if source_directory:
        raise UserError(f"--source applies only to {', '.join(ADAPTED_EMBEDDERS)}, got the model {name}")
    if name in BUNDLED_MODELS:
        print(f"{name} is bundled, and needs no download")
        return
    path = download_model(name)
    model = PUBLISHED_MODELS[name]
    try:
        find_weights(_get_model_spec(model.task), name, ".onnx")
    except UserError:
        path.unlink()
        raise
    print(f"{name} is ready. Its license is {model.license}.")


@commands.command("export")
def export_model(
    model: Annotated[str, Argument(metavar="model", help="A model's name, a checkpoint or a .safetensors file.")],
    output_path: Annotated[Path, Option("--out", help="The .onnx file to write.")],
    task: Annotated[
        Literal["detector", "reid"] | None, Option("--task", help="Needed only if the file does not specify it.")
    ] = None,
) -> None:
    """Write a model as ONNX in single precision. Fails if its outputs differ from PyTorch's."""
    from runtime.model_files import infer_task
    from runtime.verified_export import export_onnx

    spec = _get_model_spec(task or infer_task(model))
    max_error = export_onnx(spec, model, output_path)
    print(f"Wrote {output_path}. Its outputs differ from PyTorch's by at most {max_error:.1e} of their range.")


@commands.command("calibrate")
def calibrate_embedder(
    dataset_directory: Annotated[
        Path, Argument(metavar="folder", help="Crops of people whom the embedder was not trained on.")
    ],
    layout: LayoutOption = "folders",
    subset: SubsetOption = "both",
    config_path: ConfigOption = None,
    device: DeviceOption = None,
    embedder_model: EmbedderOption = None,
) -> None:
    """Fit an embedder's link_score and name_score, print them, and write them into its model card."""
    settings = load_settings(config_path, device=device, reid=embedder_model)
    from reid.datasets.loaders import ReidDatasetConfig
    from reid.evaluation.threshold_calibration import fit_thresholds, select_calibration_samples
    from reid.inference import Embedder
    from runtime.model_card import ModelCard
    from runtime.model_files import update_card

    samples = select_calibration_samples(ReidDatasetConfig(layout=layout, directory=dataset_directory, subset=subset))
    embedder = Embedder(settings.reid, settings.device)
    card_fields = fit_thresholds(embedder, samples)
    print(json.dumps(ModelCard(**card_fields).model_dump(mode="json", by_alias=True, include=set(card_fields))))
    if embedder.weights.path.parent == WEIGHTS_DIRECTORY:
        typer.echo("The bundled model keeps its own thresholds; give these as settings to use them.", err=True)
    else:
        update_card(embedder.weights, **card_fields)


def _pull_adapted_embedder(name: str, source_directory: Path | None) -> None:
    from runtime.hub_models import find_checkpoint
    from runtime.model_card import read_card
    from runtime.model_resolver import get_merged_path

    checkpoint_path = find_checkpoint(ADAPTED_EMBEDDERS[name], source_directory)
    from reid.importers.siglip import save_merged_model

    merged_path = get_merged_path(name)
    save_merged_model(checkpoint_path, get_adapter_path(name), merged_path)
    print(f"{name} is ready. {read_card(merged_path).license}.")


def _get_model_spec(task: str) -> "ModelSpec":
    from detector.spec import DETECTOR_SPEC
    from reid.spec import REID_SPEC

    return DETECTOR_SPEC if task == "detector" else REID_SPEC
