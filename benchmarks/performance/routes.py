"""Time every route of a running service, on a gallery of 1,000 crops and on a large gallery.

DATA_DIRECTORY is as for benchmarks.performance.index. The requests modify its gallery. mediamtx must be on PATH.
"""

import argparse
import itertools
import time
from collections import defaultdict
from contextlib import ExitStack, chdir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from app.demo_data import Trajectory, load_person_crop, load_sample_image, write_synthetic_video
from app.timestamps import format_time
from benchmarks.performance.index import make_gallery
from benchmarks.population import SIGHTINGS_PER_PERSON
from reid.inference import Embedder
from runtime.common.images import encode_jpeg, resize_image
from runtime.model_registry import DEFAULT_MODELS
from runtime.process_setup import configure_environment
from tests.support.processes import find_free_port, run_rtsp_server, run_service, wait_until

ROUND_COUNT = 9
VIDEO_ROUND_COUNT = 3
SECONDS_PER_DAY = 86_400


class RouteTimer:
    """Sends requests with `client`, and records their latencies in milliseconds by table label."""

    def __init__(self, client: httpx.Client) -> None:
        self.client = client
        self.latencies: dict[str, list[float]] = defaultdict(list)

    def send_request(self, route: str, *path_values: object, variant: str = "", **request_options: Any) -> Any:
        """Time `route` ("METHOD /path/{}"), and return its JSON body, if any. Streams are timed to the first chunk."""
        method, path_template = route.split()
        start_time = time.perf_counter()
        with self.client.stream(method, path_template.format(*path_values), **request_options) as response:
            response.raise_for_status()
            if path_template.endswith(("/live", "/events")):
                next(response.iter_bytes())
            else:
                response.read()
        milliseconds = 1000 * (time.perf_counter() - start_time)
        label = f"`{route.replace('{}', '…')}`"
        self.latencies[f"{label}, {variant}" if variant else label].append(milliseconds)
        has_json = "json" in response.headers.get("content-type", "") and response.content
        return response.json() if has_json else None


def time_read_routes(timer: RouteTimer, images: dict[str, bytes]) -> None:
    camera_filter = {"camera": "camera-1"}
    day_filter = {
        "since": format_time(time.time() - 10 * SECONDS_PER_DAY),
        "until": format_time(time.time() - 9 * SECONDS_PER_DAY),
    }
    for variant, image in images.items():
        timer.send_request("POST /v1/search", variant=variant, files={"image": image})
    for variant, fields in {"a camera": camera_filter, "a day": day_filter, "k=100": {"k": 100}}.items():
        files = {"image": images["a crop"]}
        timer.send_request("POST /v1/search", variant=f"a crop, {variant}", files=files, data=fields)
    sighting = timer.send_request("GET /v1/sightings")["items"][-1]
    timer.send_request("POST /v1/search", variant="a sighting", data={"sighting_id": sighting["id"]})
    timer.send_request("GET /v1/identities")
    for resource in ("identities", "sightings"):
        timer.send_request(f"GET /v1/{resource}", variant="a camera and day", params=camera_filter | day_filter)
    timer.send_request("GET /v1/identities", variant="by part of a name", params={"containing": "son 10"})
    for suffix in ("", "/images", "/sightings", "/export.csv", "/report.html"):
        timer.send_request(f"GET /v1/identities/{{}}{suffix}", sighting["identity"]["id"])
    for suffix in ("", "/frame"):
        timer.send_request(f"GET /v1/sightings/{{}}{suffix}", sighting["id"])
    timer.send_request("GET /v1/crops/{}", 1)
    for resource in ("cameras", "jobs", "keys", "webhooks", "audit", "session"):
        timer.send_request(f"GET /v1/{resource}")
    for path in ("/metrics", "/health", "/"):
        timer.send_request(f"GET {path}")


