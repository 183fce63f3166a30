"""Third-party reference implementations, to compare against and to write checkpoints in their published formats."""

import importlib.util
from pathlib import Path

import torch
from torch import nn

ANCHORS = [[11, 17, 20, 35, 41, 27], [35, 74, 77, 54, 70, 150], [140, 111, 190, 240, 460, 400]]


def load_torchreid_module(relative_path):
    """Load a single file of torchreid, because importing the package needs libraries that it does not declare."""
    path = Path(importlib.util.find_spec("torchreid").origin).parent / "reid" / relative_path
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def calibrate_norm_layers(network, images):
    """Fit the normalization statistics of an untrained network to `images`, so that every layer affects its output."""
    for layer in network.modules():
        if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.InstanceNorm2d)):
            layer.momentum = 1
            nn.init.uniform_(layer.weight, 0.3, 0.6)
            nn.init.uniform_(layer.bias, 0.2, 0.6)
    with torch.no_grad():
        network.train()(images)
    return network.eval()


class _LayerTable:
    """Builds the rows of a YOLOv7 model configuration. Each method returns the index of the last row that it adds."""

    def __init__(self, activation):
        self.activation = activation
        self.rows = []

    def add_layer(self, source, layer_type, *arguments):
        self.rows.append([source, 1, layer_type, list(arguments)])
        return len(self.rows) - 1

    def add_conv(self, channels, kernel_size=1, stride=1, source=-1):
        return self.add_layer(source, "Conv", channels, kernel_size, stride, None, 1, self.activation)

    def add_concat(self, sources):
        return self.add_layer(sources, "Concat", 1)

    def add_elan(self, branch_channels, inner_channels, depth, concat_sources, out_channels):
        self.add_conv(branch_channels)
        self.add_conv(branch_channels, source=-2)
        for _ in range(depth):
            self.add_conv(inner_channels, 3)
        self.add_concat(concat_sources)
        return self.add_conv(out_channels)

    def add_downsampling(self, branch_channels, *skip_sources):
        self.add_layer(-1, "MP")
        self.add_conv(branch_channels)
        self.add_conv(branch_channels, source=-3)
        self.add_conv(branch_channels, 3, 2)
        return self.add_concat([-1, -3, *skip_sources])

    def add_upsampling(self, channels, lateral_source):
        self.add_conv(channels)
        self.add_layer(-1, "nn.Upsample", None, 2, "nearest")
        self.add_conv(channels, source=lateral_source)
        return self.add_concat([-1, -2])


def _build_full_table():
    """Return the layers of YOLOv7 without its head, and the indexes of the head's inputs."""
    table = _LayerTable(True)

    def add_neck_block(channels):
        return table.add_elan(channels, channels // 2, 4, [-1, -2, -3, -4, -5, -6], channels)

    for channels, stride in ((32, 1), (64, 2), (64, 1), (128, 2)):
        table.add_conv(channels, 3, stride)
    table.add_elan(64, 64, 4, [-1, -3, -5, -6], 256)
    stage_outputs = []
    for branch_channels, inner_channels in ((128, 128), (256, 256), (512, 256)):
        table.add_downsampling(branch_channels)
        stage_outputs.append(table.add_elan(inner_channels, inner_channels, 4, [-1, -3, -5, -6], 4 * inner_channels))

    top_down_p5 = table.add_layer(-1, "SPPCSPC", 512)
    table.add_upsampling(256, stage_outputs[1])
    top_down_p4 = add_neck_block(256)
    table.add_upsampling(128, stage_outputs[0])
    neck_outputs = [add_neck_block(128)]
    for channels, skip_source in ((256, top_down_p4), (512, top_down_p5)):
        table.add_downsampling(channels // 2, skip_source)
        neck_outputs.append(add_neck_block(channels))
    head_inputs = [
        table.add_layer(source, "RepConv", channels, 3, 1)
        for source, channels in zip(neck_outputs, (256, 512, 1024), strict=True)
    ]
    return table, head_inputs


def _build_tiny_table():
    """Return the layers of YOLOv7-tiny without its head, and the indexes of the head's inputs."""
    table = _LayerTable("nn.LeakyReLU(0.1)")

    def add_block(channels):
        return table.add_elan(channels // 2, channels // 2, 2, [-1, -2, -3, -4], channels)

    table.add_conv(32, 3, 2)
    table.add_conv(64, 3, 2)
    add_block(64)
    stage_outputs = []
    for channels in (128, 256, 512):
        table.add_layer(-1, "MP")
        stage_outputs.append(add_block(channels))

    # Spatial pyramid pooling.
    table.add_conv(256)
    table.add_conv(256, source=-2)
    for source, kernel_size in ((-1, 5), (-2, 9), (-3, 13)):
        table.add_layer(source, "SP", kernel_size)
    table.add_concat([-1, -2, -3, -4])
    table.add_conv(256)
    table.add_concat([-1, -7])
    top_down_p5 = table.add_conv(256)

    table.add_upsampling(128, stage_outputs[1])
    top_down_p4 = add_block(128)
    table.add_upsampling(64, stage_outputs[0])
    neck_outputs = [add_block(64)]
    for channels, skip_source in ((128, top_down_p4), (256, top_down_p5)):
        table.add_conv(channels, 3, 2)
        table.add_concat([-1, skip_source])
        neck_outputs.append(add_block(channels))
    head_inputs = [
        table.add_conv(channels, 3, source=source)
        for source, channels in zip(neck_outputs, (128, 256, 512), strict=True)
    ]
    return table, head_inputs


def save_yolov7_checkpoint(size, head, class_names, path):
    """Return the reference network with random weights, and save it as YOLOv7 does: pickled, in float16."""
    from yolov7_package.models.yolo import Model

    torch.manual_seed(0)
    table, head_inputs = _build_full_table() if size == "yolov7" else _build_tiny_table()
    table.add_layer(head_inputs, head, "nc", "anchors")
    scales = {"depth_multiple": 1, "width_multiple": 1}
    model = Model({"nc": len(class_names), "anchors": ANCHORS, "backbone": table.rows, "head": [], **scales})
    for name, parameter in model.model[-1].named_parameters():
        is_implicit_multiplier = name.startswith("im")
        nn.init.normal_(parameter, 1 if is_implicit_multiplier else 0, 0.1)
    model.names = class_names
    calibrate_norm_layers(model, torch.rand(2, 3, 96, 96))
    torch.save({"epoch": -1, "best_fitness": torch.rand(1).numpy(), "model": model.half(), "ema": None}, path)
    return model.float()
