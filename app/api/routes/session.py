"""Routes for the web page's cookie session."""

from fastapi import Request, Response

from app.api.auth import SESSION_COOKIE, VIEWER
from app.api.dependencies import AppContextDependency, RequestContextDependency, create_router
from app.api.schemas.administration import Caller, build_caller
from gallery.repositories import api_keys, audit_log
from runtime.common.errors import ForbiddenError

router = create_router("session", "/session")


@router.get("", operation_id="get_session", openapi_extra=VIEWER)
async def get_session(request: Request) -> Caller:
    """The name and role of the caller's key."""
    return build_caller(request.state.key)


@router.post("", operation_id="create_session", status_code=201, openapi_extra=VIEWER)
def create_session(
    request: Request, response: Response, context: AppContextDependency, caller: RequestContextDependency
) -> Caller:
    """Exchange the bearer token, a key or a sign-in link's code, for a session cookie that lasts 12 hours."""
    if not request.headers.get("authorization", "").lower().startswith("bearer "):
        raise ForbiddenError("a session cookie cannot create another session; sign in with a key")
    with context.gallery.write_transaction() as connection:
        secret = api_keys.create_session(connection, request.state.key.digest)
        audit_log.record_action(connection, caller.actor, "sign_in")
    response.set_cookie(
        SESSION_COOKIE,
        secret,
        max_age=api_keys.SESSION_LIFETIME_SECONDS,
        path=None,  # The browser then sends the cookie only to /v1, under any prefix that a proxy adds.
        secure=request.url.scheme == "https" or context.requires_https,
        httponly=True,
        samesite="strict",
    )
    return build_caller(request.state.key)


@router.delete("", operation_id="delete_session", status_code=204, openapi_extra=VIEWER)
def delete_session(request: Request, response: Response, context: AppContextDependency) -> None:
    with context.gallery.write_transaction() as connection:
        api_keys.delete_session(connection, request.cookies.get(SESSION_COOKIE, ""))
    response.set_cookie(SESSION_COOKIE, max_age=0, path=None)