def time_write_routes(timer: RouteTimer, image: bytes, unnamed_identity_id: int, webhook_port: int) -> None:
    fields = {"name": "Ann", "allow_duplicate": True}
    identity_id = timer.send_request("POST /v1/identities", data=fields, files={"images": image})["id"]
    timer.send_request("POST /v1/identities/{}/images", identity_id, files={"images": image})
    timer.send_request("PATCH /v1/identities/{}", identity_id, json={"watched": True})
    timer.send_request("POST /v1/identities/{}/merge", identity_id, json={"identity_id": unnamed_identity_id})
    sightings = timer.client.get(f"/v1/identities/{identity_id}/sightings").json()["items"]
    timer.send_request("POST /v1/identities/{}/split", identity_id, json={"sighting_ids": [sightings[0]["id"]]})
    timer.send_request("POST /v1/sightings/{}/confirm", sightings[1]["id"], json={"identity_id": identity_id})
    timer.send_request("PATCH /v1/sightings/{}", sightings[1]["id"], json={"held": True})
    timer.send_request("POST /v1/identities/{}/hold", identity_id, json={"held": False})
    timer.send_request("POST /v1/identities/{}/unregister", identity_id)
    timer.send_request("DELETE /v1/identities/{}", identity_id)
    timer.send_request("GET /v1/events", params={"after": 0})
    api_key = timer.send_request("POST /v1/keys", json={"name": "desk", "role": "viewer"})
    timer.send_request("DELETE /v1/keys/{}", api_key["id"])
    webhook_url = f"http://127.0.0.1:{webhook_port}"
    webhook = timer.send_request("POST /v1/webhooks", json={"url": webhook_url, "events": ["alert"]})
    timer.send_request("DELETE /v1/webhooks/{}", webhook["id"])
    timer.send_request("POST /v1/session")
    timer.send_request("DELETE /v1/session")


def time_video_routes(timer: RouteTimer, video_path: Path, rtsp_port: int) -> None:
    timer.send_request("POST /v1/cameras", json={"name": "door", "url": f"rtsp://127.0.0.1:{rtsp_port}/door"})
    wait_until(lambda: timer.client.get("/v1/cameras/door/view").is_success)
    for suffix in ("", "/view", "/live"):
        timer.send_request(f"GET /v1/cameras/{{}}{suffix}", "door")
    timer.send_request("PATCH /v1/cameras/{}", "door", json={"paused": True})
    timer.send_request("DELETE /v1/cameras/{}", "door")
    fields = {"camera": "yard", "start": "2027-01-01"}
    job = timer.send_request("POST /v1/videos", data=fields, files={"video": video_path.read_bytes()})
    wait_until(lambda: timer.send_request("GET /v1/jobs/{}", job["id"])["state"] == "done")


def list_unnamed_identity_ids(client: httpx.Client) -> list[int]:
    identities = client.get("/v1/identities", params={"named": False, "limit": 1000}).json()["items"]
    return [identity["id"] for identity in identities if identity["sighting_count"] == SIGHTINGS_PER_PERSON]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=lambda path: Path(path).resolve(), help="see benchmarks.population")
    parser.add_argument("data_directory", type=lambda path: Path(path).resolve())
    parser.add_argument("--crops", type=int, default=1_000_000)
    options = parser.parse_args()
    configure_environment()
    images = {
        "a crop": encode_jpeg(load_person_crop("light-coat")),
        "a street with 3 people": encode_jpeg(load_sample_image()),
        "the same at 12 megapixels": encode_jpeg(resize_image(load_sample_image(), 3000, 4000)),
    }
    port = find_free_port()
    embedder = Embedder(DEFAULT_MODELS["reid"], "cpu")
    timers = []
    with TemporaryDirectory() as working_directory, chdir(working_directory), ExitStack() as stack:
        for data_directory, crop_count in ((Path("small"), 1000), (options.data_directory, options.crops)):
            make_gallery(data_directory, options.recording, crop_count, embedder)
            start_time = time.perf_counter()
            _, client = stack.enter_context(run_service("serve", "--data", data_directory))
            timer = RouteTimer(client)
            timer.latencies["`crosscam serve`, until it responds"].append(1000 * (time.perf_counter() - start_time))
            timers.append(timer)
        for _, timer in itertools.product(range(ROUND_COUNT), timers):
            time_read_routes(timer, images)
        for timer in timers:
            for identity_id in list_unnamed_identity_ids(timer.client)[:ROUND_COUNT]:
                time_write_routes(timer, images["a crop"], identity_id, port)
        video_path = Path("door.mp4")
        write_synthetic_video(video_path, [Trajectory("dark-coat", 0, 4)], 4, 0)
        with run_rtsp_server(port, [video_path]):
            for _, timer in itertools.product(range(VIDEO_ROUND_COUNT), timers):
                time_video_routes(timer, video_path, port)
    print(f"| ms | 1,000 crops | {options.crops:,} |\n|---|---|---|")
    for label in timers[0].latencies:
        print(f"| {label} |", *(f"{median(timer.latencies[label]):,.0f} |" for timer in timers))


if __name__ == "__main__":
    main()
