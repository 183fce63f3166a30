"""Crash recovery, concurrency, a full disk and a soak test, with RTSP cameras. `--long` runs them at full length."""

import os
import random
import shutil
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import sqlalchemy as sa

from app.bootstrap import open_gallery
from gallery.db import schema
from tests.e2e.helpers import add_cameras, are_all_cameras_in_state
from tests.support.load_generator import ApiWorker, ExpectedState, iterate_all_items, make_random_crop, run_workers
from tests.support.processes import find_free_port, run_crosscam, run_rtsp_server, run_service, wait_until

DATA_DIRECTORY = Path("crosscam-data")

# Makes the service compress and save its index continuously.
CONTINUOUS_REBUILD_PATCH = """
from gallery.index import crop_index
patch.multiple(crop_index, MAX_FLAT_INDEX_SIZE=8, SAVE_INTERVAL_SECONDS=0, RESAVE_INTERVAL_SECONDS=0).start()
patch.object(crop_index._IndexState, "retrain_at_id", property(lambda _: 0, lambda *_: None)).start()
patch("gallery.gallery.MAINTENANCE_INTERVAL_SECONDS", 0.05).start()
"""

# Compiles the detector for its input shape on the first run. That allocates 50 MB, which would look like a leak later.
EAGER_COMPILATION_PATCH = """
patch("runtime.backends.openvino_backend.RUNS_BEFORE_STATIC_COMPILE", 1).start()
"""


def write_patched_executable(patch_source):
    """Write a script that runs `patch_source` and then the CLI, and return its path."""
    path = Path("patched-crosscam").absolute()
    path.write_text(
        f"#!{sys.executable}\nfrom unittest.mock import patch\n"
        "from runtime.process_setup import suspend_garbage_collection\n"
        f"with suspend_garbage_collection():\n{textwrap.indent(patch_source, '    ')}\n"
        "from app.cli.main import main\nmain()\n"
    )
    path.chmod(0o700)
    return path


def assert_log_has_no_traceback():
    assert "Traceback" not in Path("service.log").read_text()


def assert_index_matches_database(embedder):
    """Check a copy of the data directory, so that the next service finds the original as the crash left it."""
    shutil.rmtree("copy", ignore_errors=True)
    with open_gallery(Path(shutil.copytree(DATA_DIRECTORY, "copy")), embedder) as gallery:
        query = np.ones(embedder.dimensions, np.float32)
        indexed_ids = gallery.index.search(query, len(gallery.index) + 1, None, np.empty(0, int))
        with gallery.read_transaction() as connection:
            assert sorted(indexed_ids) == sorted(connection.scalars(sa.select(schema.crops.c.id)))
            assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"


def kill_under_load(process, client, expected_state, seed, delay_seconds):
    """Run workers until they complete more than 15 calls, wait `delay_seconds`, and kill `process`."""
    with run_workers(expected_state, [client], 3, seed, allow_transport_errors=True):
        initial_call_count = expected_state.call_counts.total()
        wait_until(lambda: expected_state.call_counts.total() > initial_call_count + 15 or expected_state.errors)
        time.sleep(delay_seconds)
        process.kill()


def test_acknowledged_writes_and_erasures_survive_sigkill(video_directory, models, is_long_run):
    executable = write_patched_executable(CONTINUOUS_REBUILD_PATCH)
    index_path = DATA_DIRECTORY / "index.faiss"
    port = find_free_port()
    expected_state = ExpectedState()
    rng = random.Random(0)
    kill_count = 100 if is_long_run else 3
    max_delay_seconds = 3 if is_long_run else 1
    with run_rtsp_server(port, sorted(video_directory.iterdir())):
        for round_index in range(kill_count + 1):
            with run_service("serve", executable=executable) as (process, client):
                expected_state.assert_matches_service(client)
                if round_index == 0:
                    add_cameras(client, port, ["door", "hall"])
                    wait_until(lambda: list(iterate_all_items(client, "sightings")))
                if round_index == kill_count:
                    break
                kill_under_load(process, client, expected_state, round_index, rng.uniform(0, max_delay_seconds))
            if round_index % 3 == 1 and index_path.exists():
                os.truncate(index_path, rng.randrange(index_path.stat().st_size))
            assert_index_matches_database(models.embedder)
    rebuild_count = Path("service.log").read_text().count("Building a compressed index")
    print(f"\n{kill_count} kills, {dict(expected_state.call_counts)}, {rebuild_count} index rebuilds")
    assert rebuild_count
    assert expected_state.erased_identity_ids
    assert_log_has_no_traceback()


