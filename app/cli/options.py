"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from runtime.device import DeviceChoice

ConfigOption = Annotated[Path | None, Option("--config", help="A YAML file of settings.")]
DeviceOption = Annotated[DeviceChoice | None, Option("--device", help="auto, the default, uses a GPU if available.")]
DetectorOption = Annotated[str | None, Option("--detector", help="The detector's name or file.")]
EmbedderOption = Annotated[str | None, Option("--reid", help="The embedder's name or file.")]
HostOption = Annotated[str | None, Option("--host", help="The address to listen on; loopback by default.")]
PortOption = Annotated[int | None, Option("--port", help="The port to listen on; 8000 by default.")]
ServiceUrlOption = Annotated[str | None, Option("--url", help="The service's URL; http://127.0.0.1:8000 by default.")]
BoxOption = Annotated[str | None, Option("--box", help="The person's bounding box, as x1,y1,x2,y2.")]
ModeOption = Annotated[
    Literal["auto", "scene", "crop"], Option("--mode", help="Whether an image is a scene or a crop of a single person.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON only.")]
DataDirectoryOption = Annotated[Path | None, Option("--data", help="The data directory; crosscam-data by default.")]
LayoutOption = Annotated[
    str,
    Option(
        "--layout",
        help="market1501, dukemtmc, msmt17, cuhk01, cuhk02, cuhk03-labelled, cuhk03-detected, viper or folders.",
    ),
]
SubsetOption = Annotated[
    Literal["both", "first", "second"], Option("--half", help="Use only every other person of the dataset.")
]
RayAddressOption = Annotated[
    str | None, Option("--ray", help="Track on a Ray cluster: its head's HOST:PORT, or local to start a cluster.")
]
StoreUrlOption = Annotated[
    str | None, Option("--store", help="A PostgreSQL URL; SQLite in the data directory by default.")
]
