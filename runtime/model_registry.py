"""Named models: those bundled with the package, and published models that can be downloaded."""

from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"

BUNDLED_MODELS = {"yolov7-nano": "detector", "resnet18-stripes": "reid"}
"""The task of each model in WEIGHTS_DIRECTORY, by model name. A task may have several."""

DEFAULT_MODELS = {"detector": "yolov7-nano", "reid": "resnet18-stripes"}
"""The name of each task's default model, which must be in BUNDLED_MODELS."""


@dataclass(frozen=True)
class PublishedModel:
    task: str
    url: str
    license: str
    sha256: str


@dataclass(frozen=True)
class HubModel:
    repository: str
    sha256: str  # of its model.safetensors
    license: str


SIGLIP2_BASE = HubModel(
    "google/siglip2-base-patch16-224",
    "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
    "Apache-2.0",
)

ADAPTED_EMBEDDERS = {"siglip2-base-reid": SIGLIP2_BASE}
"""The base model of each embedder whose adapters are in WEIGHTS_DIRECTORY, by model name."""

YOLOV7_BASE_URL = "https://github.com/WongKinYiu/yolov7/releases/download/v0.1"
OSNET_BASE_URL = "https://huggingface.co/kaiyangzhou/osnet/resolve/a5c5cc037c24235cda3b21085b93ad77c9616224"
OSNET_AIN_FILE_STEM = "osnet_ain_x1_0_msmt17_256x128_amsgrad_ep50_lr0.0015_coslr_b64_fb10_softmax_labsmth_flip_jitter"
# The checksums were not computed from the files. At least two unrelated public projects pin each of them.
YOLOV7_CHECKSUMS = {
    "yolov7": "d1ac3c74eb96a3eec77949c0f37a06bc272756606ff011d9353f7abff4e0c71d",
    "yolov7-tiny": "0fa1423606133c06362ec716029dade1169d5631e83195b75d8efa66d2ee0b77",
}
OSNET_AIN_CHECKSUM = "8a07e8da38946f7cee37f4561617bf8b6d2fe8f3a4027852893ea092e46d919f"
OSNET_IMAGENET_CHECKSUMS = {
    "osnet_x1_0_imagenet": "fe2d63f9157c28a4a8d8ca29bec12d5b2988ac0346d712025789ea9174968e79",
    "osnet_x0_75_imagenet": "37add23d2ebc7a22584203d6c22976fdda0f7f29c7b7d79257ac22ae20aec809",
    "osnet_x0_5_imagenet": "f10ea9e26ee55b1a65cee3c6e88aa1ae105fe981af3e37692fa68a72fc64bf8e",
    "osnet_x0_25_imagenet": "f54941a66bad4ddd07f2907f498c810ce639ce7a1abeaf2a151f8da118d84693",
    "osnet_ibn_x1_0_imagenet": "4e6fbaa3f5e31170aae76372a9ebbe36551e4011a4ed88b139d50bc98729e23a",
}
PUBLISHED_MODELS = {
    **{
        name: PublishedModel("detector", f"{YOLOV7_BASE_URL}/{name}.pt", "GPL-3.0", sha256)
        for name, sha256 in YOLOV7_CHECKSUMS.items()
    },
    "osnet_ain_x1_0_msmt17": PublishedModel(
        "reid", f"{OSNET_BASE_URL}/{OSNET_AIN_FILE_STEM}.pth", "MIT", OSNET_AIN_CHECKSUM
    ),
    **{
        name: PublishedModel("reid", f"{OSNET_BASE_URL}/{name}.pth", "MIT", sha256)
        for name, sha256 in OSNET_IMAGENET_CHECKSUMS.items()
    },
}


def list_model_names(task: str) -> list[str]:
    """Return the names of the models for `task`: the bundled models, then those that must be pulled."""
    bundled_names = [name for name, model_task in BUNDLED_MODELS.items() if model_task == task]
    published_names = [name for name, model in PUBLISHED_MODELS.items() if model.task == task]
    adapted_names = list(ADAPTED_EMBEDDERS) if task == "reid" else []
    return bundled_names + adapted_names + published_names


def get_cache_directory() -> Path:
    return user_cache_path("crosscam", appauthor=False)


def get_adapter_path(name: str) -> Path:
    return WEIGHTS_DIRECTORY / f"{name}.adapters.safetensors"


def get_download_path(name: str) -> Path:
    """Return the path at which the published model `name` is stored once it is downloaded."""
    return get_cache_directory() / f"{name}.pt"
