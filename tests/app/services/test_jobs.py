"""Failing, resuming, cancelling, re-timing and removing uploaded recordings."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

from app.api.factory import open_app
from app.demo_data import Trajectory, write_synthetic_video
from app.services import video_job_runner
from app.settings import Settings
from app.timestamps import parse_time
from gallery.db import schema
from tests.support.processes import API_KEY, wait_until
from tracking.pipeline.pipeline import Pipeline

START = "2026-05-17T06:00:00Z"
CORRECTED_START = "2026-05-17T09:00:00Z"
CORRECTION_SECONDS = 3 * 3600


@pytest.fixture
def start_service(models, monkeypatch, tmp_path):
    """A context manager that runs the service on an initially empty gallery, and yields a client."""
    monkeypatch.setattr("app.api.factory.load_models", lambda _: models)

    @contextmanager
    def run_service(**settings):
        with open_app(Settings(data=tmp_path / "data", api_key=API_KEY, max_fps=5, **settings)) as app:
            yield TestClient(app, headers={"Authorization": f"Bearer {API_KEY}"})

    return run_service


@pytest.fixture
def client(start_service):
    with start_service() as client:
        yield client


@pytest.fixture(scope="module")
def short_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "short.mp4"
    write_synthetic_video(path, [Trajectory("light-coat", 0, 3)], 2, seed=0)
    return path.read_bytes()


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """The first person leaves before the checkpoint at 10 s, and the second is in view from 3 s to the end."""
    path = tmp_path_factory.mktemp("jobs") / "long.mp4"
    write_synthetic_video(path, [Trajectory("light-coat", 0, 4), Trajectory("dark-coat", 3, 11, 200)], 12, seed=0)
    return path.read_bytes()


def upload_video(client, content, start=START):
    response = client.post("/v1/videos", files={"video": content}, data={"camera": "yard", "start": start})
    assert response.status_code == 202, response.text
    return f"/v1/jobs/{response.json()['id']}"


def wait_for_job(client, job_url):
    return wait_until(lambda: (job := client.get(job_url).json())["state"] not in ("queued", "running") and job)


def list_sightings(client):
    return sorted(client.get("/v1/sightings").json()["items"], key=lambda sighting: sighting["start"])


def list_uploads():
    return list(Path("data/uploads").iterdir())


def intercept_frames(patch, callback):
    """Call `callback` with the offset in seconds from START of each frame that is about to be analyzed."""
    submit_frames = Pipeline.submit_frames

    def submit_frames_with_callback(self, frames):
        for frame in frames:
            callback(frame.time - parse_time(START))
        submit_frames(self, frames)

    patch.setattr(Pipeline, "submit_frames", submit_frames_with_callback)


def raise_error(offset):
    raise RuntimeError("the model failed")


@pytest.mark.parametrize("interruption", ["failure", "restart"])
def test_interrupted_job_resumes_and_continues_its_sightings(start_service, long_video, monkeypatch, interruption):
    with monkeypatch.context() as patch, start_service() as client:
        stop_event = client.app.state.context.video_job_service._stop_event
        interrupt = raise_error if interruption == "failure" else lambda _: stop_event.set()
        intercept_frames(patch, lambda offset: offset > 10.5 and interrupt(offset))
        job_url = upload_video(client, long_video)
        if interruption == "failure":
            job = wait_for_job(client, job_url)
            assert (job["state"], job["retryable"]) == ("failed", True)
        else:
            assert stop_event.wait(90)
        original = list_sightings(client)
    assert len(original) == 2
    assert len(list_uploads()) == 1

    offsets = []
    intercept_frames(monkeypatch, offsets.append)
    with start_service() as client:
        if interruption == "failure":
            assert client.post(f"{job_url}/retry").status_code == 202
        job = wait_for_job(client, job_url)
        assert (job["state"], job["frames"]) == ("done", 120)
        assert min(offsets) > 4.9
        finished_sighting, continued_sighting = list_sightings(client)
        assert finished_sighting == original[0] | {"score": finished_sighting["score"]}
        assert (continued_sighting["id"], continued_sighting["start"], continued_sighting["open"]) == (
            original[1]["id"],
            original[1]["start"],
            False,
        )
        assert parse_time(continued_sighting["end"]) > parse_time(START) + 11.5
        assert set(continued_sighting["crop_urls"]) >= set(original[1]["crop_urls"])
        wait_until(lambda: not list_uploads())


def test_running_job_can_be_canceled_retimed_and_resumed(client, short_video, monkeypatch):
    monkeypatch.setattr(video_job_runner, "FLUSH_INTERVAL_SECONDS", 1.3)
    with monkeypatch.context() as patch:
        intercept_frames(patch, lambda offset: offset > 1.55 and client.post("/v1/jobs/1/cancel"))
        job_url = upload_video(client, short_video)
        job = wait_for_job(client, job_url)
    assert (job["state"], job["retryable"]) == ("cancelled", True)
    assert 0 < job["progress"] < 1
    (original,) = list_sightings(client)
    assert not original["open"]

    assert client.patch(job_url, json={"start": CORRECTED_START}).json()["state"] == "cancelled"
    client.post(f"{job_url}/retry")
    assert wait_for_job(client, job_url)["state"] == "done"
    (updated,) = list_sightings(client)
    assert parse_time(updated["start"]) == pytest.approx(parse_time(original["start"]) + CORRECTION_SECONDS, abs=0.002)
    assert 0.2 < parse_time(updated["end"]) - parse_time(original["end"]) - CORRECTION_SECONDS < 1
    assert client.post(f"{job_url}/cancel").status_code == 409
    assert client.post(f"{job_url}/retry").status_code == 409


def test_repeated_upload_shifts_sightings_and_removal_deletes_them(start_service, store_url, short_video):
    with start_service(store=store_url) as client:
        job_url = upload_video(client, short_video)
        wait_for_job(client, job_url)
        (original,) = list_sightings(client)
        assert upload_video(client, short_video, CORRECTED_START) == job_url
        assert parse_time(wait_for_job(client, job_url)["start"]) == parse_time(CORRECTED_START)
        (updated,) = list_sightings(client)
        assert (updated["id"], updated["start"]) == (original["id"], original["start"].replace("T06", "T09"))
        with client.app.state.context.gallery.read_transaction() as connection:
            assert connection.scalar(sa.select(sa.func.min(schema.crops.c.time))) >= parse_time(CORRECTED_START)

        client.patch(f"/v1/sightings/{updated['id']}", json={"held": True})
        assert client.delete(job_url).json()["code"] == "held"
        client.patch(f"/v1/sightings/{updated['id']}", json={"held": False})
        assert client.delete(job_url).status_code == 204
        assert client.get(job_url).status_code == 404
        for collection in ("jobs", "sightings", "identities"):
            assert client.get(f"/v1/{collection}").json()["items"] == []
        assert client.get(updated["crop_urls"][0]).status_code == 404
        wait_until(lambda: not list_uploads())
        actions = {entry["action"] for entry in client.get("/v1/audit").json()["items"]}
        assert {"retime_recording", "remove_recording"} <= actions


def test_repeated_upload_restores_expired_but_not_erased_sightings(client, short_video):
    job_url = upload_video(client, short_video)
    wait_for_job(client, job_url)
    with client.app.state.context.gallery.write_transaction() as connection:
        connection.execute(schema.sightings.delete())
    wait_for_job(client, upload_video(client, short_video))
    (sighting,) = list_sightings(client)

    assert client.delete(f"/v1/identities/{sighting['identity']['id']}").status_code == 204
    client.delete(job_url)
    assert wait_for_job(client, upload_video(client, short_video, CORRECTED_START))["state"] == "done"
    assert list_sightings(client) == []


def test_retiming_revokes_name_outside_association_window(client, short_video):
    job_url = upload_video(client, short_video)
    wait_for_job(client, job_url)
    identity_id = list_sightings(client)[0]["identity"]["id"]
    client.patch(f"/v1/identities/{identity_id}", json={"name": "Ann"})
    empty_box = b"\0\0\0\x08free"  # an MP4 box that changes the digest and no frame
    other_url = upload_video(client, short_video + empty_box, "2026-05-17T06:01:00Z")
    wait_for_job(client, other_url)
    assert [sighting["identity"]["name"] for sighting in list_sightings(client)] == ["Ann", "Ann"]
    client.patch(other_url, json={"start": "2026-05-20T06:00:00Z"})
    assert [sighting["identity"]["name"] for sighting in list_sightings(client)] == ["Ann", None]


def test_file_of_failed_job_expires_and_new_upload_replaces_it(start_service, short_video, monkeypatch):
    with start_service() as client:
        with monkeypatch.context() as patch:
            intercept_frames(patch, raise_error)
            job_url = upload_video(client, short_video)
            assert wait_for_job(client, job_url)["retryable"]
        os.utime(list_uploads()[0], (0, 0))
        client.app.state.context.video_job_service._queue_task.wake()
        wait_until(lambda: not client.get(job_url).json()["retryable"])
        assert list_uploads() == []
        assert client.post(f"{job_url}/retry").json()["code"] == "no_file"
        assert upload_video(client, short_video) == job_url
        assert wait_for_job(client, job_url)["state"] == "done"


def test_upload_that_would_fill_the_disk_is_refused(client, short_video, monkeypatch):
    monkeypatch.setattr(client.app.state.context.gallery.disk, "has_space", lambda size: size < len(short_video))
    response = client.post("/v1/videos", files={"video": short_video}, data={"camera": "yard", "start": START})
    assert (response.status_code, response.json()["code"]) == (503, "store_unavailable")
    assert client.get("/v1/jobs").json()["items"] == []


def test_camera_ignore_regions_apply_to_uploaded_videos(client, short_video):
    left_third = [[0, 0], [0.33, 0], [0.33, 1], [0, 1]]
    camera = {"name": "yard", "url": "rtsp://127.0.0.1/yard", "paused": True, "ignore": [left_third]}
    assert client.post("/v1/cameras", json=camera).status_code == 201
    wait_for_job(client, upload_video(client, short_video))
    (sighting,) = list_sightings(client)
    assert parse_time(sighting["start"]) - parse_time(START) > 1  # the person's center leaves the region after 1.06 s


def test_ignore_regions_are_not_overwritten_from_a_stale_version(client):
    camera = client.post("/v1/cameras", json={"name": "yard", "url": "rtsp://127.0.0.1/yard", "paused": True}).json()
    headers = {"If-Match": f'"{camera["version"]}"'}
    ignore_regions = [[[0, 0], [1, 0], [1, 1]]]
    assert client.patch("/v1/cameras/yard", json={"ignore": ignore_regions}, headers=headers).status_code == 200
    assert client.patch("/v1/cameras/yard", json={"ignore": []}, headers=headers).status_code == 412
    assert client.get("/v1/cameras/yard").json()["ignore"] == ignore_regions
