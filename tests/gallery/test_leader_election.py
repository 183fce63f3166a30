"""Several processes on a single PostgreSQL database."""

import shutil
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from gallery.db import postgresql
from runtime.common.errors import UserError
from tests.app.api.helpers import register_image
from tests.e2e.helpers import add_cameras, are_all_cameras_in_state
from tests.support.factories import ANN, open_gallery, register_identity
from tests.support.load_generator import ExpectedState, run_workers
from tests.support.processes import find_free_port, run_rtsp_server, run_service, wait_until

MIN_LOAD_SECONDS = 3


def test_embedder_cannot_change_while_database_is_in_use(database_url):
    with closing(open_gallery(Path("a"), url=database_url)), pytest.raises(UserError, match="other processes use"):
        open_gallery(Path("b"), "other", database_url)


def test_unresponsive_leader_is_replaced(database_url, monkeypatch):
    monkeypatch.setattr(postgresql, "SILENCE_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("gallery.gallery.MAINTENANCE_INTERVAL_SECONDS", 0.05)
    with (
        closing(open_gallery(Path("leader"), url=database_url)) as leader,
        closing(open_gallery(Path("follower"), url=database_url)) as follower,
    ):
        assert leader.try_acquire_leadership()
        assert not follower.try_acquire_leadership()
        with leader.leader_election._lock:  # its connection stays open and sends nothing, as after a power loss
            wait_until(follower.try_acquire_leadership, 15)
        assert not leader.try_acquire_leadership()


def test_leadership_is_reacquired_after_connection_loss(database_url):
    with closing(open_gallery(Path("a"), url=database_url)) as gallery:
        assert gallery.try_acquire_leadership()
        with psycopg.connect(database_url) as connection:
            condition = "datname = current_database() AND pid <> pg_backend_pid()"
            connection.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {condition}")
        assert not gallery.try_acquire_leadership()
        assert register_identity(gallery, "Ann", ANN).name == "Ann"
        assert gallery.try_acquire_leadership()


def test_follower_shares_gallery_and_takes_over_cameras(database_url, video_directory, jpeg_images):
    rtsp_port = find_free_port()
    expected_state = ExpectedState()

    def search_names(client):
        response = client.post("/v1/search", files={"image": jpeg_images["dark"]})
        return [match["identity"]["name"] for match in response.json()["people"][0]["matches"]]

    with (
        run_rtsp_server(rtsp_port, [Path(shutil.copy(video_directory / "hall.mp4", "."))]),
        run_service("serve", "--store", database_url, "--data", "a") as (leader_process, leader),
        run_service("serve", "--store", database_url, "--data", "b") as (_, follower),
    ):
        for writer, reader in ((leader, follower), (follower, leader)):
            ann_id = register_image(writer, jpeg_images["dark"]).json()["id"]
            assert search_names(reader) == ["Ann"]
            assert writer.delete(f"/v1/identities/{ann_id}").is_success
            assert search_names(reader) == []
        add_cameras(follower, rtsp_port, ["hall"])
        wait_until(lambda: are_all_cameras_in_state(follower, "live"))
        assert follower.get("/v1/cameras/hall/view").json()["code"] == "elsewhere"
        with run_workers(expected_state, [leader, follower], 8, 0):
            time.sleep(MIN_LOAD_SECONDS)
            wait_until(
                lambda: (expected_state.erased_identity_ids and expected_state.sighting_ids) or expected_state.errors
            )
        expected_state.assert_matches_service(follower)
        leader_process.kill()
        wait_until(lambda: follower.get("/v1/cameras/hall/view").is_success)
        expected_state.assert_matches_service(follower)
