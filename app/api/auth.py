"""Authentication of requests, and authorization by role."""

import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response, params
from fastapi.routing import APIRoute
from starlette.requests import HTTPConnection

from gallery.db.database import TransactionProvider
from gallery.repositories import api_keys
from gallery.repositories.api_keys import ROLES, ApiKey
from runtime.common.errors import ForbiddenError, UserError

SESSION_COOKIE = "crosscam_session"
CSRF_HEADER = "X-Requested-With"  # A cross-origin request needs a CORS preflight for it, which is never granted.
SESSION_PATH = "/v1/session"

# Pass these as a route's `openapi_extra` to set its minimum role.
VIEWER = {"x-role": "viewer"}
OPERATOR = {"x-role": "operator"}
ADMIN = {"x-role": "admin"}


def resolve_configured_key(database: TransactionProvider, secret: str) -> ApiKey | None:
    """Return the admin key that the setting `api_key` defines, or None if `secret` is that of a stored key.

    Clients put their keys in the same variable, which must neither raise a stored key's role nor undo a revocation.
    """
    digest = api_keys.hash_secret(secret)
    with database.read_transaction() as connection:
        if api_keys.is_key_revoked(connection, digest):
            raise UserError("CROSSCAM_API_KEY contains a key that was revoked; unset it")
        if api_keys.find_key_by_digest(connection, digest):
            return None
    return ApiKey(None, api_keys.CONFIGURED_KEY_NAME, "admin", None, digest)


class Authenticator:
    """Maps a bearer token, a sign-in code or a session cookie to its API key."""

    def __init__(self, database: TransactionProvider, configured_secret: str | None) -> None:
        self._database = database
        self.configured_key = resolve_configured_key(database, configured_secret) if configured_secret else None

    def create_first_key(self) -> tuple[ApiKey, str] | None:
        """Create an admin key and return it with its secret. Return None if an admin key already exists."""
        with self._database.write_transaction() as connection:
            if self.configured_key:
                return None
            stored_keys = api_keys.list_keys(connection)
            if any(key.role == "admin" or key.name == api_keys.FIRST_KEY_NAME for key in stored_keys):
                return None
            return api_keys.create_key(connection, api_keys.FIRST_KEY_NAME, "admin", "crosscam serve")

    def authenticate_request(self, request: HTTPConnection) -> ApiKey | None:
        """Return the caller's key, or None. A sign-in code is valid only on the route that creates a session."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            secret = secret.strip()
            if key := self._find_key(api_keys.hash_secret(secret)):
                return key
            creates_session = request.scope["method"] == "POST" and request.scope["path"] == SESSION_PATH
            return self._redeem_sign_in_code(secret) if creates_session else None
        cookie = request.cookies.get(SESSION_COOKIE)
        if cookie is None or not _is_same_origin(request):
            return None
        with self._database.read_transaction() as connection:
            digest = api_keys.find_session_key_digest(connection, cookie)
        return self._find_key(digest) if digest else None

    def _find_key(self, digest: str) -> ApiKey | None:
        if self.configured_key and secrets.compare_digest(digest, self.configured_key.digest):
            return self.configured_key
        with self._database.read_transaction() as connection:
            key = api_keys.find_key_by_digest(connection, digest)
        if key and self.configured_key and key.name == api_keys.FIRST_KEY_NAME:
            return None  # The configured key replaces the generated first key.
        return key

    def _redeem_sign_in_code(self, code: str) -> ApiKey | None:
        with self._database.read_transaction() as connection:
            digest = api_keys.find_session_key_digest(connection, code, is_link=True)
        if not digest:
            return None
        with self._database.write_transaction() as connection:
            was_unused = api_keys.delete_session(connection, code)
        return self._find_key(digest) if was_unused else None


def _is_same_origin(request: HTTPConnection) -> bool:
    """The cookie's SameSite attribute alone would trust other ports and sibling hosts."""
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        return False
    return request.scope["method"] in ("GET", "HEAD") or CSRF_HEADER in request.headers


class AuthorizedRoute(APIRoute):
    """Checks the caller's role before the body is read. A route that declares no role requires admin."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        required_role = (self.openapi_extra or ADMIN)["x-role"]
        accepts_form = self.body_field is not None and isinstance(self.body_field.field_info, params.Form)

        async def handle_request(request: Request) -> Response:
            role = request.state.key.role
            if ROLES.index(role) < ROLES.index(required_role):
                raise ForbiddenError(f"this needs the role {required_role}, and the key has the role {role}")
            async with request.app.state.scheduler.schedule_request(request, accepts_form):
                return await handler(request)

        return handle_request
