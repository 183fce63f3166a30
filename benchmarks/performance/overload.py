"""Measure how a service responds to stalled uploads, a burst of searches and the largest inputs.

    python -m benchmarks.performance.overload [--formats PNG JPEG WEBP]

It starts its own service on loopback, and exits with status 1 if a measurement exceeds its limit.
"""

import argparse
import io
import socket
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, chdir
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import PIL.Image
import psutil

from app.demo_data import load_sample_image
from runtime.common.images import IMAGE_FORMATS, MAX_PIXELS, encode_jpeg
from tests.support.processes import open_stalled_upload, run_service

STALLED_UPLOAD_COUNT = 256
SEARCH_COUNT = 100
LARGE_IMAGE_BYTES = 2 * 10**6
MAX_ADDED_GB = 1.5
PROBE_INTERVAL_SECONDS = 0.02


def time_camera_list(client: httpx.Client) -> float:
    """Return the seconds that GET /v1/cameras takes."""
    start = time.perf_counter()
    client.get("/v1/cameras").raise_for_status()
    return time.perf_counter() - start


def send_requests(requests: list[httpx.Request]) -> Counter[int]:
    """Send `requests` at once, and return the count of each status."""
    limits = httpx.Limits(max_connections=None)
    with httpx.Client(limits=limits, trust_env=False, timeout=600) as sender, ThreadPoolExecutor(len(requests)) as pool:

        def send_request(request: httpx.Request) -> int:  # Pickling drops a request's stream and its timeout.
            response = sender.request(request.method, request.url, content=request.content, headers=request.headers)
            return response.status_code

        return Counter(pool.map(send_request, requests))


def sample_during_requests(
    requests: list[httpx.Request], take_sample: Callable[[], float]
) -> tuple[list[float], Counter[int]]:
    """Send `requests` at once. Return the samples taken until the last response, and the count of each status.

    Another process sends them. In this process, a sample would include the wait for the GIL behind their threads.
    """
    for request in requests:
        request.read()
    samples: list[float] = []
    with ProcessPoolExecutor(1) as pool:
        pool.submit(len, ()).result()  # Starts the process.
        future = pool.submit(send_requests, requests)
        while not samples or not future.done():
            samples.append(take_sample())
            time.sleep(PROBE_INTERVAL_SECONDS)
        return samples, future.result()


def build_searches(client: httpx.Client, image: bytes, count: int) -> list[httpx.Request]:
    return [client.build_request("POST", "/v1/search", files={"image": image})] * count


def encode_blank_image(size: tuple[int, int], image_format: str, mode: str) -> bytes:
    """Encode an image with an EXIF rotation, and alpha if `mode` has it: the most expensive decoder paths."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 7
    options: dict[str, Any] = {"exif": exif.tobytes(), "compression": "tiff_deflate", "speed": 10}
    if image_format == "HEIF":
        options["enc_params"] = {"preset": "ultrafast"}
    file = io.BytesIO()
    PIL.Image.new(mode, size).save(file, image_format, **options)
    return file.getvalue()


def report_result(label: str, value: float, limit: float, unit: str, statuses: Counter[int], expected: int) -> bool:
    passed = value <= limit and set(statuses) == {expected}
    print(f"{'ok  ' if passed else 'FAIL'} {label}: {value:.3f} {unit} (limit {limit:.3f}), statuses {dict(statuses)}")
    return passed


def measure_latency(client: httpx.Client) -> list[bool]:
    image = encode_jpeg(load_sample_image())
    client.post("/v1/search", files={"image": image}).raise_for_status()
    idle_seconds = statistics.median(time_camera_list(client) for _ in range(50))
    limit = 5 * idle_seconds + 0.2
    print(f"GET /v1/cameras takes {idle_seconds:.4f} s when idle. Below is its longest time under each load.")
    results = []

    def measure_load(label: str, requests: list[httpx.Request], expected_status: int) -> None:
        samples, statuses = sample_during_requests(requests, lambda: time_camera_list(client))
        label = f"{label} ({len(samples)} samples, median {statistics.median(samples):.3f} s)"
        results.append(report_result(label, max(samples), limit, "s", statuses, expected_status))

    with ExitStack() as stack:
        uploads: list[socket.socket] = [
            stack.enter_context(open_stalled_upload(client)) for _ in range(STALLED_UPLOAD_COUNT)
        ]
        time.sleep(2)
        measure_load(f"{len(uploads)} stalled uploads and a search", build_searches(client, image, 1), 200)
    measure_load(f"{SEARCH_COUNT} searches", build_searches(client, image, SEARCH_COUNT), 200)
    large_image = image.ljust(LARGE_IMAGE_BYTES, b"\0")  # A decoder ignores the bytes after the end of a JPEG.
    measure_load(f"{SEARCH_COUNT} searches of 2 MB", build_searches(client, large_image, SEARCH_COUNT), 200)
    for megabytes, expected_status in ((1, 422), (30, 413)):
        content = b'{"name": "a", "url": "b", "ignore": [' + b"[]," * (megabytes * 10**6 // 3) + b"[]]}"
        headers = {"Content-Type": "application/json"}
        request = client.build_request("POST", "/v1/cameras", content=content, headers=headers)
        measure_load(f"{megabytes} MB of JSON", [request], expected_status)
    return results


def measure_memory(client: httpx.Client, process: psutil.Process, image_formats: list[str]) -> list[bool]:
    largest_size = (10_000, MAX_PIXELS // 10_000)
    cases = [((1, MAX_PIXELS), "PNG", "1", 413)]
    cases += [(largest_size, name, "RGB" if name == "JPEG" else "RGBA", 200) for name in image_formats]
    idle_bytes = process.memory_info().rss
    results = []
    for size, image_format, mode, expected_status in cases:
        requests = build_searches(client, encode_blank_image(size, image_format, mode), 4)
        samples, statuses = sample_during_requests(requests, lambda: process.memory_info().rss)
        label = f"memory added by 4 searches with a {size[0]}x{size[1]} {image_format}"
        added_gb = (max(samples) - idle_bytes) / 1e9
        results.append(report_result(label, added_gb, MAX_ADDED_GB, "GB", statuses, expected_status))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="*", choices=IMAGE_FORMATS, default=["PNG", "JPEG"])
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory, chdir(directory), run_service("serve") as (process, client):
        results = measure_latency(client)
        results += measure_memory(client, psutil.Process(process.pid), arguments.formats)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
