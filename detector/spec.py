"""The detector's model specification. PyTorch is imported only when a network is built or converted."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.model_card import ModelCard
from runtime.model_spec import ModelSpec

if TYPE_CHECKING:
    from torch import nn


def _build_network(options: dict[str, Any]) -> "nn.Module":
    if "ultralytics" in options:
        from detector.importers.ultralytics import build_ultralytics_detector

        return build_ultralytics_detector(options["ultralytics"])
    from detector.models.yolov7 import Yolo

    return Yolo(**options)


def _convert_checkpoint(path: Path) -> tuple["nn.Module", ModelCard]:
    from detector.importers.checkpoint import read_pickled_model
    from detector.importers.ultralytics import convert_ultralytics_model
    from detector.importers.yolov7 import convert_yolov7_model

    model = read_pickled_model(path)
    if model.class_name.startswith("ultralytics."):
        return convert_ultralytics_model(model, path)
    return convert_yolov7_model(model, path)


DETECTOR_SPEC = ModelSpec(
    task="detector",
    output_name="boxes",
    mean=(0, 0, 0),
    std=(255, 255, 255),
    build_network=_build_network,
    convert_checkpoint=_convert_checkpoint,
)
