"""`crosscam track --ray`."""

import json
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from app.bootstrap import build_worker_config
from app.settings import Settings
from runtime.common.errors import UserError
from tests.e2e.helpers import SHARED_DIRECTORY, measure_idf1
from tests.support.clusters import (
    filter_by_title,
    filter_running,
    get_process_tree,
    kill_process_tree,
    kill_processes,
    list_workers,
    run_command,
)
from tests.support.in_process import invoke_cli
from tests.support.processes import CROSSCAM_EXECUTABLE, find_free_port, run_crosscam, wait_until
from tracking.engines.offline import ResultChunk
from tracking.engines.ray_cluster import result_cache
from tracking.engines.ray_cluster.offline_job import OfflineTrackingJob, open_resume_directory
from tracking.engines.ray_cluster.resources import WorkerResources
from tracking.engines.ray_cluster.workers import Recording, process_recording
from tracking.video.source_discovery import Source

AGENT_TITLES = ("ray::DashboardAgent", "ray::RuntimeEnvAgent")
TASK_TITLE = "ray::process_recording"
RESUME_DIRECTORY = Path("out/.crosscam-resume")


def list_sighting_rows():
    with closing(sqlite3.connect("data/gallery.db")) as connection:
        return connection.execute("select id, key, start, identity_id, open from sightings").fetchall()


def assert_same_results(output_directory, expected_directory):
    for path in expected_directory.glob("*.txt"):
        rows = np.loadtxt(output_directory / path.name, delimiter=",")
        expected_rows = np.loadtxt(path, delimiter=",")
        np.testing.assert_array_equal(rows[:, :2], expected_rows[:, :2])
        np.testing.assert_allclose(rows, expected_rows, atol=1)


def write_cache_file(path, payload):
    path.write_bytes(len(payload).to_bytes(result_cache.LENGTH_PREFIX_BYTES) + payload)


def test_results_equal_those_of_a_single_process_after_node_failure(two_nodes, video_directory, tracking_run):
    address, _, member = two_nodes
    command = [CROSSCAM_EXECUTABLE, "track", video_directory, "--out", "out", "--ray", address, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: list_workers(member, TASK_TITLE))
            kill_process_tree(member)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert json.loads(stdout)["identities"] == 2, stderr
    assert "lost its worker" in stderr
    assert_same_results(Path("out"), tracking_run.directory / "out")
    assert not RESUME_DIRECTORY.exists()


@pytest.mark.skipif(not (SHARED_DIRECTORY / "footage/terrace").is_dir(), reason="needs ../shared/footage")
def test_terrace_idf1_on_two_nodes_matches_a_single_process(two_nodes, record_property):
    address, _, _ = two_nodes
    local_idf1 = measure_idf1("terrace")
    cluster_idf1 = measure_idf1("terrace", "--ray", address)
    record_property("IDF1", {"local": local_idf1, "cluster": cluster_idf1})
    assert local_idf1 > 80
    assert abs(cluster_idf1 - local_idf1) <= 2


def test_run_resumes_after_interrupt_kill_and_failure(ray_directory, monkeypatch, video_directory, tracking_run):
    monkeypatch.setenv("CROSSCAM_THREADS", "1024")  # the whole node, so that cameras run sequentially
    command = ["track", video_directory, "--out", "out", "--data", "data", "--ray", "local", "--device", "cpu"]
    with run_command(*command, log_path="first.log", process_group=0) as process:
        (cache_path,) = wait_until(lambda: list(RESUME_DIRECTORY.glob("*.done")))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 1
    assert "stopped with 1 of 2 cameras done" in Path("first.log").read_text()
    assert [path.stat().st_mode & 0o777 for path in (RESUME_DIRECTORY, cache_path)] == [0o700, 0o600]
    modification_time = cache_path.stat().st_mtime_ns

    with run_command(*command, log_path="second.log") as process:
        wait_until(lambda: list_workers(process, TASK_TITLE))
        process_tree = get_process_tree(process)
        process.kill()
    # Ray's two agents would retry their connection to the head for a minute.
    wait_until(lambda: filter_running(process_tree) == filter_by_title(filter_running(process_tree), AGENT_TITLES), 30)
    kill_processes(process_tree)

    with run_command(*command, log_path="third.log") as process:
        wait_until(lambda: "Resuming: 1 of 2" in Path("third.log").read_text())
        Path("out/report.html").mkdir()  # fails the run after it has stored everything
        assert process.wait(90) == 1
    assert cache_path.stat().st_mtime_ns == modification_time
    expected_rows = list_sighting_rows()
    assert len(expected_rows) == 3

    Path("out/report.html").rmdir()
    result = run_crosscam(*command)
    assert result.returncode == 0, result.stderr
    assert "Resuming: 2 of 2" in result.stderr
    assert list_sighting_rows() == expected_rows
    assert_same_results(Path("out"), tracking_run.directory / "out")
    assert [path.name for path in Path("out").glob(".*")] == [".crosscam-results.json"]


