"""JSON limits, error media types, cluster health and the erasure of stored recordings, on an empty gallery."""

import numpy as np
import pytest
from fastapi.testclient import TestClient

from app.api.factory import open_app
from app.api.json_limits import MAX_JSON_VALUES
from app.services.ingest_loop import IngestLoop
from app.settings import Settings
from gallery.repositories import jobs
from tests.support.factories import make_sighting_update, store_updates
from tests.support.processes import API_KEY
from tracking.video.stream_reader import CameraHealth


@pytest.fixture(scope="module")
def api(models, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("app.api.factory.load_models", lambda _: models)
        with open_app(Settings(data=tmp_path_factory.mktemp("guards"), api_key=API_KEY)) as app:
            yield TestClient(app, headers={"Authorization": f"Bearer {API_KEY}"})


def test_json_with_too_many_values_is_refused_before_it_is_parsed(api):
    document = "[" + "[]," * MAX_JSON_VALUES  # Parsing it would report a syntax error.
    for response in (
        api.post("/v1/cameras", content=document, headers={"Content-Type": "application/json"}),
        api.post("/v1/identities", data={"name": "Ann", "metadata": document}, files={"images": b"x"}),
    ):
        assert response.status_code == 422
        assert "at most 20,000 JSON values" in response.json()["message"]


def test_largest_valid_json_body_is_accepted(api):
    camera = {"name": "yard", "url": "rtsp://127.0.0.1/yard", "paused": True, "ignore": [[[0.5, 0.5]] * 100] * 50}
    assert api.post("/v1/cameras", json=camera).status_code == 201


def test_every_error_response_is_documented_as_json(api):
    document = api.get("/openapi.json").json()
    paths = [operations for path, operations in document["paths"].items() if path.startswith("/v1/")]
    contents = [operation["responses"]["4XX"]["content"] for operations in paths for operation in operations.values()]
    assert {media_type for content in contents for media_type in content} == {"application/json"}
    assert "ErrorResponse" in document["components"]["schemas"]


@pytest.mark.parametrize(
    ("other_health", "expected_status"),
    [(CameraHealth("offline", "refused", cause="stream"), 503), (CameraHealth("live"), 200)],
)
def test_health_fails_without_a_worker_unless_a_camera_is_live(api, monkeypatch, other_health, expected_status):
    health = {"door": CameraHealth("offline", "waiting for a worker", cause="worker"), "hall": other_health}
    monkeypatch.setattr(IngestLoop, "get_local_health", lambda _: health)
    assert api.get("/health").status_code == expected_status


def create_stopped_job(gallery, state, embedding):
    """Store a job in `state` with a file and a sighting. Return the job's URL, the file's path and the identity id."""
    with gallery.write_transaction() as connection:
        job = jobs.create_job(connection, state, state, 0, None, state)
        jobs.update_job(connection, job.id, state=state)
        jobs.add_sighting_keys(connection, job.id, [state])
    path = gallery.data_directory / "uploads" / job.file
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"video")
    (sighting,) = store_updates(gallery, make_sighting_update(state, embedding, camera=state))
    return f"/v1/jobs/{job.id}", path, sighting.identity_id


def test_erasure_deletes_only_the_files_of_stopped_jobs_that_show_the_person(api, models):
    embeddings = np.eye(2, models.embedder.dimensions, dtype=np.float32)
    gallery = api.app.state.context.gallery
    stopped_jobs = [create_stopped_job(gallery, *pair) for pair in zip(jobs.RESUMABLE_STATES, embeddings, strict=True)]
    for job_url, path, identity_id in stopped_jobs:
        assert path.exists()
        assert api.get(job_url).json()["retryable"]
        assert api.delete(f"/v1/identities/{identity_id}").status_code == 204
        assert not path.exists()
        assert "erased" in api.get(job_url).json()["message"]
        assert api.post(f"{job_url}/retry").json()["code"] == "no_file"