def test_concurrent_clients_get_consistent_responses(video_directory, is_long_run):
    port = find_free_port()
    state = ExpectedState()
    with run_rtsp_server(port, sorted(video_directory.iterdir())), run_service("serve") as (process, client):
        add_cameras(client, port, ["door", "hall"])
        with run_workers(state, [client], 32, 0):
            time.sleep(300 if is_long_run else 5)
            wait_until(lambda: (state.erased_identity_ids and state.sighting_ids) or state.errors)
        state.assert_matches_service(client)
        assert process.poll() is None
        assert are_all_cameras_in_state(client, "live")
    print(f"\n{dict(state.call_counts)}")
    assert_log_has_no_traceback()


@pytest.mark.skipif(sys.platform != "linux", reason="sets RLIMIT_FSIZE on another process")
def test_service_recovers_from_a_full_disk(video_directory):
    outage_seconds = 4  # Long enough for a person to cross the camera.
    port = find_free_port()
    expected_state = ExpectedState()
    with run_rtsp_server(port, [video_directory / "door.mp4"]), run_service("serve") as (process, client):
        worker = ApiWorker(expected_state, client, 0)
        worker.register_identity()
        add_cameras(client, port, ["door"])
        service_process = psutil.Process(process.pid)
        service_process.rlimit(psutil.RLIMIT_FSIZE, (1, psutil.RLIM_INFINITY))
        outage_start = time.time()
        crop = make_random_crop(worker.rng)
        for response in (
            client.post(
                "/v1/identities", data={"name": "Ann", "mode": "crop", "allow_duplicate": True}, files={"images": crop}
            ),
            client.post("/v1/videos", data={"camera": "a", "start": "2027-01-04"}, files={"video": bytes(2**21)}),
        ):
            assert (response.status_code, response.json()["code"]) == (503, "store_unavailable")
        worker.search_identity()
        time.sleep(outage_seconds)
        assert not list(iterate_all_items(client, "sightings"))

        service_process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        outage_end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(outage_start + outage_seconds))
        wait_until(lambda: client.get("/v1/sightings", params={"until": outage_end}).json()["items"])
        worker.register_identity()
        expected_state.assert_matches_service(client)
        assert client.get("/v1/identities", params={"name": "Ann"}).json()["items"] == []
        assert client.get("/v1/audit", params={"action": "search"}).json()["items"]
        assert "another crosscam is using" in run_crosscam("serve", "--port", find_free_port()).stderr


def test_camera_outages_leak_no_memory_threads_or_descriptors(video_directory, jpeg_images, is_long_run):
    """The disk limit stops the gallery from growing."""
    port = find_free_port()
    source_stems = {"door": "door", "hall": "hall", "door2": "door", "hall2": "hall"}  # By camera name.
    video_paths = [
        Path(shutil.copy(video_directory / f"{stem}.mp4", f"{camera}.mp4")) for camera, stem in source_stems.items()
    ]
    cycle_count = 20 if is_long_run else 3
    online_seconds = 163 if is_long_run else 2
    executable = write_patched_executable(EAGER_COMPILATION_PATCH)
    samples = []
    with run_service("serve", executable=executable, CROSSCAM_MAX_DISK_GB="0.01") as (process, client):
        service_process = psutil.Process(process.pid)
        for cycle_index in range(cycle_count):
            with run_rtsp_server(port, video_paths):
                if cycle_index == 0:
                    add_cameras(client, port, source_stems)
                wait_until(lambda: are_all_cameras_in_state(client, "live"))
                for _ in range(online_seconds):
                    assert client.post("/v1/search", files={"image": jpeg_images["light"]}).is_success
                    assert client.get("/v1/cameras/door/view").status_code in (200, 409)
                    time.sleep(1)
                megabytes = service_process.memory_info().rss / 1e6
                samples.append((megabytes, service_process.num_threads(), service_process.num_fds()))
                print("\nMB, threads, file descriptors:", *map(round, samples[-1]), end="", flush=True)
            wait_until(lambda: are_all_cameras_in_state(client, "offline"))
            time.sleep(10 if is_long_run else 0)
        assert list(iterate_all_items(client, "sightings"))
    warm_samples = np.array(samples[cycle_count // 4 :])
    midpoint = len(warm_samples) // 2
    early_megabytes, early_threads, early_descriptors = np.median(warm_samples[:midpoint], 0)
    late_megabytes, late_threads, late_descriptors = np.median(warm_samples[midpoint:], 0)
    # The short run allows about 40 MB, which is 60 decoded frames.
    assert late_megabytes <= early_megabytes * (1.03 if is_long_run else 1.08)
    assert late_threads <= early_threads + 3
    assert late_descriptors <= early_descriptors + 5
    assert_log_has_no_traceback()
