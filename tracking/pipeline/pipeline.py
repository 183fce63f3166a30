"""Turn frames into sighting updates. The command line, the service and the cluster all run this pipeline."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from runtime.common.records import IgnoreRegion, SightingUpdate
from runtime.common.types import FloatArray
from tracking.pipeline.frame_processor import FrameDetections, FrameProcessor
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.processor_factory import create_frame_processor
from tracking.single_camera.config import TrackerConfig
from tracking.single_camera.detections import Detections
from tracking.single_camera.ignore_regions import compute_keep_mask
from tracking.single_camera.motion_detector import MotionDetector
from tracking.single_camera.sighting_builder import Observation
from tracking.single_camera.sighting_manager import SightingManager
from tracking.single_camera.tracker import EmbedFunction, Tracker
from tracking.video.frame import Frame
from tracking.video.frame_buffer import FrameBuffer

MAX_PENDING_BATCHES = 1  # left in the detector by collect_results, so that detection overlaps with tracking


@dataclass(frozen=True)
class FrameResult:
    frame: Frame
    observations: list[Observation] | None  # None if the frame was skipped for lack of motion, or if it failed
    error: Exception | None = None


@dataclass
class _CameraState:
    motion_detector: MotionDetector
    tracker: Tracker
    sighting_manager: SightingManager


@dataclass
class _PendingBatch:
    """Submitted frames whose detection has started. The dictionaries are keyed by the index in `frames`."""

    frames: list[Frame]
    camera_motions: dict[int, FloatArray] = field(default_factory=dict)  # of the frames that are not skipped
    detections: Iterator[FrameDetections] = field(default_factory=lambda: iter(()))  # of those frames, in order
    observations: dict[int, list[Observation]] = field(default_factory=dict)  # of the frames that have been tracked
    submit_error: Exception | None = None


@dataclass(frozen=True)
class _DetectedFrame:
    index: int  # in its batch
    frame: Frame
    buffer: FrameBuffer
    detections: Detections


class Pipeline:
    """Motion detection, person detection, embedding and tracking for any number of cameras.

    Call `submit_frames` and `collect_results` alternately, and `drain_updates` periodically. The pipeline is not
    thread-safe, and never accesses the gallery.
    """

    def __init__(
        self, models: ModelBundle, processor: FrameProcessor | None = None, config: TrackerConfig | None = None
    ) -> None:
        """By default, `processor` suits the back ends of `models`, and `config` takes its thresholds from them."""
        self.processor = processor or create_frame_processor(models)
        self.ignore_regions: dict[str, Sequence[IgnoreRegion]] = {}  # by camera
        self._config = config or TrackerConfig(
            min_score=models.min_score, appearance_threshold=models.thresholds.association_threshold
        )
        self._cameras: dict[str, _CameraState] = {}
        self._pending_batches: deque[_PendingBatch] = deque()
        self._closed_updates: list[SightingUpdate] = []

    def submit_frames(self, frames: Sequence[Frame]) -> None:
        """Queue `frames` as one batch, and start detection on those that show motion.

        Each camera's frames must be in chronological order. An error surfaces when the batch is collected.
        """
        self._pending_batches.append(self._start_batch(frames))

    def collect_results(
        self, flush: bool = False, on_batch_error: Callable[[Exception], object] | None = None
    ) -> list[FrameResult]:
        """Track the queued batches, and return a result for each of their frames, in the order of submission.

        Unless `flush` is set, the newest MAX_PENDING_BATCHES stay queued. An error in a batch is raised, unless
        `on_batch_error` is given: then it receives the error, and the batch's untracked frames are retried separately,
        so that only the frames that fail again are lost.
        """
        max_pending_batches = 0 if flush else MAX_PENDING_BATCHES
        results = []
        while len(self._pending_batches) > max_pending_batches:
            batch = self._pending_batches.popleft()
            has_failed = False
            try:
                self._track_batch(batch)
            except Exception as error:
                if on_batch_error is None:
                    raise
                on_batch_error(error)
                has_failed = True
            for index, frame in enumerate(batch.frames):
                if has_failed and index not in batch.observations:
                    results.append(self._retry_frame(frame))
                else:
                    results.append(FrameResult(frame, batch.observations.get(index)))
        return results

    def discard_pending_frames(self) -> None:
        """Drop the queued batches without tracking them."""
        self._pending_batches.clear()

    def request_detection(self, camera: str) -> None:
        """Run the detector on the next frame of `camera`, even if that frame shows no motion."""
        self._get_camera_state(camera).motion_detector = MotionDetector(self._config.motion)

    def end_camera(self, camera: str) -> None:
        """Close the sightings of `camera` and discard its tracks. Its queued frames must have been collected."""
        if state := self._cameras.pop(camera, None):
            self._closed_updates += state.sighting_manager.drain_updates(close_all=True)

    def drain_updates(self, close_all: bool = False) -> list[SightingUpdate]:
        """Return the sightings that changed since the last call. `close_all` first ends every camera."""
        if close_all:
            for camera in list(self._cameras):
                self.end_camera(camera)
        updates = self._closed_updates
        self._closed_updates = []
        for state in self._cameras.values():
            updates += state.sighting_manager.drain_updates()
        return updates

    def _get_camera_state(self, camera: str) -> _CameraState:
        if camera not in self._cameras:
            self._cameras[camera] = _CameraState(
                MotionDetector(self._config.motion), Tracker(self._config), SightingManager(camera, self._config)
            )
        return self._cameras[camera]

    def _start_batch(self, frames: Sequence[Frame]) -> _PendingBatch:
        batch = _PendingBatch(list(frames))
        try:
            for index, frame in enumerate(frames):
                camera_motion = self._detect_motion(frame)
                if camera_motion is not None:
                    batch.camera_motions[index] = camera_motion
            selected_frames = [frames[index] for index in batch.camera_motions]
            min_score = self._config.min_score * self._config.low_confidence_ratio
            batch.detections = self.processor.detect_people(selected_frames, min_score)
        except Exception as error:
            batch.submit_error = error  # deferred, so that a retry follows the tracking of earlier batches
        return batch

    def _detect_motion(self, frame: Frame) -> FloatArray | None:
        state = self._get_camera_state(frame.camera)
        # Motion in a frame that is still queued may turn out to be a person.
        has_untracked_motion = state.tracker.last_update_time < state.motion_detector.last_motion_time
        is_occupied = bool(state.tracker.tracks) or has_untracked_motion
        return state.motion_detector.detect_motion(frame.time, self.processor.compute_thumbnail(frame), is_occupied)

    def _track_batch(self, batch: _PendingBatch) -> None:
        if batch.submit_error is not None:
            raise batch.submit_error
        for group in self._generate_embedding_groups(batch):
            embed_functions = self._prefetch_embeddings(group)
            for detected, embed_fn in zip(group, embed_functions, strict=True):
                state = self._cameras[detected.frame.camera]
                timestamp = detected.frame.time
                tracker_update = state.tracker.update(detected.detections, timestamp, embed_fn)
                batch.observations[detected.index] = state.sighting_manager.add_frame(
                    timestamp, detected.buffer, detected.detections, tracker_update
                )

    def _generate_embedding_groups(self, batch: _PendingBatch) -> Iterator[list[_DetectedFrame]]:
        """Yield consecutive frames whose crops can be embedded together, as their detections become ready.

        The boxes to embed depend on the camera's previous frame, so a group has at most one frame of each camera.
        """
        group: dict[str, _DetectedFrame] = {}
        for (index, camera_motion), (buffer, boxes) in zip(batch.camera_motions.items(), batch.detections, strict=True):
            frame = batch.frames[index]
            if frame.camera in group or len(group) == self.processor.batch_size:
                yield list(group.values())
                group = {}
            keep_mask = compute_keep_mask(boxes, buffer.size, self.ignore_regions.get(frame.camera, ()))
            detections = Detections(boxes[keep_mask], buffer.size, camera_motion * buffer.size)
            group[frame.camera] = _DetectedFrame(index, frame, buffer, detections)
        if group:
            yield list(group.values())

    def _prefetch_embeddings(self, group: Sequence[_DetectedFrame]) -> list[EmbedFunction]:
        """Embed the boxes that the trackers will request in one batch. Return an `embed_fn` for each frame."""
        requests = []
        for detected in group:
            tracker = self._cameras[detected.frame.camera].tracker
            boxes = tracker.select_boxes_to_embed(detected.detections, detected.frame.time)
            requests.append(FrameDetections(detected.buffer, boxes))
        embeddings = self.processor.embed_boxes(requests)
        end_offsets = np.cumsum([len(request.boxes) for request in requests])
        return [_create_prefetched_embed_fn(part) for part in np.split(embeddings, end_offsets[:-1])]

    def _retry_frame(self, frame: Frame) -> FrameResult:
        self.request_detection(frame.camera)
        batch = self._start_batch([frame])
        try:
            self._track_batch(batch)
        except Exception as error:
            return FrameResult(frame, None, error)
        return FrameResult(frame, batch.observations[0])


def _create_prefetched_embed_fn(embeddings: FloatArray) -> EmbedFunction:
    """`embeddings` are those of `Tracker.select_boxes_to_embed`, which are the boxes that `Tracker.update` requests."""
    return lambda _boxes: embeddings
