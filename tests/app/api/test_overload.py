"""A client's stalled, numerous or large requests must not block other clients."""

import asyncio
import errno
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
from PIL import Image

from app.api import dependencies, middleware, request_body, scheduling
from runtime.common.errors import UserError
from tests.support.processes import API_KEY, wait_until

FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
FORM_START = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'


@pytest.fixture
def api(start_app):
    with start_app() as client:
        yield client


def create_async_client(api, key=API_KEY):
    """Unlike those of TestClient, its requests share one event loop, as in the service."""
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.AsyncClient(transport=httpx.ASGITransport(api.app), base_url="http://test", headers=headers)


def create_viewer_client(api):
    return create_async_client(api, api.post("/v1/keys", json={"name": "viewer", "role": "viewer"}).json()["key"])


async def start_stalled_uploads(client, count):
    """Return the tasks of `count` searches once the service is waiting for the rest of each body."""
    stalled = asyncio.Semaphore(0)

    async def iterate_body():
        yield FORM_START
        stalled.release()
        await asyncio.Event().wait()

    posts = [client.post("/v1/search", content=iterate_body(), headers=FORM_HEADERS) for _ in range(count)]
    tasks = [asyncio.create_task(post) for post in posts]
    for _ in tasks:
        await stalled.acquire()
    return tasks


def test_stalled_uploads_block_neither_reads_nor_other_keys(api, jpeg_images, monkeypatch):
    monkeypatch.setattr(request_body, "STALL_THRESHOLD_SECONDS", 1000)
    viewer = create_viewer_client(api)

    async def run_scenario():
        uploads = await start_stalled_uploads(viewer, middleware.MAX_OPEN_REQUESTS["uploads"])
        assert (await viewer.get("/v1/cameras")).status_code == 200
        assert (
            await create_async_client(api).post("/v1/search", files={"image": jpeg_images["light"]})
        ).status_code == 200
        assert (await viewer.post("/v1/search", files={"image": jpeg_images["light"]})).status_code == 503
        assert not any(upload.done() for upload in uploads)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("same_key", [True, False])
def test_new_upload_replaces_the_most_stalled_upload_at_the_limit(api, jpeg_images, monkeypatch, same_key):
    monkeypatch.setitem(middleware.MAX_OPEN_REQUESTS, "uploads", 2)
    monkeypatch.setattr(middleware, "RESERVED_FOR_OTHER_KEYS", 0)
    monkeypatch.setattr(request_body, "STALL_THRESHOLD_SECONDS", 0)
    viewer = create_viewer_client(api)
    client = viewer if same_key else create_async_client(api)

    async def run_scenario():
        (older_upload,) = await start_stalled_uploads(viewer, 1)
        (newer_upload,) = await start_stalled_uploads(viewer, 1)
        assert (await client.post("/v1/search", files={"image": jpeg_images["light"]})).status_code == 200
        assert older_upload.result().status_code == 408
        assert not newer_upload.done()

    asyncio.run(run_scenario())


@pytest.mark.parametrize(("chunk_bytes", "expected_code"), [(1, "timeout"), (1000, "not_a_picture")])
def test_body_below_the_minimum_rate_times_out(api, monkeypatch, chunk_bytes, expected_code):
    monkeypatch.setattr(request_body, "IDLE_TIMEOUT_SECONDS", 0.5)

    async def iterate_body():
        yield FORM_START
        for _ in range(70):
            await asyncio.sleep(0.01)
            yield bytes(chunk_bytes)
        yield b"\r\n--b--\r\n"

    response = asyncio.run(create_async_client(api).post("/v1/search", content=iterate_body(), headers=FORM_HEADERS))
    assert response.json()["code"] == expected_code


def test_queued_searches_hold_no_threads_and_alternate_between_keys(api, monkeypatch):
    release = threading.Event()
    started_names = []

    def block_search(_, upload):
        started_names.append(upload.filename)
        release.wait(60)
        raise UserError("released")

    monkeypatch.setattr(dependencies.AppContext, "decode_upload", block_search)
    queued_keys = []
    acquire_slot = scheduling.FairQueue.acquire_slot
    monkeypatch.setattr(
        scheduling.FairQueue, "acquire_slot", lambda queue, name: queued_keys.append(name) or acquire_slot(queue, name)
    )
    viewer = create_viewer_client(api)
    admin = create_async_client(api)
    slot_count = scheduling.MAX_RUNNING_REQUESTS["image"]

    async def start_searches(client, name, count):
        queued_keys.clear()
        tasks = [asyncio.create_task(client.post("/v1/search", files={"image": (name, b"x")})) for _ in range(count)]
        while len(queued_keys) < count:
            await asyncio.sleep(0.01)
        return tasks

    async def run_scenario():
        try:
            async with asyncio.timeout(30):
                searches = await start_searches(viewer, "viewer", 100)
                searches += await start_searches(admin, "admin", 1)
                assert (await viewer.get("/v1/cameras")).status_code == 200
                assert (await admin.post("/v1/keys", json={"name": "new", "role": "viewer"})).status_code == 201
                assert len(started_names) == slot_count
        finally:
            release.set()
        assert {response.json()["message"] for response in await asyncio.gather(*searches)} == {"released"}

    asyncio.run(run_scenario())
    assert started_names.index("admin") < 5 * slot_count


