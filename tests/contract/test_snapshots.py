"""The public contract, pinned as snapshots. Prose, such as descriptions and help text, is not part of it.

After a deliberate addition, run these tests with UPDATE_SNAPSHOTS=1 and review the diff.
"""

import json
import os
from pathlib import Path

import pytest
import sqlalchemy as sa
import torch
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy.dialects import postgresql, sqlite

from app.cli.main import cli
from app.settings import Settings
from detector.models.yolov7 import Yolo
from detector.training.annotations import DetectionDatasetConfig
from detector.training.crop_sampler import CropConfig
from detector.training.recipe import DetectorRecipe
from gallery.db.schema import tables
from reid.datasets.loaders import ReidDatasetConfig
from reid.models.config import EmbedderConfig
from reid.models.factory import build_embedder
from reid.training.losses import LossConfig
from reid.training.recipe import ReidRecipe

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
PROSE_KEYS = ("description", "summary")
EMBEDDER_OPTIONS = {
    "resnet15": {"backbone": "resnet15"},
    "siglip2-base": {"backbone": "siglip2-base"},
    "siglip2-base-ensemble": {"backbone": "siglip2-base-ensemble"},
    "resnet18-stripes": {"fine_stripes": True},
    "resnet50": {"backbone": "resnet50", "residual_attention": True, "mas": True, "stripes": 2},
    "osnet_ibn_x1_0": {"backbone": "osnet_ibn_x1_0", "stripes": 6},
    "osnet_ain_x1_0": {"backbone": "osnet_ain_x1_0", "head": "torchreid", "attention": "false"},
}


def assert_matches_snapshot(name, actual):
    path = SNAPSHOT_DIRECTORY / f"{name}.json"
    serialized = json.dumps(actual, indent=1, sort_keys=True, default=str) + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(serialized)
    assert json.loads(serialized) == json.loads(path.read_text())


def remove_prose(node):
    if isinstance(node, list):
        return [remove_prose(item) for item in node]
    if isinstance(node, dict):
        return {
            key: remove_prose(value)
            for key, value in node.items()
            if not (key in PROSE_KEYS and isinstance(value, str))
        }
    return node


def describe_parameter(parameter):
    is_argument = parameter.param_type_name == "argument"
    name = (parameter.metavar or parameter.name).lower() if is_argument else "/".join(parameter.opts)
    kind = parameter.type_descriptor.annotation
    kind_name = kind.__name__ if isinstance(kind, type) else kind
    return f"{name}: {kind_name}, nargs={parameter.nargs}, required={parameter.required}, default={parameter.default}"


def describe_commands(command, path):
    described = {path: [describe_parameter(parameter) for parameter in command.params]}
    for name, subcommand in getattr(command, "commands", {}).items():
        described |= describe_commands(subcommand, f"{path} {name}")
    return described


def list_recipe_keys(recipe_type):
    return sorted(recipe_type.list_keys())


def describe_tensors(network):
    """In order, since published checkpoints are matched to layers by position."""
    return [f"{name} {list(tensor.shape)}" for name, tensor in network.state_dict().items()]


def test_openapi_and_metrics(start_app):
    with start_app() as client:
        assert_matches_snapshot("openapi", remove_prose(client.get("/openapi.json").json()))
        paths = client.get("/openapi.json").json()["paths"]
        for path, operations in paths.items():
            for method in operations.keys() if path != "/v1/events" else ():
                client.request(method, path.replace("{id}", "999999").replace("{name}", "missing"))
        client.get("/v1/events", params={"after": -1})
        families = list(text_string_to_metric_families(client.get("/metrics").text))
    families = [family for family in families if family.name.startswith("crosscam")]
    samples = [sample for family in families for sample in family.samples]
    labels = {
        family.name: [family.type, *sorted({label for sample in family.samples for label in sample.labels})]
        for family in families
    }
    route_labels = sorted({sample.labels["route"] for sample in samples if "route" in sample.labels})
    assert_matches_snapshot("metrics", {"metrics": labels, "route_labels": route_labels})


def test_commands():
    assert_matches_snapshot("commands", describe_commands(typer.main.get_command(cli), "crosscam"))


def test_settings():
    assert_matches_snapshot("settings", {name: field.default for name, field in Settings.model_fields.items()})


def test_recipe_keys():
    recipe_types = {
        "detector": DetectorRecipe,
        "detector.sets": DetectionDatasetConfig,
        "detector.crops": CropConfig,
        "reid": ReidRecipe,
        "reid.sets": ReidDatasetConfig,
        "reid.losses": LossConfig,
    }
    assert_matches_snapshot("recipes", {name: list_recipe_keys(kind) for name, kind in recipe_types.items()})


@pytest.mark.parametrize("dialect", [sqlite.dialect(), postgresql.dialect()], ids=lambda dialect: dialect.name)
def test_ddl(dialect):
    statements = [sa.schema.CreateTable(table) for table in tables.tables.values()]
    statements += [sa.schema.CreateIndex(index) for table in tables.tables.values() for index in table.indexes]
    ddl = sorted(" ".join(str(statement.compile(dialect=dialect)).split()) for statement in statements)
    assert_matches_snapshot(f"ddl-{dialect.name}", ddl)


def test_state_dict_keys():
    with torch.device("meta"):
        networks = {size: Yolo(size, True) for size in ("yolov7-nano", "yolov7-tiny", "yolov7")}
        networks |= {name: build_embedder(EmbedderConfig(**options)) for name, options in EMBEDDER_OPTIONS.items()}
    assert_matches_snapshot("state-dicts", {name: describe_tensors(network) for name, network in networks.items()})
