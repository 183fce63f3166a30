"""The exceptions that the client raises."""

from typing import Any


class CrosscamError(Exception):
    """The base class of the client's exceptions."""


class ConfigurationError(CrosscamError):
    """The API key is missing or malformed."""


class TransportError(CrosscamError):
    """The URL is invalid, or the connection failed. A write that was already sent may have been stored."""


class RequestTimeoutError(TransportError):
    """Connecting, sending or receiving exceeded the timeout."""


class UnexpectedResponseError(CrosscamError):
    """The response is not in the API's format, such as a proxy's error page. `status_code` is its HTTP status."""

    def __init__(self, message: str, status_code: int = 200) -> None:
        super().__init__(message)
        self.status_code = status_code


class APIError(CrosscamError):
    """An error response of the service.

    Attributes:
        message: The explanation for a person. Its wording can change between releases.
        code: The stable identifier of the error, such as `name_exists`.
        status_code: The HTTP status.
        details: The other fields of the response, such as `identity_id` or `boxes`.
    """

    def __init__(self, message: str, code: str, status_code: int, details: dict[str, Any]) -> None:
        super().__init__(message, code, status_code, details)  # pickle rebuilds an exception from these arguments
        self.message = message
        self.code = code
        self.status_code = status_code
        self.details = details

    def __str__(self) -> str:
        return self.message


class InvalidRequestError(APIError):
    """Status 400 or 422: a parameter or an upload is invalid."""


class AuthenticationError(APIError):
    """Status 401: the API key is unknown or revoked."""


class ForbiddenError(APIError):
    """Status 403: the role of the API key does not allow the operation."""


class NotFoundError(APIError):
    """Status 404: the resource does not exist."""


class ConflictError(APIError):
    """Status 409: the request conflicts with the stored state."""


class PreconditionFailedError(APIError):
    """Status 412: the resource has changed since `version` was read."""


class TooLargeError(APIError):
    """Status 413: the request body or an image exceeds a limit."""


class ServiceUnavailableError(APIError):
    """Status 503: the service is overloaded or its store has failed."""


ERROR_CLASSES_BY_STATUS: dict[int, type[APIError]] = {
    400: InvalidRequestError,
    401: AuthenticationError,
    403: ForbiddenError,
    404: NotFoundError,
    409: ConflictError,
    412: PreconditionFailedError,
    413: TooLargeError,
    422: InvalidRequestError,
    503: ServiceUnavailableError,
}
