"""Cross-camera tracking and search, with an RTSP server and a service process."""

import signal
import subprocess
import time
from pathlib import Path

import av
import numpy as np
import pytest

from tests.e2e.helpers import add_cameras, find_best_match, get_camera_states, get_match_cameras
from tests.support.processes import CROSSCAM_EXECUTABLE, find_free_port, run_rtsp_server, run_service, wait_until

VIDEO_LOOP_SECONDS = 9  # The 7 seconds of each test video, and a margin.


def get_sighting_ids(match):
    return {sighting["id"] for sighting in match["sightings"]}


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_cross_camera_identity_persists_across_a_restart(video_directory, jpeg_images, stop_signal):
    port = find_free_port()
    expected_states = {"door": "live", "hall": "live"}
    with run_rtsp_server(port, sorted(video_directory.iterdir())):
        with run_service("serve") as (process, client):
            add_cameras(client, port, expected_states)
            wait_until(lambda: get_camera_states(client) == expected_states)
            time.sleep(VIDEO_LOOP_SECONDS)

            initial_match = find_best_match(client, jpeg_images["light"])
            other_match = find_best_match(client, jpeg_images["dark"])
            assert get_match_cameras(initial_match) == {"door", "hall"}
            assert initial_match["confident"]
            assert get_match_cameras(other_match) == {"door"}
            assert other_match["identity"] != initial_match["identity"]
            assert len(client.get("/v1/identities").json()["items"]) == 2
            process.send_signal(stop_signal)
            assert process.wait(20) == (0 if stop_signal == signal.SIGTERM else -stop_signal)

        with run_service("serve") as (_, client):
            restored_match = find_best_match(client, jpeg_images["light"])
            assert restored_match["identity"] == initial_match["identity"]
            assert get_sighting_ids(restored_match) >= get_sighting_ids(initial_match)
            wait_until(lambda: get_camera_states(client) == expected_states)
            last_sighting_id = max(get_sighting_ids(restored_match))
            wait_until(lambda: max(get_sighting_ids(find_best_match(client, jpeg_images["light"]))) > last_sighting_id)
            assert find_best_match(client, jpeg_images["light"])["identity"] == initial_match["identity"]
    assert "Traceback" not in Path("service.log").read_text()


def test_authenticated_camera_reconnects_after_an_outage(video_directory):
    port = find_free_port()
    password = "s3cret@#1"
    url = f"rtsp://viewer:{password}@127.0.0.1:{port}/door"
    with run_service("serve") as (_, client):
        with run_rtsp_server(port, [video_directory / "door.mp4"], password):
            rejected_response = client.post("/v1/cameras", json={"name": "door", "url": url.replace("#1", "#2")})
            assert (rejected_response.status_code, rejected_response.json()["code"]) == (422, "camera_unreachable")
            assert "401" in rejected_response.text
            assert client.post("/v1/cameras", json={"name": "door", "url": url}).status_code == 201
            wait_until(lambda: client.get("/v1/cameras/door").json()["fps"])
        wait_until(lambda: "refused" in (client.get("/v1/cameras/door").json()["reason"] or ""))
        offline_response = client.get("/v1/cameras/door")
        assert offline_response.json()["state"] == "offline"
        with run_rtsp_server(port, [video_directory / "door.mp4"], password):
            wait_until(lambda: get_camera_states(client) == {"door": "live"})
            wait_until(lambda: any(sighting["open"] for sighting in client.get("/v1/sightings").json()["items"]))
            assert client.delete("/v1/cameras/door").status_code == 204
        assert get_camera_states(client) == {}
        assert client.get("/v1/sightings", params={"camera": "door"}).json()["items"]
    assert "s3cret" not in rejected_response.text + offline_response.text + Path("service.log").read_text()


def test_track_writes_stream_results_on_sigint(video_directory):
    port = find_free_port()
    with run_rtsp_server(port, [video_directory / "door.mp4"]):
        process = subprocess.Popen(
            [CROSSCAM_EXECUTABLE, "track", f"gate=rtsp://127.0.0.1:{port}/door", "--out", "out", "--video"]
        )
        try:
            wait_until(lambda: list(Path("out").glob(".crosscam-*/gallery.db")))
            time.sleep(VIDEO_LOOP_SECONDS)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
    rows = np.loadtxt("out/gate.txt", delimiter=",")
    assert len(set(rows[:, 1])) == 2
    with av.open("out/gate.mp4") as annotated_video:
        assert annotated_video.streams.video[0].frames >= rows[-1, 0]
