"""Authentication, concurrency limits and security headers, applied before a request's body is read."""

import re

import anyio
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api import request_body
from app.api.auth import Authenticator
from app.api.error_handlers import build_error_response, build_storage_error_response
from app.api.request_body import RequestBody
from app.api.scheduling import VIDEO_PATH
from gallery.db.database import UNAVAILABLE_ERRORS

MAX_BODY_BYTES = 128 * 2**20
MAX_VIDEO_BYTES = 32 * 2**30
MAX_OPEN_REQUESTS = {"requests": 256, "uploads": 256, "streams": 256}  # for each key
RESERVED_FOR_OTHER_KEYS = 128  # The limit for all keys together is higher by this.
MAX_WAITING_LOOKUPS = 512
PUBLIC_PATHS = ("/", "/health", "/docs", "/openapi.json")
DOCS_STATIC_PATH = "/docs-files"
WEB_STATIC_PATH = "/page"
STREAM_PATH_PATTERN = re.compile(r"/v1/(events|cameras/[^/]+/live)")

COMMON_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
}
WEB_PAGE_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; form-action 'self'",
}
API_HEADERS = {"Cache-Control": "no-store"}  # A cached crop would remain after its erasure.


class AuthMiddleware:
    """Counts uploads, streams and other requests separately and by key, so that no client can exclude the others."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator
        # Dedicated threads: a 401 never waits for a slow route, and a read never waits for a burst of writes.
        self._read_lookup_limiter = anyio.CapacityLimiter(4)
        self._write_lookup_limiter = anyio.CapacityLimiter(2)
        # For each kind, the key's name of each open request.
        self._open_requests: dict[str, dict[RequestBody, str]] = {kind: {} for kind in MAX_OPEN_REQUESTS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"]
        if path in PUBLIC_PATHS or path.startswith((f"{DOCS_STATIC_PATH}/", f"{WEB_STATIC_PATH}/")):
            headers = {} if path.startswith("/docs") else WEB_PAGE_HEADERS
            return await self._app(scope, receive, _add_response_headers(send, headers))
        send = _add_response_headers(send, API_HEADERS)
        request = HTTPConnection(scope)
        if error_response := await self._authenticate_request(request):
            return await error_response(scope, receive, send)

        content_length = request.headers.get("content-length")
        declared_bytes = None if content_length is None else int(content_length)
        max_bytes = MAX_VIDEO_BYTES if path == VIDEO_PATH else MAX_BODY_BYTES
        body = RequestBody(receive, declared_bytes, max_bytes)
        request.state.body = body
        kind = _classify_request(request, body)
        key_name = request.state.key.name
        if error_response := self._check_capacity(kind, key_name):
            return await error_response(scope, receive, send)
        self._open_requests[kind][body] = key_name
        try:
            await self._app(scope, receive if kind == "streams" else body.receive_message, send)
        finally:
            self._open_requests[kind].pop(body, None)

    async def _authenticate_request(self, request: HTTPConnection) -> Response | None:
        """Set `request.state.key`. Return the response that refuses the request, if it must be refused."""
        limiter = (
            self._read_lookup_limiter if request.scope["method"] in ("GET", "HEAD") else self._write_lookup_limiter
        )
        if limiter.statistics().tasks_waiting >= MAX_WAITING_LOOKUPS:
            return _build_busy_response(f"{MAX_WAITING_LOOKUPS} requests are waiting for the store")
        try:
            request.state.key = await anyio.to_thread.run_sync(
                self._authenticator.authenticate_request, request, limiter=limiter
            )
        except UNAVAILABLE_ERRORS as error:
            return build_storage_error_response(error)
        if request.state.key is None:
            message = "the key is missing or wrong; send it as `Authorization: Bearer KEY`"
            return build_error_response(401, message, headers={"WWW-Authenticate": "Bearer"})
        return build_error_response(404, "Not Found") if "\0" in request.scope["path"] else None

    def _check_capacity(self, kind: str, key_name: str) -> Response | None:
        """At a limit, abort the most stalled request that counts toward it. Return a 503 if none is stalled."""
        open_requests = self._open_requests[kind]
        competing_bodies = [body for body, actor in open_requests.items() if actor == key_name]
        if len(competing_bodies) < MAX_OPEN_REQUESTS[kind]:
            if len(open_requests) < MAX_OPEN_REQUESTS[kind] + RESERVED_FOR_OTHER_KEYS:
                return None
            competing_bodies = list(open_requests)
        slowest_body = max(competing_bodies, key=RequestBody.get_lag_seconds, default=None)
        if slowest_body is None or slowest_body.get_lag_seconds() < request_body.STALL_THRESHOLD_SECONDS:
            return _build_busy_response(f"{len(competing_bodies)} {kind} are open")
        slowest_body.abort_read()
        del open_requests[slowest_body]
        return None


def _classify_request(request: HTTPConnection, body: RequestBody) -> str:
    """Return the request's key in MAX_OPEN_REQUESTS."""
    if request.scope["method"] == "GET" and STREAM_PATH_PATTERN.fullmatch(request.scope["path"]):
        return "streams"
    return "uploads" if body.declared_bytes or "transfer-encoding" in request.headers else "requests"


def _build_busy_response(reason: str) -> Response:
    return build_error_response(503, f"{reason}; try again soon", "busy", {"Retry-After": "1"})


def _add_response_headers(send: Send, headers: dict[str, str]) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(COMMON_HEADERS | headers)
        await send(message)

    return send_with_headers
