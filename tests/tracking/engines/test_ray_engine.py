"""Live cameras on real Ray clusters."""

import os
import socket
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from app.bootstrap import build_worker_config
from app.settings import Settings
from runtime.common.records import Camera
from runtime.device import choose_device
from tests.e2e.helpers import find_best_match, get_camera_states, get_match_cameras
from tests.support.clusters import (
    filter_running,
    get_process_tree,
    kill_process_tree,
    list_socket_addresses,
    list_workers,
    run_node,
)
from tests.support.processes import find_free_port, run_crosscam, run_rtsp_server, run_service, wait_until
from tracking.engines.ray_cluster import engine as cluster_engine
from tracking.engines.ray_cluster import nodes
from tracking.engines.ray_cluster.resources import ClusterCapacity, WorkerResources, compute_capacity

PERSON_COUNTS = {"door": 2, "hall": 1}  # in each test video


def list_cameras(client):
    return client.get("/v1/cameras").json()["items"]


def get_sightings_by_id(client):
    return {sighting["id"]: sighting for sighting in client.get("/v1/sightings").json()["items"]}


def count_identities(client):
    return len(client.get("/v1/identities").json()["items"])


def list_open_sightings(client):
    return [sighting for sighting in get_sightings_by_id(client).values() if sighting["open"]]


def assert_sightings_preserved(earlier_sightings, later_sightings):
    for sighting_id, earlier_sighting in earlier_sightings.items():
        later_sighting = later_sightings[sighting_id]
        assert later_sighting["start"] == earlier_sighting["start"]
        assert later_sighting["end"] >= earlier_sighting["end"]
        assert set(later_sighting["crop_urls"]) >= set(earlier_sighting["crop_urls"])


def assert_no_duplicate_sightings(sightings):
    """A camera never has more concurrent sightings than its video has people."""
    for camera, person_count in PERSON_COUNTS.items():
        camera_sightings = [sighting for sighting in sightings if sighting["camera"] == camera]
        camera_sightings.sort(key=lambda sighting: sighting["start"])
        for index, sighting in enumerate(camera_sightings):
            concurrent_count = sum(earlier["end"] > sighting["start"] for earlier in camera_sightings[:index])
            assert concurrent_count < person_count


@pytest.mark.serial
def test_cameras_of_dead_node_migrate_and_keep_identities(two_nodes, video_directory, jpeg_images, record_property):
    address, head, member = two_nodes
    port = find_free_port()
    query_jpeg = jpeg_images["light"]
    with (
        run_rtsp_server(port, sorted(video_directory.iterdir())),
        run_service("serve", "--ray", address, CROSSCAM_CAMERAS_PER_WORKER="1") as (process, client),
    ):
        for name in ("door", "hall"):
            response = client.post("/v1/cameras", json={"name": name, "url": f"rtsp://127.0.0.1:{port}/{name}"})
            assert "waiting for a worker" in response.json()["reason"]
        wait_until(lambda: get_match_cameras(find_best_match(client, query_jpeg)) == {"door", "hall"})
        wait_until(lambda: count_identities(client) == 2)
        wait_until(lambda: {sighting["camera"] for sighting in list_open_sightings(client)} == {"door", "hall"})
        assert len(list_workers(head)) == len(list_workers(member)) == 1
        for root_process in (head, member, process):
            assert all(ip.is_loopback for ip in list_socket_addresses(root_process))

        earlier_sightings = get_sightings_by_id(client)
        expected_identity = find_best_match(client, query_jpeg)["identity"]
        kill_time = time.monotonic()
        kill_process_tree(member)
        (offline_camera,) = wait_until(
            lambda: [camera for camera in list_cameras(client) if camera["state"] == "offline"], 30
        )
        assert "waiting for a worker" in offline_camera["reason"]
        orphaned_ids = {
            sighting["id"] for sighting in earlier_sightings.values() if sighting["camera"] == offline_camera["name"]
        }
        wait_until(lambda: orphaned_ids.isdisjoint(sighting["id"] for sighting in list_open_sightings(client)), 5)
        wait_until(lambda: all(camera["state"] == "live" and camera["fps"] for camera in list_cameras(client)), 30)
        outage_seconds = time.monotonic() - kill_time
        record_property("outage_seconds", outage_seconds)
        assert outage_seconds < 30
        assert len(list_workers(head)) == 2

        last_id = max(get_sightings_by_id(client))

        def has_new_matching_sighting():
            sightings = find_best_match(client, query_jpeg)["sightings"]
            return any(
                sighting["camera"] == offline_camera["name"] and sighting["id"] > last_id for sighting in sightings
            )

        wait_until(has_new_matching_sighting)
        assert find_best_match(client, query_jpeg)["identity"] == expected_identity
        wait_until(lambda: count_identities(client) == 2, 10)
        later_sightings = get_sightings_by_id(client)
        assert_sightings_preserved(earlier_sightings, later_sightings)
        assert_no_duplicate_sightings(later_sightings.values())

        with run_node(address, "--cpus", 1, "--gpus", 0) as new_member:

            def is_rebalanced():
                are_all_live = set(get_camera_states(client).values()) == {"live"}
                return list_workers(new_member) and len(list_workers(head)) == 1 and are_all_live

            wait_until(is_rebalanced)
            kill_process_tree(process)
            wait_until(lambda: not list_workers(head) and not list_workers(new_member), 30)
    assert "Traceback" not in Path("service.log").read_text()