@pytest.mark.serial
def test_interrupt_that_a_finalizer_discards_stops_the_run(video_directory, monkeypatch):
    def discard_interrupt(_job, _address):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        yield ResultChunk(0)
        pytest.fail("the job continued after SIGINT")

    monkeypatch.setattr(OfflineTrackingJob, "process_cameras", discard_interrupt)
    with pytest.raises(UserError, match="stopped with 0 of 2 cameras done"):
        invoke_cli("track", video_directory, "--out", "out", "--ray", "local")


@pytest.mark.parametrize(
    ("change", "expected_cameras"),
    [
        ("nothing", []),
        ("video", ["door"]),
        ("start", ["hall"]),
        ("settings", ["door", "hall"]),
        ("weights", ["door", "hall"]),
        ("format", ["door", "hall"]),
    ],
)
def test_stale_results_are_recomputed(models, video_directory, tmp_path, monkeypatch, change, expected_cameras):
    sources = [Source(name, (Path(shutil.copy(video_directory / f"{name}.mp4", ".")),)) for name in ("door", "hall")]
    worker_config = build_worker_config(Settings(), models)
    for path in OfflineTrackingJob(tmp_path, sources, {}, 100.0, 10, worker_config, "original")._recordings:
        result_cache.ChunkFileWriter(path).commit_file()
    if change == "video":
        os.utime("door.mp4", (1, 1))
    if change == "weights":
        worker_config.fingerprints["detector"] = "other"
    if change == "format":
        monkeypatch.setattr(result_cache, "FORMAT_VERSION", result_cache.FORMAT_VERSION + 1)
    start_times = {"hall": 5.0} if change == "start" else {}
    settings_key = "other" if change == "settings" else "original"
    job = OfflineTrackingJob(tmp_path, sources, start_times, 200, 10, worker_config, settings_key)
    assert [source.camera for source in job.list_unfinished_sources()] == expected_cameras
    assert len(list(tmp_path.glob("*.done"))) == 2 - len(expected_cameras)


def test_cache_of_previous_release_is_deleted_and_recomputed(models, video_directory, tmp_path, caplog):
    old_cache_path = tmp_path / f"{'0' * 64}.done"
    write_cache_file(old_cache_path, b"ctracking.batch\nStretch\n)R.")  # a pickle of a class that no longer exists
    (tmp_path / "start").write_text("100.0")
    sources = [Source("door", (video_directory / "door.mp4",))]
    job = OfflineTrackingJob(tmp_path, sources, {}, 200, 10, build_worker_config(Settings(), models), "settings")
    assert [source.camera for source in job.list_unfinished_sources()] == ["door"]
    assert not old_cache_path.exists()
    assert "version have changed for 1 finished cameras" in caplog.text


def test_cache_file_cannot_execute_code():
    class ExecutablePayload:
        def __reduce__(self):
            return os.mkdir, ("marker",)

    path = Path("camera.done")
    write_cache_file(path, pickle.dumps(ExecutablePayload()))
    with pytest.raises(UserError, match="damaged"):
        list(result_cache.read_chunk_file(path))
    assert not Path("marker").exists()
    assert not path.exists()


def test_chunks_with_different_starts_and_frame_rates_merge_by_interval():
    ends_by_camera = {
        "a": [100, 110, 120, 123],
        "b": [100, 110.03, 120.07],
        "late": [115, 125, 126],
        "empty": [-np.inf],
    }
    camera_chunks = [[ResultChunk(end, warnings=[camera]) for end in ends] for camera, ends in ends_by_camera.items()]
    merged_chunks = result_cache.merge_chunks(camera_chunks, 100, 10)
    assert [(chunk.end, chunk.warnings) for chunk in merged_chunks] == [
        (100, ["a", "b", "empty"]),
        (110.03, ["a", "b"]),
        (120.07, ["a", "b", "late"]),
        (126, ["a", "late", "late"]),
    ]


def test_worker_reports_missing_video_file(models, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])
    recording = Recording(Source("door", (Path("door.mp4").absolute(),)), (1000,), 0, 10)
    with pytest.raises(UserError, match="every node needs the video files at the same path"):
        next(process_recording(build_worker_config(Settings(), models), WorkerResources(1, False), recording))


def test_concurrent_runs_cannot_share_resume_directory():
    directory = Path("resume")
    with open_resume_directory(directory), pytest.raises(UserError, match="another"), open_resume_directory(directory):
        pass


def test_streams_are_refused():
    result = run_crosscam("track", f"rtsp://127.0.0.1:{find_free_port()}/door", "--out", "out", "--ray", "local")
    assert "takes only recordings" in result.stderr


def test_worker_config_contains_no_secrets(models):
    settings = Settings(
        api_key="s3cret", store="postgresql://me:s3cret@localhost/x", mqtt_url="mqtt://me:s3cret@localhost"
    )
    assert b"s3cret" not in pickle.dumps(build_worker_config(settings, models))
