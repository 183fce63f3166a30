"""Checkpoints of ultralytics. That library builds the network from the stored architecture and never opens the file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detector.constants import DYNAMIC_INPUT_SHAPE
from detector.importers.checkpoint import find_person_class
from runtime.checkpoints import PickledObject
from runtime.common.errors import MissingExtraError, UserError
from runtime.model_card import ModelCard
from runtime.process_setup import configure_environment

DETR_CLASS_NAME = "RTDETRDetectionModel"
DETR_INPUT_SHAPE = (1, 3, 640, 640)
# The class name in a checkpoint -> the class in ultralytics.nn.tasks that builds the network.
BUILDER_CLASS_NAMES = {
    "DetectionModel": "DetectionModel",
    "SegmentationModel": "SegmentationModel",
    "PoseModel": "PoseModel",
    DETR_CLASS_NAME: DETR_CLASS_NAME,
    "YOLOv10DetectionModel": "DetectionModel",
}


class UltralyticsDetector(nn.Module):
    """Wraps an ultralytics network, so that it returns the boxes of a single class in the format of `Yolo`."""

    def __init__(self, class_name: str, architecture: dict[str, Any], person_class: int) -> None:
        super().__init__()
        configure_environment()  # ultralytics reads its offline and safe-loading variables at import
        try:
            from ultralytics.nn import tasks
        except ModuleNotFoundError:
            raise MissingExtraError("an ultralytics detector", "ultralytics") from None
        self.model = getattr(tasks, BUILDER_CLASS_NAMES[class_name])(architecture, verbose=False)
        self._detr = class_name == DETR_CLASS_NAME
        self._person = person_class
        self.model.model[-1].dynamic = not self._detr  # prevents the head from caching the grid of an input size

    def forward(self, images: Tensor) -> Tensor:
        """RGB / 255, NCHW -> (n, candidates, 5) of x1, y1, x2, y2 in pixels and score, before NMS."""
        output = self.model(images)
        while not isinstance(output, Tensor):
            output = output[0]
        if self._detr:  # (n, candidates, 6): a normalized box, a score and a class
            boxes = output[..., :4] * DETR_INPUT_SHAPE[2]
            scores = output[..., 4] * (output[..., 5] == self._person)
        else:  # (n, 4 + classes, candidates): a box and the score of each class
            boxes = output[:, :4].transpose(1, 2)
            scores = output[:, 4 + self._person]
        centers = boxes[..., :2].float()
        half_sizes = boxes[..., 2:].float() / 2
        return torch.cat([centers - half_sizes, centers + half_sizes, scores[..., None].float()], 2)


def build_ultralytics_detector(options: dict[str, Any]) -> UltralyticsDetector:
    """Build an untrained network from the `network.ultralytics` entry of a model card."""
    return UltralyticsDetector(class_name=options["kind"], architecture=options["plan"], person_class=options["person"])


def convert_ultralytics_model(model: PickledObject, path: Path) -> tuple[UltralyticsDetector, ModelCard]:
    """Return the network and the card for `model`. `path` identifies the checkpoint in error messages."""
    class_name = model.class_name.rpartition(".")[2]
    if class_name not in BUILDER_CLASS_NAMES:
        raise UserError(
            f"{path} contains a {class_name}; the supported ultralytics models are {', '.join(BUILDER_CLASS_NAMES)}"
        )
    options = {"kind": class_name, "plan": model.state["yaml"], "person": find_person_class(model, path)}
    try:
        network = build_ultralytics_detector(options)
        network.model.load_state_dict(model.get_state_dict())
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{path} is fused, or has layers that the installed ultralytics lacks: {cause}") from None
    input_shape = DETR_INPUT_SHAPE if class_name == DETR_CLASS_NAME else DYNAMIC_INPUT_SHAPE
    return network, ModelCard(network={"ultralytics": options}, input_shape=input_shape)
