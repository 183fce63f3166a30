"""Build the models, the gallery and the tracking engine from the settings."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.settings import Settings
from detector.inference import Detector
from gallery.gallery import Gallery
from gallery.index.gpu_replica import configure_gpu_index
from reid.inference import Embedder
from runtime.backends.base import ThreadConfig
from runtime.device import Device
from runtime.process_setup import configure_allocator, count_usable_cores, limit_library_threads
from tracking.association.thresholds import resolve_thresholds
from tracking.engines.base import Engine
from tracking.engines.local import LocalEngine
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.pipeline import Pipeline
from tracking.video.gpu_decoder import configure_gpu_decoding

if TYPE_CHECKING:
    from tracking.engines.ray_cluster.workers import WorkerConfig

MAX_INFERENCE_STREAMS = 8
SECONDS_PER_HOUR = 3600
# The settings that a worker receives. Its results depend only on these, the weights and the video.
WORKER_SETTINGS = {"detector", "reid", "max_fps", "min_score", "min_height", "link_score", "name_score"}


def load_models(settings: Settings) -> ModelBundle:
    """Configure the process, and load the detector and the embedder with thread counts that suit tracking."""
    configure_process(settings)
    return bundle_models(settings, load_detector(settings), load_embedder(settings))


def configure_process(settings: Settings) -> None:
    """Set the libraries' thread counts and the allocator, and choose the device for decoding and for the index."""
    limit_library_threads()
    configure_allocator()
    configure_gpu_decoding(settings.device)
    configure_gpu_index(settings.device)


def load_detector(settings: Settings) -> Detector:
    thread_count = settings.threads or count_usable_cores()
    stream_count = min(thread_count, max(2, thread_count // 2), MAX_INFERENCE_STREAMS)
    return Detector(settings.detector, settings.device, settings.min_height, ThreadConfig(thread_count, stream_count))


def load_embedder(settings: Settings) -> Embedder:
    thread_count = settings.threads or count_usable_cores()
    return Embedder(settings.reid, settings.device, ThreadConfig(thread_count))


def bundle_models(settings: Settings, detector: Detector, embedder: Embedder) -> ModelBundle:
    thresholds = resolve_thresholds(
        embedder,
        association_window_seconds=settings.reach_hours * SECONDS_PER_HOUR,
        association_threshold=settings.link_score,
        name_threshold=settings.name_score,
    )
    return ModelBundle(detector, embedder, settings.min_score, thresholds)


def open_gallery(
    data_directory: Path, embedder: Embedder, reindex: bool = False, url: str | None = None
) -> closing[Gallery]:
    """`url` selects PostgreSQL. With `reindex`, embeddings from a different embedder are recomputed."""
    return closing(Gallery(data_directory, embedder.weights, embedder.dimensions, embedder.embed, reindex, url))


def open_engine(settings: Settings, models: ModelBundle) -> Engine:
    if settings.ray:
        from tracking.engines.ray_cluster.engine import ClusterEngine

        return ClusterEngine(settings.ray, build_worker_config(settings, models), settings.cameras_per_worker)
    return LocalEngine(Pipeline(models), settings.max_fps)


def build_worker_config(settings: Settings, models: ModelBundle) -> "WorkerConfig":
    from tracking.engines.ray_cluster.workers import WorkerConfig, get_fingerprints

    worker_settings = settings.model_dump(include=WORKER_SETTINGS)
    for name in ("detector", "reid"):
        model_path = Path(worker_settings[name])
        if model_path.is_file():  # A worker has a different working directory.
            worker_settings[name] = str(model_path.absolute())
    model_loader = partial(_load_worker_models, worker_settings)
    return WorkerConfig(model_loader, get_fingerprints(models), settings.device, settings.threads, settings.max_fps)


def _load_worker_models(worker_settings: dict[str, Any], device: Device, thread_count: int) -> ModelBundle:
    """`model_construct` ignores the CROSSCAM_* variables of the worker's node."""
    return load_models(Settings.model_construct(**worker_settings, device=device, threads=thread_count))
