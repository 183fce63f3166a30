"""Receive a request's body within a size limit and a timeout, and parse it if it is a multipart form."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

import anyio
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive

IDLE_TIMEOUT_SECONDS = 30.0
MIN_BYTES_PER_SECOND = 1000
STALL_THRESHOLD_SECONDS = 1.0  # A body this far behind the minimum rate may be aborted to admit a new request.
# Read or parsed at once. It is just above the 64 KiB at which uvicorn pauses a connection.
MAX_CHUNK_BYTES = 68 * 2**10
MAX_BUFFER_BYTES = 32 * 2**20
MAX_TOTAL_BUFFER_BYTES = 256 * 2**20


class RequestBody:
    """Wraps ASGI's `receive`, and raises HTTPException 413 or 408 for a body that is too large or too slow.

    Waiting for the client uses up the timeout. Every MIN_BYTES_PER_SECOND bytes restore one second of it, up to
    IDLE_TIMEOUT_SECONDS, so a client cannot hold a request open by sending single bytes.
    """

    def __init__(self, receive: Receive, declared_bytes: int | None, max_bytes: int) -> None:
        self.declared_bytes = declared_bytes
        self._receive = receive
        self._max_bytes = max_bytes
        self._received_bytes = 0
        self._is_complete = False
        self._timeout_seconds = IDLE_TIMEOUT_SECONDS
        self._pending_read: anyio.CancelScope | None = None

    def limit_size(self, max_bytes: int) -> None:
        """Lower the size limit to `max_bytes`, and check Content-Length against it."""
        self._max_bytes = min(self._max_bytes, max_bytes)
        self.check_declared_size()

    def check_declared_size(self) -> None:
        self._check_size(self.declared_bytes or 0)

    def get_lag_seconds(self) -> float:
        """Return how far the client is behind the minimum rate, or 0 if the service is not waiting for it."""
        if self._pending_read is None or self._pending_read.cancel_called:
            return 0.0
        return IDLE_TIMEOUT_SECONDS - (self._pending_read.deadline - anyio.current_time())

    def abort_read(self) -> None:
        """Make the pending read time out now."""
        if self._pending_read is not None:
            self._pending_read.cancel()

    async def receive_message(self) -> Message:
        if self._is_complete:  # The only message left is the disconnect, which may come at any time.
            return await self._receive()
        with anyio.move_on_after(self._timeout_seconds) as read_scope:
            deadline = read_scope.deadline
            self._pending_read = read_scope
            try:
                message = await self._receive()
            finally:
                self._pending_read = None
        if read_scope.cancelled_caught:
            reason = f"the request body stalled after {self._received_bytes} bytes; send the request again"
            raise HTTPException(408, reason, {"Connection": "close"})

        chunk_bytes = len(message.get("body", b""))
        remaining_seconds = max(0.0, deadline - anyio.current_time())
        self._timeout_seconds = min(IDLE_TIMEOUT_SECONDS, remaining_seconds + chunk_bytes / MIN_BYTES_PER_SECOND)
        self._is_complete = not message.get("more_body", False)
        self._received_bytes += chunk_bytes
        self._check_size(self._received_bytes)
        return message

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._max_bytes:
            raise HTTPException(413, f"the body of this request must be at most {self._max_bytes // 2**20} MiB")


class FormReader:
    """Parses multipart forms into memory, so that a search needs no disk space.

    A form of unknown length, one above MAX_BUFFER_BYTES, or one that would exceed MAX_TOTAL_BUFFER_BYTES for all open
    requests is spooled to disk. Use it from the event loop only.
    """

    def __init__(self, check_disk_space: Callable[[int], None]) -> None:
        """`check_disk_space` raises if that many bytes must not be written to disk."""
        self._check_disk_space = check_disk_space
        self._reserved_bytes = 0
        self._parse_lock = anyio.Lock()

    @asynccontextmanager
    async def read_form(self, request: Request, declared_bytes: int | None) -> AsyncIterator[None]:
        """Parse the body, so that `request.form()` returns at once within the context."""
        available_bytes = min(MAX_BUFFER_BYTES, MAX_TOTAL_BUFFER_BYTES - self._reserved_bytes)
        buffer_bytes = declared_bytes if declared_bytes and declared_bytes <= available_bytes else 0
        if declared_bytes and declared_bytes > max(buffer_bytes, MultiPartParser.spool_max_size):
            self._check_disk_space(declared_bytes)
        self._reserved_bytes += buffer_bytes
        try:
            async with aclosing(self._iterate_chunks(request)) as stream:
                parser = MultiPartParser(request.headers, stream)
                parser.spool_max_size = max(parser.spool_max_size, buffer_bytes)
                try:
                    request._form = await parser.parse()  # Request.form() has no parameter for the spool size.
                except MultiPartException as error:
                    raise HTTPException(400, error.message) from None
            async with request.form():
                yield
        finally:
            self._reserved_bytes -= buffer_bytes

    async def _iterate_chunks(self, request: Request) -> AsyncGenerator[bytes, None]:
        """Yield at most MAX_CHUNK_BYTES per event loop iteration for all forms together, which bounds its duration."""
        try:
            async for chunk in request.stream():
                for offset in range(0, len(chunk), MAX_CHUNK_BYTES):
                    await self._wait_for_own_iteration()
                    yield chunk[offset : offset + MAX_CHUNK_BYTES]
        except (ClientDisconnect, HTTPException):  # Hundreds of uploads can disconnect or time out at once.
            await self._wait_for_own_iteration()
            raise

    async def _wait_for_own_iteration(self) -> None:
        """Return in an event loop iteration in which no other caller returns."""
        async with self._parse_lock:
            await anyio.lowlevel.checkpoint()