def test_local_cluster_is_private_and_refuses_other_weights(ray_directory, monkeypatch, models, video_directory):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    Path("app").mkdir()
    Path("app/__init__.py").write_text("raise ImportError('workers must not import from the working directory')")
    network = onnx.load(models.embedder.weights.path)
    onnx.save(network, "reid.onnx")
    port = find_free_port()
    log_path = Path("service.log")
    with (
        run_rtsp_server(port, [video_directory / "door.mp4"], "s3cret"),
        run_service("serve", "--ray", "local", "--reid", "reid.onnx", "--device", "cpu") as (process, client),
    ):
        camera = {"name": "door", "url": f"rtsp://viewer:s3cret@127.0.0.1:{port}/door"}
        assert client.post("/v1/cameras", json=camera).status_code == 201
        wait_until(lambda: client.get("/v1/cameras/door/view").json().get("people"))
        process_tree = get_process_tree(process)
        socket_addresses = list_socket_addresses(process)
        assert {"gcs_server", "raylet"} <= {child.name() for child in process_tree}
        assert socket_addresses
        assert all(ip.is_loopback for ip in socket_addresses), socket_addresses
        assert not list(ray_directory.glob("*/session_latest/logs/dashboard.log"))  # the log of Ray's API server

        address = log_path.read_text().partition("Ray cluster at ")[2].split()[0]
        assert "refused the token" in run_crosscam("node", address, "--check", RAY_AUTH_TOKEN="wrong-token").stderr

        network.doc_string = "another model"
        onnx.save(network, "reid.onnx")
        list_workers(process)[0].kill()
        wait_until(lambda: "the embedder has other weights" in (list_cameras(client)[0]["reason"] or ""))
        assert get_camera_states(client) == {"door": "offline"}
        assert client.get("/v1/cameras/door/view").json()["code"] == "no_picture"
        log_paths = [log_path, *(path for path in ray_directory.rglob("*") if path.is_file())]
        assert len(log_paths) > 5
        assert not [path for path in log_paths if b"s3cret" in path.read_bytes()]
    assert process.returncode == 0
    wait_until(lambda: not filter_running(process_tree), 10)
    assert not list(ray_directory.iterdir())
    assert "Camera door is live" in log_path.read_text()


def test_unusable_gpu_node_is_skipped_and_dead_head_is_reported(ray_directory, video_directory):
    if choose_device("auto") == "cuda":
        pytest.skip("needs a machine with no GPU")
    address = f"127.0.0.1:{find_free_port()}"
    port = find_free_port()
    with (
        run_node(address, "--head", "--cpus", 1) as head,
        run_node(address, "--cpus", 1, "--gpus", 1) as gpu_node,
        run_rtsp_server(port, [video_directory / "door.mp4"]),
        run_service("serve", "--ray", address) as (process, client),
    ):
        client.post("/v1/cameras", json={"name": "door", "url": f"rtsp://127.0.0.1:{port}/door"})
        wait_until(lambda: get_camera_states(client) == {"door": "live"})
        assert "was refused: the device cuda is unusable" in Path("service.log").read_text()
        assert (len(list_workers(head)), len(list_workers(gpu_node))) == (1, 0)
        assert run_crosscam("node", address, "--check").returncode == 0
        client.patch("/v1/cameras/door", json={"paused": True})
        wait_until(lambda: not list_workers(head), 20)

        client.patch("/v1/cameras/door", json={"paused": False})
        kill_process_tree(head)
        wait_until(lambda: list_cameras(client)[0]["reason"] == "the cluster's head does not answer", 30)
        kill_process_tree(process)
        kill_process_tree(gpu_node)


