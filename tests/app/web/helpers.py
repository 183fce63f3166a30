"""REST calls that prepare and inspect the service's state for the tests of the web page."""

import itertools
import struct
from typing import NamedTuple

import httpx

from tests.support.processes import wait_until

_upload_counter = itertools.count()


class Deployment(NamedTuple):
    client: httpx.Client
    api_key: str
    sign_in_url: str  # Valid for a single use.
    rtsp_url: str


def list_items(client, path, **query):
    return client.get(f"/v1/{path}", params=query).json()["items"]


def wait_for_sightings_to_close(client):
    wait_until(lambda: not any(sighting["open"] for sighting in list_items(client, "sightings")))


def upload_videos(client, video_directory, **cameras_by_stem):
    """Upload videos with start times a minute apart, wait for the jobs, and return the first sighting's identity id."""
    # The same video with the same start time would stay erased after an earlier test.
    upload_index = next(_upload_counter)
    # An MP4 "free" box makes the content unique. Identical content would only retime the earlier job.
    padding = struct.pack(">I4sI", 12, b"free", upload_index)
    for minute, (stem, camera) in enumerate(cameras_by_stem.items()):
        fields = {"camera": camera, "start": f"2026-05-17T06:0{minute}:00.{upload_index:02}Z"}
        content = (video_directory / f"{stem}.mp4").read_bytes() + padding
        assert client.post("/v1/videos", data=fields, files={"video": content}).is_success
    wait_until(lambda: all(job["state"] == "done" for job in list_items(client, "jobs")))
    return min(list_items(client, "sightings"), key=lambda sighting: sighting["start"])["identity"]["id"]


def register_identity(client, name, jpeg):
    return client.post("/v1/identities", data={"name": name}, files={"images": jpeg}).json()["id"]
