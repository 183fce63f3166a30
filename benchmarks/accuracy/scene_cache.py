"""Run the per-camera stage once for a scene, and cache its output so that association can be replayed in seconds.

There are three levels. Detections are keyed by the detector's weights, embeddings by both networks' weights, and the
stage's output also by the source of the per-camera modules, so a change to the tracker costs only decoding.
"""

import hashlib
import inspect
import pickle
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from app.services.ingest_loop import FLUSH_INTERVAL_SECONDS
from app.settings import Settings
from benchmarks.accuracy.identification_accuracy import extract_enrollment_crops, match_labels
from runtime.common.atomic_write import write_atomically
from runtime.common.records import Crop
from runtime.common.types import FloatArray, Image
from tracking.engines.offline import CameraResults, ResultChunk, process_sources
from tracking.pipeline.cpu_processor import CpuFrameProcessor
from tracking.pipeline.frame_processor import FrameDetections
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.pipeline import Pipeline
from tracking.single_camera.tracker import Tracker
from tracking.video.frame import Frame
from tracking.video.frame_buffer import CpuFrameBuffer
from tracking.video.source_discovery import find_sources

ENROLLMENT_CROP_COUNT = 3


@dataclass(frozen=True)
class Scene:
    """A directory of <camera>.mp4 and <camera>.txt (frame,id,x,y,w,h,counted), and its per-camera results."""

    directory: Path
    chunks: list[ResultChunk]  # One second each, as for live cameras. Timestamps start at 0.
    labels: dict[str, list[tuple[int, str]]]  # By camera: the person id and sighting key of each tracked box.
    enrollment_crops: dict[str, dict[int, list[Crop]]]  # By camera and person id. Empty for a single-camera scene.


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def load_pickle(path: Path, default: Any) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else default


def save_pickle(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as file:
        pickle.dump(value, file)


def read_stage_sources() -> list[str]:
    """Return the source code of the per-camera stage."""
    module_paths = sorted(Path(inspect.getfile(Tracker)).parent.glob("*.py"))
    module_paths.append(Path(inspect.getfile(Pipeline)))
    return [path.read_text() for path in module_paths]


class KeyedFrameBuffer(CpuFrameBuffer):
    """A frame's image, with the camera name and timestamp that identify it in the cache."""

    def __init__(self, image: Image, key: tuple[str, float]) -> None:
        super().__init__(image)
        self.key = key


class CachingFrameProcessor(CpuFrameProcessor):
    """Runs a network only on the frames and boxes that are missing from `detections` and `embeddings`."""

    def __init__(
        self, models: ModelBundle, detections: dict[Any, FloatArray], embeddings: dict[Any, FloatArray]
    ) -> None:
        super().__init__(models)
        self._detections = detections
        self._embeddings = embeddings

    def detect_people(self, frames: Sequence[Frame], min_score: float) -> Iterator[FrameDetections]:
        def detect_frame(frame: Frame) -> FrameDetections:
            image = frame.to_image()
            key = (frame.camera, frame.time)
            if key not in self._detections:
                self._detections[key] = self._models.detector.detect([image], min_score)[0]
            return FrameDetections(KeyedFrameBuffer(image, key), self._detections[key])

        return self._pool.map(detect_frame, frames)

    def embed_boxes(self, frame_detections: Sequence[FrameDetections]) -> FloatArray:
        keys = []
        missing_detections = {}
        for buffer, boxes in frame_detections:
            for box in boxes:
                key = (cast(KeyedFrameBuffer, buffer).key, box.tobytes())
                keys.append(key)
                if key not in self._embeddings:
                    missing_detections[key] = FrameDetections(buffer, box[None])
        new_embeddings = super().embed_boxes(list(missing_detections.values()))
        self._embeddings.update(zip(missing_detections, new_embeddings, strict=True))
        embeddings = [self._embeddings[key] for key in keys]
        return np.array(embeddings, np.float32).reshape(-1, self._models.embedder.dimensions)


def load_scene(scene_directory: Path, models: ModelBundle, cache_directory: Path) -> Scene:
    settings = Settings()
    detector_digest = compute_digest(models.detector.weights.fingerprint, settings.min_score, settings.min_height)
    embedder_digest = compute_digest(detector_digest, models.embedder.weights.fingerprint)
    source_texts = read_stage_sources()
    association_threshold = models.thresholds.association_threshold
    stage_digest = compute_digest(embedder_digest, association_threshold, settings.max_fps, source_texts)
    directory = cache_directory / scene_directory.name
    scene_path = directory / f"scene-{stage_digest}.pickle"
    scene: Scene | None = load_pickle(scene_path, None)
    if scene:
        return scene

    detections_path = directory / f"detections-{detector_digest}.pickle"
    embeddings_path = directory / f"embeddings-{embedder_digest}.pickle"
    detections = load_pickle(detections_path, {})
    embeddings = load_pickle(embeddings_path, {})
    pipeline = Pipeline(models, CachingFrameProcessor(models, detections, embeddings))
    sources = find_sources([str(scene_directory)])
    start_times = {source.camera: 0.0 for source in sources}
    chunk_iterator = process_sources(
        pipeline, sources, start_times, settings.max_fps, threading.Event(), FLUSH_INTERVAL_SECONDS
    )
    chunks = [replace(chunk, camera_results=dict(chunk.camera_results)) for chunk in chunk_iterator]
    save_pickle(detections_path, detections)
    save_pickle(embeddings_path, embeddings)

    labels = {}
    enrollment_crops = {}
    for source in sources:
        results = CameraResults()
        for chunk in chunks:
            results.extend(chunk.camera_results.get(source.camera, CameraResults()))
        labeled_observations = match_labels(results, scene_directory / f"{source.camera}.txt")
        labels[source.camera] = [(person, observation.key) for person, observation in labeled_observations]
        if len(sources) > 1:
            enrollment_crops[source.camera] = extract_enrollment_crops(
                source, labeled_observations, models, ENROLLMENT_CROP_COUNT
            )
    scene = Scene(scene_directory, chunks, labels, enrollment_crops)
    save_pickle(scene_path, scene)
    return scene