def test_worker_with_failing_detector_is_reported_and_replaced(
    ray_directory, models, video_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(cluster_engine, "FAILURE_TIMEOUT_SECONDS", 2)
    worker_config = build_worker_config(Settings(device="cpu", max_fps=5), models)
    load_models = worker_config.load_models

    def load_breakable_models(device, thread_count):
        """The detector raises once the file named after this worker's process id is deleted."""
        worker_models = load_models(device, thread_count)
        marker_path = tmp_path / f"{os.getpid()}.pid"
        marker_path.touch()
        detect = worker_models.detector.detect
        worker_models.detector.detect = lambda *arguments: marker_path.stat() and detect(*arguments)
        return worker_models

    breakable_config = replace(worker_config, load_models=load_breakable_models)
    with closing(cluster_engine.ClusterEngine("local", breakable_config, 4)) as engine:
        engine.set_cameras([Camera("door", str(video_directory / "door.mp4"))])

        def get_health():
            return engine.get_health()["door"]

        wait_until(lambda: get_health().state == "live")
        next(tmp_path.glob("*.pid")).unlink()
        health = wait_until(lambda: (health := get_health()).state != "live" and health, 10)
        assert (health.state, health.cause) == ("offline", "analysis")
        assert "FileNotFoundError" in health.reason
        wait_until(lambda: get_health().state == "live")
        assert len(list(tmp_path.glob("*.pid"))) == 1


def test_node_command_explains_invalid_configuration(ray_directory, tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    assert "needs a token" in run_crosscam("node", address, "--head", RAY_AUTH_TOKEN="", HOME=str(tmp_path)).stderr
    assert f"no Ray cluster answers at {address}" in run_crosscam("node", address).stderr
    assert "HOST:PORT" in run_crosscam("node", "ray://localhost").stderr
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, used_port = server.getsockname()
        assert "cannot listen" in run_crosscam("node", f"127.0.0.1:{used_port}", "--head").stderr


@pytest.mark.parametrize(
    ("target", "default_value"), [("ray_constants.ENABLE_RAY_CLUSTER", True), ("is_token_auth_enabled", lambda: False)]
)
def test_node_does_not_start_with_ray_defaults(ray_directory, monkeypatch, target, default_value):
    monkeypatch.setattr(f"{nodes.__name__}.{target}", default_value)
    monkeypatch.setattr(nodes, "_start_node", lambda *_, **__: pytest.fail("a node was started"))
    with pytest.raises(RuntimeError, match="configure_environment"):
        nodes.run_node(f"127.0.0.1:{find_free_port()}", True, 1, 0)


@pytest.mark.parametrize(
    ("node_resources", "device", "expected_capacity"),
    [
        ([{"CPU": 8}, {"CPU": 3}, {}], "auto", ClusterCapacity(WorkerResources(2, False), 5)),
        ([{"CPU": 1}, {"CPU": 1}], "auto", ClusterCapacity(WorkerResources(1, False), 2)),
        ([{"CPU": 64}, {"CPU": 16, "GPU": 2}], "auto", ClusterCapacity(WorkerResources(2, True), 8)),
        ([{"CPU": 2, "GPU": 1}], "cuda", ClusterCapacity(WorkerResources(1, True), 2)),
        ([{"CPU": 4, "GPU": 1}], "cpu", ClusterCapacity(WorkerResources(2, False), 2)),
        ([{"CPU": 4}], "cuda", None),
        ([{}], "auto", None),
    ],
)
def test_worker_resources_fit_the_nodes(node_resources, device, expected_capacity):
    assert compute_capacity(node_resources, device, thread_count=2) == expected_capacity
