"""Convert every exception to a JSON error response with a stable `code`."""

import logging
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from runtime.common.errors import UserError

log = logging.getLogger(__name__)

MAX_REPORTED_ERRORS = 10
CODES_BY_STATUS = {401: "unauthorized", 404: "not_found", 405: "method_not_allowed", 408: "timeout", 413: "too_large"}


def build_error_response(
    status: int, message: str, code: str | None = None, headers: Any = None, **details: object
) -> JSONResponse:
    """`code` defaults to that of `status`. `details` become additional fields of the body."""
    body = {
        "code": code or CODES_BY_STATUS.get(status, "invalid_request"),
        "message": message.encode(errors="replace").decode(),  # Lone surrogates cannot be encoded as UTF-8.
    }
    return JSONResponse(body | details, status, headers)


def build_storage_error_response(error: Exception) -> JSONResponse:
    """Log a database or disk error, and return its 503 response."""
    if isinstance(error, UserError):  # It has a specific code, such as outcome_unknown.
        return build_error_response(error.status, str(error), error.code)
    cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or "the database is too busy"
    log.error("The store failed: %s", cause)
    # A database server's errors contain its address, and the caller may be unauthenticated.
    public_cause = "see the log" if type(cause).__module__.startswith("psycopg") else cause
    return build_error_response(503, f"the store failed: {public_cause}", "store_unavailable")


def _describe_validation_error(error: dict[str, Any]) -> str:
    source, *field_path = error["loc"]
    location = ".".join(map(str, field_path or [source]))
    return f"{location}: {error['msg']}"


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(UserError)
    async def handle_user_error(_: Request, error: UserError) -> JSONResponse:
        return build_error_response(error.status, str(error), error.code, **error.details)

    @app.exception_handler(HTTPException)
    async def handle_http_exception(_: Request, error: HTTPException) -> JSONResponse:
        if isinstance(error.__cause__, OSError):  # An upload could not be written to disk.
            return build_storage_error_response(error.__cause__)
        return build_error_response(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI's default response repeats the input, which may contain a camera's password.
        field_errors = error.errors()[:MAX_REPORTED_ERRORS]
        return build_error_response(422, "; ".join(map(_describe_validation_error, field_errors)))

    @app.exception_handler(sa.exc.OperationalError)
    @app.exception_handler(sa.exc.TimeoutError)
    @app.exception_handler(OSError)
    async def handle_storage_error(_: Request, error: Exception) -> JSONResponse:
        return build_storage_error_response(error)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(_: Request, __: Exception) -> JSONResponse:
        return build_error_response(500, "the service failed; its log has the details", "internal_error")
