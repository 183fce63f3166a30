"""Camera and search requests, and accuracy scoring, for tests that run real processes."""

import json
import sys
from pathlib import Path

from tests.support.processes import REPOSITORY_ROOT, run_crosscam
from tracking.evaluation.metrics import evaluate_tracking

SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"


def add_cameras(client, rtsp_port, names):
    for name in names:
        response = client.post("/v1/cameras", json={"name": name, "url": f"rtsp://127.0.0.1:{rtsp_port}/{name}"})
        assert response.status_code == 201, response.text


def get_camera_states(client):
    return {camera["name"]: camera["state"] for camera in client.get("/v1/cameras").json()["items"]}


def are_all_cameras_in_state(client, state):
    return set(get_camera_states(client).values()) == {state}


def find_best_match(client, jpeg):
    """Search with an image of a single person, and return the first match or None."""
    response = client.post("/v1/search", files={"image": jpeg})
    assert response.status_code == 200
    (person,) = response.json()["people"]
    return next(iter(person["matches"]), None)


def get_match_cameras(match):
    return {sighting["camera"] for sighting in match["sightings"]} if match else set()


def measure_idf1(scene_name, *track_options):
    """Track a labeled scene, assert that our evaluator agrees with the reference scorer, and return the IDF1."""
    scene_directory = SHARED_DIRECTORY / "footage" / scene_name
    track_process = run_crosscam("track", scene_directory, "--out", "out", *track_options)
    assert track_process.returncode == 0, track_process.stderr
    score_process = run_crosscam(SHARED_DIRECTORY / "score.py", scene_directory, "out", executable=sys.executable)
    scores = evaluate_tracking(scene_directory, Path("out"), 0.3 if "terrace" in scene_name else 0.5)
    assert scores == json.loads(score_process.stdout)
    return scores["IDF1"]
