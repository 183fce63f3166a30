"""Batching, look-ahead, error handling and embedding reuse in the pipeline."""

from unittest import mock

import numpy as np
import pytest

from app.demo_data import load_sample_image
from runtime.common.images import resize_image
from tests.support.factories import ANN, THRESHOLDS
from tests.support.media import make_frame, render_frame
from tracking.pipeline.frame_processor import FrameDetections
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.pipeline import Pipeline
from tracking.single_camera.config import TrackerConfig
from tracking.single_camera.motion_detector import compute_thumbnail
from tracking.video.frame_buffer import CpuFrameBuffer


class FakeProcessor:
    """Detects one person in every frame, and fails on the frames of the camera "broken"."""

    batch_size = 4
    uses_gpu_decoding = False
    compute_thumbnail = staticmethod(compute_thumbnail)

    def __init__(self, fails_on_submit=False):
        self.embedding_batch_sizes = []
        self._fails_on_submit = fails_on_submit

    def detect_people(self, frames, min_score):
        results = map(self._detect_person, frames)
        return iter(list(results)) if self._fails_on_submit else results

    def embed_boxes(self, frame_detections):
        box_count = sum(len(boxes) for _, boxes in frame_detections)
        self.embedding_batch_sizes.append(box_count)
        return np.tile(ANN, (box_count, 1))

    def _detect_person(self, frame):
        if frame.camera == "broken":
            raise RuntimeError("the detector failed")
        return FrameDetections(CpuFrameBuffer(frame.to_image()), np.array([[20, 10, 50, 80, 0.9]]))


def create_fake_pipeline(**processor_options):
    return Pipeline(ModelBundle(None, None, 0.5, THRESHOLDS), FakeProcessor(**processor_options))


def make_frames(frame_number, *cameras):
    return [make_frame(render_frame(frame_number), frame_number / 10, camera) for camera in cameras]


def test_newest_batch_stays_queued_until_flushed():
    pipeline = create_fake_pipeline()
    pipeline.submit_frames(make_frames(0, "door"))
    assert pipeline.collect_results() == []
    pipeline.submit_frames(make_frames(1, "door"))
    assert [result.frame.time for result in pipeline.collect_results()] == [0]
    assert [result.frame.time for result in pipeline.collect_results(flush=True)] == [0.1]


def test_static_frame_has_a_result_without_observations():
    pipeline = create_fake_pipeline()
    pipeline.submit_frames([make_frame(render_frame(0), timestamp) for timestamp in (0, 0.1)])
    tracked, skipped = pipeline.collect_results(flush=True)
    assert len(tracked.observations) == 1
    assert (skipped.observations, skipped.error) == (None, None)


def test_embeddings_are_batched_across_cameras():
    pipeline = create_fake_pipeline()
    pipeline.submit_frames(make_frames(0, "a", "b", "c", "d", "e") + make_frames(1, "a", "e"))
    pipeline.collect_results(flush=True)
    assert pipeline.processor.embedding_batch_sizes == [4, 2, 1]


@pytest.mark.parametrize("fails_on_submit", [False, True])
def test_batch_error_is_raised_without_a_callback(fails_on_submit):
    pipeline = create_fake_pipeline(fails_on_submit=fails_on_submit)
    pipeline.submit_frames(make_frames(0, "broken"))
    with pytest.raises(RuntimeError, match="detector failed"):
        pipeline.collect_results(flush=True)


@pytest.mark.parametrize("fails_on_submit", [False, True])
def test_failed_batch_is_retried_per_frame_before_later_batches(fails_on_submit):
    pipeline = create_fake_pipeline(fails_on_submit=fails_on_submit)
    pipeline.submit_frames(make_frames(0, "door", "broken"))
    pipeline.submit_frames(make_frames(1, "door"))
    batch_errors = []
    retried, failed, later = pipeline.collect_results(flush=True, on_batch_error=batch_errors.append)
    assert len(batch_errors) == 1
    assert (failed.frame.camera, failed.observations, str(failed.error)) == ("broken", None, "the detector failed")
    assert [result.observations[0].time for result in (retried, later)] == [0, 0.1]


def test_tracks_survive_abrupt_camera_motion(models):
    image = resize_image(load_sample_image(), 608, 810)
    frames = []
    for index in range(24):
        left = 50 * (index // 4 % 2)
        frames.append(make_frame(image[200:744, left : left + 512], index / 10))

    def is_foreground_person(box):
        left, top, _, bottom, _ = box
        return bottom - top > 300 and 90 < left < 200

    pipeline = Pipeline(models)
    pipeline.submit_frames(frames)
    keys_by_frame = [
        {observation.key for observation in result.observations if is_foreground_person(observation.box)}
        for result in pipeline.collect_results(flush=True)
        if result.observations is not None
    ]
    assert keys_by_frame[0]
    assert all(keys_by_frame[0] <= keys for keys in keys_by_frame)


def test_embedding_reuse_saves_crops_without_changing_sightings(models, track_sample_videos):
    def track_and_count_crops(**config_fields):
        config = TrackerConfig(models.min_score, models.thresholds.association_threshold, **config_fields)
        with mock.patch.object(models.embedder, "embed", wraps=models.embedder.embed) as embed:
            updates = track_sample_videos(Pipeline(models, config=config))
        return updates, sum(len(call.args[0]) for call in embed.call_args_list)

    updates, crop_count = track_and_count_crops()
    expected_updates, crop_count_without_reuse = track_and_count_crops(reuse_max_age_seconds=0)
    assert crop_count < 0.6 * crop_count_without_reuse
    assert updates
    for update, expected in zip(updates, expected_updates, strict=True):
        assert abs(update.start - expected.start) < 0.15
        assert abs(update.end - expected.end) < 0.15
        assert update.embedding @ expected.embedding > 0.98
