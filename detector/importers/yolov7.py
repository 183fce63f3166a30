"""Checkpoints of WongKinYiu's YOLOv7, as published or as its training script writes them."""

from pathlib import Path

import torch
from torch import Tensor

from detector.constants import DYNAMIC_INPUT_SHAPE
from detector.importers.checkpoint import find_person_class
from detector.models.heads import ANCHORS_PER_CELL, VALUES_PER_ANCHOR, IDetect
from detector.models.yolov7 import VARIANTS, Yolo
from runtime.checkpoints import PickledObject, match_tensors_by_order
from runtime.common.errors import UserError
from runtime.model_card import ModelCard

SATURATED_LOGIT = 20.0  # its sigmoid is 1 in float32
FIRST_CLASS_CHANNEL = 5  # after x, y, width, height and objectness


def convert_yolov7_model(model: PickledObject, path: Path) -> tuple[Yolo, ModelCard]:
    """Return the network and the card for `model`. `path` identifies the checkpoint in error messages."""
    source_state = model.get_state_dict()
    layer_class_names = {layer.class_name.rpartition(".")[2] for _, layer in model.iterate_modules()}
    head_prefix = next((key.removesuffix("anchor_grid") for key in source_state if key.endswith("anchor_grid")), "")
    source_body = {key: tensor for key, tensor in source_state.items() if not key.startswith(head_prefix)}
    for variant_name, variant in VARIANTS.items():
        if not variant.anchors or variant.activation not in layer_class_names:
            continue
        network = Yolo(variant_name, attention=False)
        output_prefixes = [f"{name}." for name, layer in network.named_modules() if isinstance(layer, IDetect)]
        head_prefixes = (*output_prefixes, "anchors")
        target_body = {key: tensor for key, tensor in network.state_dict().items() if not key.startswith(head_prefixes)}
        state = match_tensors_by_order(target_body, source_body)
        if not state:
            continue
        anchors = source_state[f"{head_prefix}anchor_grid"]
        if anchors.numel() != len(variant.anchors):
            continue
        state["anchors"] = anchors.reshape(-1, ANCHORS_PER_CELL, 2)
        person_class = find_person_class(model, path)
        for level, prefix in enumerate(output_prefixes):
            layer_state = _extract_output_layer(source_state, head_prefix, level, person_class)
            state |= {prefix + key: tensor for key, tensor in layer_state.items()}
        network.load_state_dict(network.state_dict() | state)
        return network, ModelCard(network={"size": variant_name, "attention": False}, input_shape=DYNAMIC_INPUT_SHAPE)
    raise UserError(f"{path} is neither yolov7 nor yolov7-tiny with its batch norms unfused, as they are published")


def _extract_output_layer(
    source_state: dict[str, Tensor], head_prefix: str, level: int, person_class: int
) -> dict[str, Tensor]:
    """Return an IDetect state with the box, objectness and person channels of a Detect or IDetect head."""
    weight = source_state[f"{head_prefix}m.{level}.weight"].float()
    bias = source_state[f"{head_prefix}m.{level}.bias"].float()
    shift = source_state.get(f"{head_prefix}ia.{level}.implicit", torch.zeros(weight.shape[1])).flatten()
    scale = source_state.get(f"{head_prefix}im.{level}.implicit", torch.ones(len(bias))).flatten().float()
    channels_by_anchor = torch.arange(len(bias)).view(ANCHORS_PER_CELL, -1)
    if channels_by_anchor.shape[1] == VALUES_PER_ANCHOR:
        # With a single class, YOLOv7 neither trains nor uses the class score.
        class_channels = channels_by_anchor[:, FIRST_CLASS_CHANNEL]
        weight[class_channels] = 0
        bias[class_channels] = SATURATED_LOGIT
        scale[class_channels] = 1
    channels = channels_by_anchor[:, [*range(FIRST_CLASS_CHANNEL), FIRST_CLASS_CHANNEL + person_class]].flatten()
    return {"conv.weight": weight[channels], "conv.bias": bias[channels], "shift": shift, "scale": scale[channels]}
