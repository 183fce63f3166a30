"""Exceptions whose messages are shown to users."""


class UserError(Exception):
    """An error that the user can correct. The CLI prints the message; the REST API returns `code` and `status`."""

    code = "invalid_request"
    status = 422

    def __init__(self, message: str, code: str | None = None, **details: object) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.details = details


class ForbiddenError(UserError):
    code = "forbidden"
    status = 403


class NotFoundError(UserError):
    code = "not_found"
    status = 404


class ConflictError(UserError):
    code = "conflict"
    status = 409


class TooLargeError(UserError):
    code = "too_large"
    status = 413


class MissingExtraError(UserError):
    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(f"{purpose} needs the extra '{extra}': in the checkout, run pip install '.[{extra}]'")


class BusyError(UserError):
    """A transient failure: the caller may retry."""

    code = "busy"
    status = 503
