"""A camera is live only while its frames are analyzed and its sightings are stored."""

import logging
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest
import sqlalchemy as sa

from app.services import ingest_loop, update_writer
from app.services.camera_service import CameraService
from app.services.update_writer import UpdateWriter
from gallery.db import schema
from gallery.repositories import change_log
from gallery.repositories.cameras import LOCKED_REASON, save_camera
from runtime.common import failure_log
from runtime.common.records import Camera
from tests.support.factories import (
    ANN,
    BOB,
    DIMENSIONS,
    THRESHOLDS,
    get_sightings_by_key,
    make_sighting_update,
    open_gallery,
)
from tests.support.processes import wait_until
from tracking.association.associator import IdentityAssociator
from tracking.engines import analysis_monitor, local
from tracking.engines.analysis_monitor import AnalysisMonitor
from tracking.pipeline.frame_processor import FrameDetections
from tracking.pipeline.model_bundle import ModelBundle
from tracking.pipeline.pipeline import Pipeline
from tracking.single_camera.motion_detector import compute_thumbnail
from tracking.video.frame import Frame
from tracking.video.frame_buffer import CpuFrameBuffer

CAMERA_NAMES = ("door", "hall")


def generate_static_frames(camera, _path):
    """A scene without motion, in which the pipeline skips the detector on most frames."""
    decoded = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 128, np.uint8), "rgb24")
    while True:
        yield Frame(camera, time.time(), decoded)
        time.sleep(0.05)


class MockFrameProcessor:
    """Calls `on_detect` for each frame, and detects nobody."""

    batch_size = 4
    uses_gpu_decoding = False
    compute_thumbnail = staticmethod(compute_thumbnail)

    def __init__(self):
        self.on_detect = lambda frame: None

    def detect_people(self, frames, min_score):
        for frame in frames:
            self.on_detect(frame)
            yield FrameDetections(CpuFrameBuffer(frame.to_image()), np.empty((0, 5), np.float32))

    def embed_boxes(self, detections):
        return np.empty((0, DIMENSIONS), np.float32)


def create_pipeline(processor):
    return Pipeline(ModelBundle(None, SimpleNamespace(dimensions=DIMENSIONS), 0.5, THRESHOLDS), processor)


def raise_error(frame):
    raise RuntimeError(f"the model failed at {frame.time}")


@pytest.fixture
def sqlite_gallery(tmp_path):
    with closing(open_gallery(tmp_path / "gallery")) as gallery:
        yield gallery


@pytest.fixture
def context(sqlite_gallery, monkeypatch):
    """The camera service with a local engine and two live cameras."""
    monkeypatch.setattr("tracking.video.stream_reader.loop_video_frames", generate_static_frames)
    monkeypatch.setattr(analysis_monitor, "RECOVERY_SECONDS", 0.3)
    with sqlite_gallery.write_transaction() as connection:
        for name in CAMERA_NAMES:
            save_camera(connection, Camera(name, f"{name}.mp4"))
    processor = MockFrameProcessor()
    associator = IdentityAssociator(sqlite_gallery, THRESHOLDS)
    engine = local.LocalEngine(create_pipeline(processor), 30)
    with closing(CameraService(sqlite_gallery, associator, engine)) as service:
        context = SimpleNamespace(
            service=service, processor=processor, gallery=sqlite_gallery, associator=associator, engine=engine
        )
        wait_until(lambda: get_states(context) == ["live", "live"])
        yield context


