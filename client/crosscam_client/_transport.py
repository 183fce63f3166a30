"""The HTTP connection: authentication, TLS, proxies, pagination, and the translation of failures to exceptions."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import httpx

from crosscam_client import errors
from crosscam_client._encoding import encode_fields
from crosscam_client.models import Model, Page

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
CONNECT_TIMEOUT_SECONDS = 5.0

ModelT = TypeVar("ModelT", bound=Model)


class Connection:
    """A connection pool for one service. Keyword arguments named `options` are those of `httpx.Client.request`."""

    def __init__(
        self,
        url: str,
        api_key: str,
        timeout: float | None,
        ssl_context: ssl.SSLContext | None,
        transport: httpx.BaseTransport | None,
    ) -> None:
        self.url = url
        connect_timeout = CONNECT_TIMEOUT_SECONDS if timeout is None else min(timeout, CONNECT_TIMEOUT_SECONDS)
        with self.translate_errors():
            self._http_client = httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {api_key}"},
                timeout=httpx.Timeout(timeout, connect=connect_timeout),
                verify=ssl_context or create_ssl_context(),
                trust_env=httpx.URL(url).host not in LOOPBACK_HOSTS,  # Loopback requests never use a proxy.
                transport=transport,
            )

    def close(self) -> None:
        self._http_client.close()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise httpx's exceptions as TransportError."""
        try:
            yield
        except (httpx.RequestError, httpx.InvalidURL) as error:
            is_timeout = isinstance(error, httpx.TimeoutException)
            error_class = errors.RequestTimeoutError if is_timeout else errors.TransportError
            raise error_class(f"cannot reach the service at {self.url} ({error})") from error

    def send_request(self, method: str, path: str, *, stream: bool = False, **options: Any) -> httpx.Response:
        """Return a successful response. With `stream`, its body is unread and the caller must close it."""
        for name in options.keys() & {"params", "data"}:
            options[name] = encode_fields(options[name])
        with self.translate_errors():
            request = self._http_client.build_request(method, path, **options)
            response = self._http_client.send(request, stream=stream)
            if response.is_success:
                return response
            with closing(response):
                response.read()
        raise self._parse_error(response)

    def open_stream(self, path: str, media_type: str, **options: Any) -> httpx.Response:
        """Return an unread response whose Content-Type is `media_type`. The caller must close it."""
        response = self.send_request("GET", path, stream=True, **options)
        if not response.headers.get("Content-Type", "").startswith(media_type):
            response.close()
            raise self._build_unexpected_response_error(response)
        return response

    def request_bytes(self, path: str, media_type: str, **options: Any) -> bytes:
        with closing(self.open_stream(path, media_type, **options)) as response, self.translate_errors():
            return response.read()

    def request_no_content(self, method: str, path: str, **options: Any) -> None:
        response = self.send_request(method, path, **options)
        if response.status_code != httpx.codes.NO_CONTENT:
            raise self._build_unexpected_response_error(response)

    def request_model(self, model_class: type[ModelT], method: str, path: str, **options: Any) -> ModelT:
        response = self.send_request(method, path, **options)
        try:
            return model_class.model_validate(response.json())
        except ValueError as error:
            raise self._build_unexpected_response_error(response) from error

    def iterate_items(self, page_class: type[Page[ModelT]], path: str, query: Mapping[str, Any]) -> Iterator[ModelT]:
        """Yield the items of every page, and request a page only when the previous one is exhausted."""
        cursor = None
        while True:
            page = self.request_model(page_class, "GET", path, params={**query, "cursor": cursor})
            yield from page.items
            cursor = page.next
            if cursor is None:
                return

    def _parse_error(self, response: httpx.Response) -> errors.CrosscamError:
        try:
            body = response.json()
        except ValueError:
            body = None
        match body:
            case {"code": str(code), "message": str(message)}:
                details = {name: value for name, value in body.items() if name not in ("code", "message")}
                error_class = errors.ERROR_CLASSES_BY_STATUS.get(response.status_code, errors.APIError)
                return error_class(message, code, response.status_code, details)
        return self._build_unexpected_response_error(response)

    def _build_unexpected_response_error(self, response: httpx.Response) -> errors.UnexpectedResponseError:
        message = f"{self.url} answered {response.status_code}, and not as crosscam does"
        return errors.UnexpectedResponseError(message, response.status_code)


def create_ssl_context() -> ssl.SSLContext:
    """Trust httpx's certificate authorities, the system's, and those in SSL_CERT_FILE."""
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    return context
