"""The client: one method for each operation of the REST API."""

import json
import os
import ssl
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from enum import Enum
from typing import Any, Literal, Self

import httpx

from crosscam_client import models
from crosscam_client._encoding import (
    Box,
    FileSource,
    Polygons,
    Timestamp,
    build_camera_path,
    build_idempotency_header,
    build_version_header,
    encode_box,
    encode_fields,
    open_upload,
    read_images,
)
from crosscam_client._transport import Connection
from crosscam_client.errors import ConfigurationError
from crosscam_client.models import Page
from crosscam_client.streams import EventStream, parse_mjpeg

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_PAGE_SIZE = 100
TERMINAL_JOB_STATES = ("done", "failed", "cancelled")

Mode = Literal["auto", "scene", "crop"]
Role = Literal["viewer", "operator", "admin"]


class _Sentinel(Enum):
    UNCHANGED = "unchanged"


class Client:
    """A synchronous client for one crosscam service. Use it as a context manager, or call `close`.

    The methods share these conventions:

    - An image or a video is a path, bytes, or a binary file.
    - A time is a timezone-aware datetime or an RFC 3339 string. `since` and `until` select overlapping sightings.
    - `box` is x1, y1, x2, y2 in upright pixels, and selects one person. `mode` says whether an image is a whole
      scene or a crop of one person.
    - With `version`, a write raises PreconditionFailedError if the resource has changed since that version.
    - An `iter_` method requests `page_size` items (at most 1,000) at a time, newest first, as it is consumed.
    - An error response raises APIError, and a connection failure raises TransportError. No request is retried.

    Args:
        url: The base URL. The default is CROSSCAM_URL, or else http://127.0.0.1:8000.
        api_key: The API key. The default is CROSSCAM_API_KEY.
        timeout: The seconds to wait for each read or write on the socket, or None for no limit.
        ssl_context: Replaces the default, which trusts httpx's and the system's authorities and SSL_CERT_FILE.
        transport: Replaces the network transport, such as with `httpx.MockTransport` in a test.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float | None = 120.0,
        ssl_context: ssl.SSLContext | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        if url is None:
            url = os.environ.get("CROSSCAM_URL") or DEFAULT_URL
        if api_key is None:
            api_key = os.environ.get("CROSSCAM_API_KEY", "")
        api_key = api_key.strip()
        if not api_key:
            raise ConfigurationError("no API key was given; pass api_key or set CROSSCAM_API_KEY")
        if not (api_key.isascii() and api_key.isprintable()):
            raise ConfigurationError("api_key must contain only printable ASCII characters")
        self.url = url.rstrip("/")
        self._connection = Connection(self.url, api_key, timeout, ssl_context, transport)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection pool."""
        self._connection.close()

    # Search

    def search_by_image(
        self,
        image: FileSource,
        *,
        k: int | None = None,
        min_score: float | None = None,
        camera: str | None = None,
        since: Timestamp | None = None,
        until: Timestamp | None = None,
        box: Box | None = None,
        mode: Mode = "auto",
        crops: bool = False,
    ) -> models.SearchResult:
        """Return the best `k` identities (5 by default) that reach `min_score`, for each person in `image`.

        `camera`, `since` and `until` restrict the search to such sightings. `crops` adds an image of each person.
        """
        form = {
            "k": k,
            "min_score": min_score,
            "camera": camera,
            "since": since,
            "until": until,
            "box": encode_box(box),
            "mode": mode,
            "crops": crops,
        }
        files = read_images("image", [image])
        return self._connection.request_model(models.SearchResult, "POST", "/v1/search", data=form, files=files)

    def search_by_sighting(
        self,
        sighting_id: int,
        *,
        k: int | None = None,
        min_score: float | None = None,
        camera: str | None = None,
        since: Timestamp | None = None,
        until: Timestamp | None = None,
    ) -> models.SearchResult:
        """Search for the person of a stored sighting. The options are those of `search_by_image`."""
        form = {
            "sighting_id": sighting_id,
            "k": k,
            "min_score": min_score,
            "camera": camera,
            "since": since,
            "until": until,
        }
        return self._connection.request_model(models.SearchResult, "POST", "/v1/search", data=form)

    # Identities

    def register_identity(
        self,
        name: str,
        images: FileSource | Sequence[FileSource],
        *,
        external_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        watched: bool = False,
        allow_duplicate: bool = False,
        taken: Timestamp | None = None,
        box: Box | None = None,
        mode: Mode = "auto",
        idempotency_key: str | None = None,
    ) -> models.Identity:
        """Create a named identity. The sightings that match its images take the name.

        Args:
            name: The person's name.
            images: One to 32 images of the person.
            external_id: The person's unique id in another system.
            metadata: A JSON object to store with the identity.
            watched: Whether the person raises alerts.
            allow_duplicate: Whether this is a different person with the name or appearance of a registered one.
            taken: The capture time. The default is each image's EXIF time, or else now.
            box: The person's bounding box, if there is one image.
            mode: Whether the images are scenes or crops.
            idempotency_key: A unique string. A retry with the same key and arguments stores nothing more.
        """
        form = {
            "name": name,
            "external_id": external_id,
            "metadata": None if metadata is None else json.dumps(dict(metadata)),
            "watched": watched,
            "allow_duplicate": allow_duplicate,
            "taken": taken,
            "box": encode_box(box),
            "mode": mode,
        }
        files = read_images("images", images)
        headers = build_idempotency_header(idempotency_key)
        return self._connection.request_model(
            models.Identity, "POST", "/v1/identities", data=form, files=files, headers=headers
        )

    def add_images(
        self,
        identity_id: int,
        images: FileSource | Sequence[FileSource],
        *,
        taken: Timestamp | None = None,
        box: Box | None = None,
        mode: Mode = "auto",
        idempotency_key: str | None = None,
    ) -> models.Identity:
        """Register more images of a named identity. The options are those of `register_identity`."""
        path = f"/v1/identities/{identity_id:d}/images"
        form = {"taken": taken, "box": encode_box(box), "mode": mode}
        files = read_images("images", images)
        headers = build_idempotency_header(idempotency_key)
        return self._connection.request_model(models.Identity, "POST", path, data=form, files=files, headers=headers)

    def list_images(self, identity_id: int) -> list[models.RegisteredImage]:
        """Return the identity's registered images."""
        path = f"/v1/identities/{identity_id:d}/images"
        return self._connection.request_model(Page[models.RegisteredImage], "GET", path).items

    def iter_identities(
        self,
        *,
        named: bool | None = None,
        watched: bool | None = None,
        name: str | None = None,
        containing: str | None = None,
        external_id: str | None = None,
        camera: str | None = None,
        since: Timestamp | None = None,
        until: Timestamp | None = None,
        page_size: int = DEFAULT_PAGE_SIZE,
    ) -> Iterator[models.Identity]:
        """Yield the identities that pass every filter. `containing` is a substring of the name."""
        query = {
            "named": named,
            "watched": watched,
            "name": name,
            "containing": containing,
            "external_id": external_id,
            "camera": camera,
            "since": since,
            "until": until,
            "limit": page_size,
        }
        return self._connection.iterate_items(Page[models.Identity], "/v1/identities", query)

    def get_identity(self, identity_id: int) -> models.Identity:
        """Return an identity. The id of a merged identity returns the one that it was merged into."""
        return self._connection.request_model(models.Identity, "GET", f"/v1/identities/{identity_id:d}")

    def list_candidates(self, identity_id: int, *, k: int | None = None) -> list[models.Candidate]:
        """Return the `k` (10 by default) most similar other identities, best first."""
        path = f"/v1/identities/{identity_id:d}/candidates"
        return self._connection.request_model(Page[models.Candidate], "GET", path, params={"k": k}).items

    def update_identity(
        self,
        identity_id: int,
        *,
        name: str | None = None,
        external_id: str | _Sentinel | None = _Sentinel.UNCHANGED,
        metadata: Mapping[str, Any] | None = None,
        watched: bool | None = None,
        allow_duplicate: bool | None = None,
        version: str | None = None,
    ) -> models.Identity:
        """Set the given fields; `external_id=None` clears that one. Naming an identity confirms its sightings."""
        body = encode_fields({"name": name, "watched": watched, "allow_duplicate": allow_duplicate})
        if metadata is not None:
            body["metadata"] = dict(metadata)
        if external_id is not _Sentinel.UNCHANGED:
            body["external_id"] = external_id
        path = f"/v1/identities/{identity_id:d}"
        headers = build_version_header(version)
        return self._connection.request_model(models.Identity, "PATCH", path, json=body, headers=headers)

    def erase_identity(
        self, identity_id: int, *, include: Iterable[int | models.Identity] = (), version: str | None = None
    ) -> None:
        """Erase an identity with its images and sightings, even those on hold.

        `include` holds other identities to erase with it. For an Identity, unlike an id, its version is checked too.
        """
        entries = [
            f"{entry.id}:{entry.version}" if isinstance(entry, models.Identity) else f"{entry:d}" for entry in include
        ]
        path = f"/v1/identities/{identity_id:d}"
        headers = build_version_header(version)
        self._connection.request_no_content("DELETE", path, params={"include": entries}, headers=headers)

    def unregister_identity(self, identity_id: int, *, version: str | None = None) -> None:
        """Erase the identity's name, details and registered images, and keep its sightings."""
        path = f"/v1/identities/{identity_id:d}/unregister"
        self._connection.request_no_content("POST", path, headers=build_version_header(version))

    def set_identity_hold(self, identity_id: int, *, held: bool, version: str | None = None) -> None:
        """Exempt all of the identity's present sightings from expiry, or release them."""
        path = f"/v1/identities/{identity_id:d}/hold"
        self._connection.request_no_content("POST", path, json={"held": held}, headers=build_version_header(version))

    def merge_identities(
        self, identity_id: int, other_identity_id: int, *, version: str | None = None, other_version: str | None = None
    ) -> models.Identity:
        """Merge the other identity into the first, and return the result. If only the other is named, its id stays."""
        path = f"/v1/identities/{identity_id:d}/merge"
        body = encode_fields({"identity_id": other_identity_id, "version": other_version})
        headers = build_version_header(version)
        return self._connection.request_model(models.Identity, "POST", path, json=body, headers=headers)

    def split_identity(
        self, identity_id: int, sighting_ids: Iterable[int], *, version: str | None = None
    ) -> models.Identity:
        """Move `sighting_ids` to a new, unnamed identity, and return that identity."""
        path = f"/v1/identities/{identity_id:d}/split"
        body = {"sighting_ids": list(sighting_ids)}
        headers = build_version_header(version)
        return self._connection.request_model(models.Identity, "POST", path, json=body, headers=headers)

    def export_csv(
        self,
        identity_id: int,
        *,
        camera: str | None = None,
        since: Timestamp | None = None,
        until: Timestamp | None = None,
    ) -> bytes:
        """Return a CSV file of the identity's sightings, in chronological order."""
        query = {"camera": camera, "since": since, "until": until}
        return self._connection.request_bytes(f"/v1/identities/{identity_id:d}/export.csv", "text/csv", params=query)

    def export_report(
        self,
        identity_id: int,
        *,
        camera: str | None = None,
        since: Timestamp | None = None,
        until: Timestamp | None = None,
    ) -> bytes:
        """Return a self-contained HTML file with the identity's images and sightings."""
        query = {"camera": camera, "since": since, "until": until}
        return self._connection.request_bytes(f"/v1/identities/{identity_id:d}/report.html", "text/html", params=query)

    # Sightings and their images

    def iter_sightings(
        self,
        *,
        identity_id: int | None = None,
        camera: str | None = None,
        since: Timestamp | None = None,
        until: Timestamp | None = None,
        page_size: int = DEFAULT_PAGE_SIZE,
    ) -> Iterator[models.Sighting]:
        """Yield the sightings that pass every filter."""
        path = "/v1/sightings" if identity_id is None else f"/v1/identities/{identity_id:d}/sightings"
        query = {"camera": camera, "since": since, "until": until, "limit": page_size}
        return self._connection.iterate_items(Page[models.Sighting], path, query)

    def get_sighting(self, sighting_id: int) -> models.Sighting:
        """Return a sighting."""
        return self._connection.request_model(models.Sighting, "GET", f"/v1/sightings/{sighting_id:d}")

    def set_sighting_hold(self, sighting_id: int, *, held: bool) -> models.Sighting:
        """Exempt a sighting from expiry and eviction, or release it."""
        path = f"/v1/sightings/{sighting_id:d}"
        return self._connection.request_model(models.Sighting, "PATCH", path, json={"held": held})

    def confirm_sighting(self, sighting_id: int, identity_id: int) -> models.Sighting:
        """Confirm that the sighting shows `identity_id`, its current identity. To reject it, use `split_identity`."""
        path = f"/v1/sightings/{sighting_id:d}/confirm"
        return self._connection.request_model(models.Sighting, "POST", path, json={"identity_id": identity_id})

    def get_frame(self, sighting_id: int) -> bytes:
        """Return a downscaled frame from the start of the sighting, as JPEG."""
        return self.download_image(f"/v1/sightings/{sighting_id:d}/frame")

    def get_crop(self, crop_id: int) -> bytes:
        """Return a crop or a registered image, as JPEG."""
        return self.download_image(f"/v1/crops/{crop_id:d}")

    def download_image(self, url: str) -> bytes:
        """Return the JPEG at a `picture_url`, a `frame_url`, one of `crop_urls`, or a registered image's `url`."""
        if not url.startswith("/v1/"):  # An absolute URL would send the API key to its host.
            raise ValueError(f"url must be a path that starts with /v1/, got {url!r}")
        return self._connection.request_bytes(url, "image/jpeg")

    # Cameras

    def add_camera(self, name: str, url: str, *, paused: bool = False, ignore: Polygons = ()) -> models.Camera:
        """Start tracking the RTSP stream at `url`. An unreachable camera is refused unless it is `paused`.

        `ignore` holds polygons of (x, y) fractions of the frame. A person centred in one is not tracked.
        """
        body = {"name": name, "url": url, "paused": paused, "ignore": ignore}
        return self._connection.request_model(models.Camera, "POST", "/v1/cameras", json=body)

    def list_cameras(self) -> list[models.Camera]:
        """Return every camera with its state."""
        return self._connection.request_model(Page[models.Camera], "GET", "/v1/cameras").items

    def get_camera(self, name: str) -> models.Camera:
        """Return a camera with its state."""
        return self._connection.request_model(models.Camera, "GET", build_camera_path(name))

    def update_camera(
        self,
        name: str,
        *,
        url: str | None = None,
        paused: bool | None = None,
        ignore: Polygons | None = None,
        version: str | None = None,
    ) -> models.Camera:
        """Set the given fields, which are those of `add_camera`. `version` detects changes to `ignore` only."""
        path = build_camera_path(name)
        body = encode_fields({"url": url, "paused": paused, "ignore": ignore})
        headers = build_version_header(version)
        return self._connection.request_model(models.Camera, "PATCH", path, json=body, headers=headers)

    def remove_camera(self, name: str) -> None:
        """Remove a camera, and keep its sightings."""
        self._connection.request_no_content("DELETE", build_camera_path(name))

    def get_camera_view(self, name: str) -> models.CameraView:
        """Return the camera's latest analysed frame and its people. Raise ConflictError unless it is live."""
        return self._connection.request_model(models.CameraView, "GET", f"{build_camera_path(name)}/view")

    def stream_frames(self, name: str) -> Generator[bytes, None, None]:
        """Yield the camera's annotated frames as JPEG, until it is removed or the service closes the stream.

        If the camera sends no frame within the client's `timeout`, this raises RequestTimeoutError.
        """
        response = self._connection.open_stream(f"{build_camera_path(name)}/live", "multipart/x-mixed-replace")
        with closing(response), self._connection.translate_errors():
            yield from parse_mjpeg(response.iter_bytes())

    # Recordings

    def upload_video(self, video: FileSource, *, camera: str, start: Timestamp) -> models.Job:
        """Stream a video to the service and queue its analysis. `start` is the time of its first frame."""
        form = {"camera": camera, "start": start}
        with open_upload(video) as upload:
            return self._connection.request_model(models.Job, "POST", "/v1/videos", data=form, files={"video": upload})

    def iter_jobs(self, *, page_size: int = DEFAULT_PAGE_SIZE) -> Iterator[models.Job]:
        """Yield the jobs."""
        return self._connection.iterate_items(Page[models.Job], "/v1/jobs", {"limit": page_size})

    def get_job(self, job_id: int) -> models.Job:
        """Return a job with its progress."""
        return self._connection.request_model(models.Job, "GET", f"/v1/jobs/{job_id:d}")

    def wait_for_job(self, job_id: int, *, timeout: float | None = None, poll_interval: float = 1.0) -> models.Job:
        """Return the job once its `state` is done, failed or cancelled. Raise TimeoutError after `timeout` seconds."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while (job := self.get_job(job_id)).state not in TERMINAL_JOB_STATES:
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise TimeoutError(f"job {job_id} is still {job.state} after timeout={timeout} seconds")
            time.sleep(min(poll_interval, remaining_seconds))
        return job

    def update_job(self, job_id: int, *, start: Timestamp) -> models.Job:
        """Correct the time of the video's first frame. Its sightings move with it."""
        body = encode_fields({"start": start})
        return self._connection.request_model(models.Job, "PATCH", f"/v1/jobs/{job_id:d}", json=body)

    def cancel_job(self, job_id: int) -> models.Job:
        """Stop a queued or running job, and keep its file and sightings."""
        return self._connection.request_model(models.Job, "POST", f"/v1/jobs/{job_id:d}/cancel")

    def retry_job(self, job_id: int) -> models.Job:
        """Queue a failed or cancelled job, which resumes where it stopped."""
        return self._connection.request_model(models.Job, "POST", f"/v1/jobs/{job_id:d}/retry")

    def remove_job(self, job_id: int) -> None:
        """Delete a job, its file and its sightings."""
        self._connection.request_no_content("DELETE", f"/v1/jobs/{job_id:d}")

    # Events

    def stream_events(self, *, after: int | None = None, reconnect_timeout: float | None = 300.0) -> EventStream:
        """Connect to the event stream. No event that happens after this call returns is skipped.

        Args:
            after: The id of the last event that was processed. 0 replays the whole log, and None starts from now.
            reconnect_timeout: The seconds to keep reconnecting before the error is raised, or None for no limit.
        """
        return EventStream(self._connection, after, reconnect_timeout)

    def iter_alerts(self, *, page_size: int = DEFAULT_PAGE_SIZE) -> Iterator[models.Alert]:
        """Yield the watchlist's past alerts."""
        return self._connection.iterate_items(Page[models.Alert], "/v1/alerts", {"limit": page_size})

    def create_webhook(self, url: str, *, events: Sequence[str] = ()) -> models.CreatedWebhook:
        """Have the service post events to `url`. `events` holds the kinds to send; the default is all."""
        body = {"url": url, "events": events}
        return self._connection.request_model(models.CreatedWebhook, "POST", "/v1/webhooks", json=body)

    def list_webhooks(self) -> list[models.Webhook]:
        """Return every webhook with its delivery status."""
        return self._connection.request_model(Page[models.Webhook], "GET", "/v1/webhooks").items

    def remove_webhook(self, webhook_id: int) -> None:
        """Remove a webhook."""
        self._connection.request_no_content("DELETE", f"/v1/webhooks/{webhook_id:d}")

    # Access and monitoring

    def create_key(self, name: str, role: Role) -> models.CreatedKey:
        """Create an API key. Only this response contains its secret."""
        return self._connection.request_model(models.CreatedKey, "POST", "/v1/keys", json={"name": name, "role": role})

    def list_keys(self) -> list[models.Key]:
        """Return the API keys, without their secrets."""
        return self._connection.request_model(Page[models.Key], "GET", "/v1/keys").items

    def revoke_key(self, key_id: int) -> None:
        """Revoke an API key, and end its sessions and streams."""
        self._connection.request_no_content("DELETE", f"/v1/keys/{key_id:d}")

    def get_session(self) -> models.Caller:
        """Return the name and role of this client's API key."""
        return self._connection.request_model(models.Caller, "GET", "/v1/session")

    def create_session(self) -> models.Caller:
        """Open a cookie session, as the web page does. The other methods need none."""
        return self._connection.request_model(models.Caller, "POST", "/v1/session")

    def delete_session(self) -> None:
        """End the session that `create_session` opened."""
        self._connection.request_no_content("DELETE", "/v1/session")

    def iter_audit_entries(
        self,
        *,
        key: str | None = None,
        action: str | None = None,
        identity_id: int | None = None,
        since: Timestamp | None = None,
        until: Timestamp | None = None,
        page_size: int = DEFAULT_PAGE_SIZE,
    ) -> Iterator[models.AuditEntry]:
        """Yield the audit log's entries that pass every filter. `key` is the name of an API key."""
        query = {
            "key": key,
            "action": action,
            "identity_id": identity_id,
            "since": since,
            "until": until,
            "limit": page_size,
        }
        return self._connection.iterate_items(Page[models.AuditEntry], "/v1/audit", query)

    def get_health(self) -> models.Health:
        """Return the status of a healthy service. An unhealthy one raises ServiceUnavailableError."""
        return self._connection.request_model(models.Health, "GET", "/health")

    def get_metrics(self) -> str:
        """Return the metrics in the Prometheus text format."""
        return self._connection.request_bytes("/metrics", "text/plain").decode()