@pytest.fixture
def short_intervals(monkeypatch):
    monkeypatch.setattr(ingest_loop, "FLUSH_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(local, "PROBE_INTERVAL_SECONDS", 0)


def get_states(context):
    return [status.health.state for status in context.service.list_statuses()]


def list_events(context, kind):
    with context.gallery.read_transaction() as connection:
        return [event.details for event in change_log.list_events(connection, 0, 1000) if event.kind == kind]


def test_failing_detector_takes_cameras_offline_within_10_seconds_until_recovery(context, caplog):
    assert context.service.get_failure() is None
    context.processor.on_detect = raise_error
    wait_until(lambda: len(list_events(context, "camera_offline")) == 2, 10)
    for status in context.service.list_statuses():
        assert (status.health.state, status.health.fps) == ("offline", None)
    for event in list_events(context, "camera_offline"):
        assert event["cause"] == "analysis"
        assert "RuntimeError: the model failed" in event["reason"]
    assert "analysis" in context.service.get_failure()
    assert context.engine.get_preview("door") is None

    context.processor.on_detect = lambda frame: None
    wait_until(lambda: len(list_events(context, "camera_online")) == 2)
    assert get_states(context) == ["live", "live"]
    assert context.service.get_failure() is None
    assert len(list_events(context, "camera_offline")) == 2
    assert len([record for record in caplog.records if record.exc_info]) == 1


def test_failing_frame_does_not_drop_other_frames_of_its_batch(short_intervals, context):
    def fail_on_door(frame):
        if frame.camera == "door":
            raise_error(frame)

    context.processor.on_detect = fail_on_door
    wait_until(lambda: get_states(context) == ["offline", "live"])
    assert context.service.get_failure() is None

    context.engine.close()  # the batch below is run by this thread, so that its composition is known
    readers = [MockStreamReader(name) for name in CAMERA_NAMES]
    frames = {reader: next(generate_static_frames(reader.name, None)) for reader in readers}
    context.engine._schedule = readers
    context.engine._submit_batch(frames)
    context.engine._collect_results(flush=True)
    assert [len(reader.analysis_timings) for reader in readers] == [0, 1]


class MockStreamReader:
    def __init__(self, name):
        self.name = name
        self.monitor = AnalysisMonitor()
        self.analysis_timings = []


def test_hung_detector_takes_cameras_offline(short_intervals, context, monkeypatch):
    release_event = threading.Event()
    with ExitStack() as stack:
        stack.callback(release_event.set)
        context.processor.on_detect = lambda frame: release_event.wait()
        patch = stack.enter_context(monkeypatch.context())
        patch.setattr(local, "HEARTBEAT_TIMEOUT_SECONDS", 0.3)
        wait_until(lambda: len(list_events(context, "camera_offline")) == 2)
        assert "has not responded" in list_events(context, "camera_offline")[0]["reason"]
        assert get_states(context) == ["offline", "offline"]
        assert context.service.get_failure()
    wait_until(lambda: get_states(context) == ["live", "live"])


def test_camera_with_rejected_updates_is_offline(short_intervals, context, monkeypatch):
    monkeypatch.setattr(update_writer, "FAILURE_TIMEOUT_SECONDS", 0)
    context.service._ingest_loop._writer.add_updates([replace(make_sighting_update("a", ANN), embedding=None)])
    (event,) = wait_until(lambda: list_events(context, "camera_offline"))
    assert (event["camera"], event["cause"]) == ("door", "storage")
    context.service._ingest_loop._writer.add_updates([make_sighting_update("b", BOB)])
    wait_until(lambda: get_states(context) == ["live", "live"])
    assert set(get_sightings_by_key(context.gallery)) == {"b"}


def test_camera_with_undecryptable_url_is_not_connected(short_intervals, context):
    with context.gallery.write_transaction() as connection:
        connection.execute(schema.cameras.update().values(encrypted_url="unknown").filter_by(name="door"))
    (event,) = wait_until(lambda: list_events(context, "camera_offline"))
    assert (event["camera"], event["reason"]) == ("door", LOCKED_REASON)
    assert set(context.engine._readers) == {"hall"}


def test_invalid_update_blocks_no_other_and_is_discarded_after_timeout(sqlite_gallery, monkeypatch):
    writer = UpdateWriter(IdentityAssociator(sqlite_gallery, THRESHOLDS))
    updates = [make_sighting_update(key, ANN, start=10.0 * index) for index, key in enumerate("abcde")]
    updates[1] = replace(updates[1], embedding=None)
    writer.add_updates(updates)
    writer.flush_updates()
    assert set(get_sightings_by_key(sqlite_gallery)) == set("acde")
    assert writer.pending_count == 1
    monkeypatch.setattr(update_writer, "RETRY_TIMEOUT_SECONDS", 0)
    writer.flush_updates()
    assert writer.pending_count == 0


def test_updates_are_retained_while_database_is_unavailable(sqlite_gallery, monkeypatch):
    def raise_unavailable(updates):
        raise sa.exc.TimeoutError

    associator = IdentityAssociator(sqlite_gallery, THRESHOLDS)
    writer = UpdateWriter(associator)
    writer.add_updates([make_sighting_update("a", ANN)])
    monkeypatch.setattr(update_writer, "RETRY_TIMEOUT_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(associator, "store_updates", raise_unavailable)
        with pytest.raises(sa.exc.TimeoutError):
            writer.flush_updates()
    writer.flush_updates()
    assert set(get_sightings_by_key(sqlite_gallery)) == {"a"}


@pytest.mark.parametrize(
    ("outcomes", "interval_seconds", "expected_failure"),
    [("+-+++++++-++", 0.1, None), ("+-+-+-+-+-+", 0.1, "error"), ("+---", 2, "error"), ("-----++++", 1, None)],
)
def test_only_frequent_or_persistent_failures_count(outcomes, interval_seconds, expected_failure):
    monitor = AnalysisMonitor()
    for index, outcome in enumerate(outcomes):
        if outcome == "+":
            monitor.record_success(index * interval_seconds)
        else:
            monitor.record_failure(index * interval_seconds, "error")
    assert monitor.failure == expected_failure


def test_repeated_failures_are_counted_instead_of_logged(caplog, monkeypatch):
    limited_log = failure_log.FailureLog(logging.getLogger(__name__))
    for index in range(100):
        limited_log.log_exception("It failed", ValueError(index))
    limited_log.log_exception("It failed differently", KeyError())
    monkeypatch.setattr(failure_log, "LOG_INTERVAL_SECONDS", 0)
    limited_log.log_exception("It failed", ValueError())
    assert caplog.messages == [
        "It failed",
        "It failed differently",
        "It failed (99 more occurrences since the previous entry)",
    ]