def test_read_does_not_wait_for_the_key_lookups_of_a_burst(api, monkeypatch):
    authenticator = api.app.state.context.authenticator
    authenticate_request = authenticator.authenticate_request
    release = threading.Event()

    def authenticate_posts_slowly(request):
        if request.scope["method"] == "POST":
            release.wait(60)
        return authenticate_request(request)

    monkeypatch.setattr(authenticator, "authenticate_request", authenticate_posts_slowly)
    client = create_async_client(api)

    async def run_scenario():
        searches = [asyncio.create_task(client.post("/v1/search")) for _ in range(10)]
        try:
            response = await asyncio.wait_for(asyncio.create_task(client.get("/v1/cameras")), 30)
        finally:
            release.set()
        await asyncio.gather(*searches)
        return response

    assert asyncio.run(run_scenario()).status_code == 200


def test_decoded_images_share_a_pixel_budget(api, monkeypatch):
    context = api.app.state.context
    decoded_sizes = []
    monkeypatch.setattr(dependencies, "decode_opened_image", lambda image: decoded_sizes.append(image.size))

    def decode_upload(size):
        file = io.BytesIO()
        Image.new("1", size).save(file, "PNG")
        return context.decode_upload(dependencies.UploadFile(file))

    def decode_small_upload():
        with decode_upload((8, 8)):
            pass

    with ThreadPoolExecutor(1) as pool:
        with decode_upload((10_000, 4000)), decode_upload((10_000, 4000)):
            pending_decode = pool.submit(decode_small_upload)
            wait_until(context.pixel_budget._queue_lock.locked, 30)
            assert len(decoded_sizes) == 2
        pending_decode.result(30)
    assert decoded_sizes[2] == (8, 8)


@pytest.mark.parametrize("media_type", ["application/json", FORM_HEADERS["Content-Type"]])
def test_json_route_refuses_a_large_body(api, media_type):
    response = api.post("/v1/cameras", content=b" " * 2**21, headers={"Content-Type": media_type})
    assert (response.status_code, response.json()["code"]) == (413, "too_large")


def test_search_with_a_large_image_needs_no_disk_space(api, jpeg_images, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", raise_disk_full)
    monkeypatch.setattr(request_body, "MAX_TOTAL_BUFFER_BYTES", 3 * 2**20)
    for _ in range(2):  # The second search needs the buffer that the first search reserved.
        assert api.post("/v1/search", files={"image": jpeg_images["light"] + bytes(2 * 2**20)}).status_code == 200
    response = api.post("/v1/search", files={"image": jpeg_images["light"] + bytes(4 * 2**20)})
    assert (response.status_code, response.json()["code"]) == (503, "store_unavailable")


def test_upload_that_would_fill_the_disk_is_refused_before_it_is_read(api, monkeypatch):
    monkeypatch.setattr(api.app.state.context.gallery.disk, "has_space", lambda byte_count: byte_count < 10**9)
    response = api.post("/v1/videos", content=FORM_START, headers=FORM_HEADERS | {"Content-Length": str(10**9)})
    assert (response.status_code, response.json()["code"]) == (503, "store_unavailable")


@pytest.mark.parametrize(
    ("check", "expected_code"),
    [
        ("gallery.gallery.Gallery.get_storage_problem", "store_unavailable"),
        ("app.services.camera_service.CameraService.get_failure", "analysis_failing"),
    ],
)
def test_health_reports_a_failing_check(api, monkeypatch, check, expected_code):
    assert api.get("/health").json() == {"status": "ok"}
    monkeypatch.setattr(check, lambda _: "the reason")
    response = api.get("/health")
    assert (response.status_code, response.json()) == (503, {"code": expected_code, "message": "the reason"})


@pytest.mark.parametrize("declares_length", [True, False], ids=["declared", "chunked"])
def test_body_over_the_limit_is_refused_without_reading_the_rest(start_app, monkeypatch, declares_length):
    """The application is called directly, because TestClient joins the chunks and adds a Content-Length."""
    monkeypatch.setattr(middleware, "MAX_BODY_BYTES", 1000)
    pending_chunks = [b" " * 600] * 5
    headers = {"authorization": f"Bearer {API_KEY}", "content-type": "application/json"}
    headers |= {"content-length": "3000"} if declares_length else {"transfer-encoding": "chunked"}
    scope = {
        "type": "http",
        "method": "POST",
        "scheme": "http",
        "path": "/v1/cameras",
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
    }
    messages = []

    async def receive_chunk():
        return {"type": "http.request", "body": pending_chunks.pop(), "more_body": bool(pending_chunks)}

    async def send_message(message):
        messages.append(message)

    with start_app() as api:
        anyio.run(api.app, scope, receive_chunk, send_message)
    assert (messages[0]["status"], json.loads(messages[1]["body"])["code"]) == (413, "too_large")
    assert len(pending_chunks) == (5 if declares_length else 3)


def test_too_many_open_requests_are_refused(api, monkeypatch):
    monkeypatch.setitem(middleware.MAX_OPEN_REQUESTS, "requests", 0)
    response = api.get("/v1/cameras")
    assert (response.status_code, response.json()["code"], response.headers["Retry-After"]) == (503, "busy", "1")
    assert api.get("/health").is_success
