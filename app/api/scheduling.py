"""Queue slow requests on the event loop, so that they cannot occupy the thread pool that all routes share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from app.api.json_limits import MAX_JSON_BYTES, MAX_JSON_VALUES, exceeds_value_limit
from app.api.request_body import FormReader, RequestBody
from runtime.process_setup import count_usable_cores

VIDEO_PATH = "/v1/videos"
# More image requests than cores add no throughput, and compete with the event loop for the GIL.
IMAGE_SLOT_COUNT = min(4, max(2, count_usable_cores()))
# Their sum is below the pool's 40 threads, so reads always find a thread.
MAX_RUNNING_REQUESTS = {"image": IMAGE_SLOT_COUNT, "video": 4, "write": 12}


class FairQueue:
    """Runs `slot_count` requests at once. A request waits behind at most `slot_count` requests of each other key."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._slots = anyio.Semaphore(slot_count)
        self._slots_by_key: WeakValueDictionary[str, anyio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def acquire_slot(self, key_name: str) -> AsyncIterator[None]:
        key_slots = self._slots_by_key.setdefault(key_name, anyio.Semaphore(self._slot_count))
        async with key_slots, self._slots:
            yield


class RequestScheduler:
    def __init__(self, check_disk_space: Callable[[int], None]) -> None:
        self._queues = {kind: FairQueue(slot_count) for kind, slot_count in MAX_RUNNING_REQUESTS.items()}
        self._form_reader = FormReader(check_disk_space)

    @asynccontextmanager
    async def schedule_request(self, request: Request, accepts_form: bool) -> AsyncIterator[None]:
        """Receive the whole body, then wait for a slot: a slow client never holds one. Reads do not wait."""
        if request.method in ("GET", "HEAD"):
            yield
            return
        body: RequestBody = request.state.body
        key_name = request.state.key.name
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        try:
            if accepts_form and media_type == "multipart/form-data":
                body.check_declared_size()
                queue = self._queues["video" if request.scope["path"] == VIDEO_PATH else "image"]
                async with self._form_reader.read_form(request, body.declared_bytes), queue.acquire_slot(key_name):
                    yield
            else:
                body.limit_size(MAX_JSON_BYTES)
                if exceeds_value_limit(await request.body()):
                    raise HTTPException(422, f"the body must contain at most {MAX_JSON_VALUES:,} JSON values")
                async with self._queues["image" if accepts_form else "write"].acquire_slot(key_name):
                    yield
        except ClientDisconnect:
            raise HTTPException(400, "the client disconnected before the end of the request body") from None
