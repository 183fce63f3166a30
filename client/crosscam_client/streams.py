"""The server-sent event stream and the Motion JPEG stream."""

import json
import logging
import re
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from crosscam_client import errors
from crosscam_client._transport import Connection
from crosscam_client.events import EVENT_CLASSES_BY_KIND, Event

logger = logging.getLogger(__name__)

INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 10.0
READ_TIMEOUT_SECONDS = 45.0  # The service sends a keep-alive comment every 15 seconds.


@dataclass(frozen=True)
class _Message:
    id: str | None
    kind: str
    data: str


class EventStream:
    """An iterator of events that resumes after a dropped connection. Use it as a context manager, from one thread.

    Attributes:
        last_event_id: The position in the event log. Pass it as `after` to continue in a later stream.
    """

    def __init__(self, connection: Connection, after: int | None, reconnect_timeout: float | None) -> None:
        self.last_event_id = after
        self._connection = connection
        self._reconnect_timeout = reconnect_timeout
        self._is_closed = False
        self._pending_message: _Message | None = None
        self._connect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not self._is_closed:
            message = self._pending_message or self._read_message()
            self._pending_message = None
            if message is None:
                self._reconnect()
            elif event := self._process_message(message):
                return event
        raise StopIteration

    def close(self) -> None:
        """Close the connection and end the iteration."""
        self._is_closed = True
        self._messages.close()

    def _connect(self) -> None:
        """Connect and read the first message, whose id is the position to resume from."""
        self._messages = self._receive_messages()
        message = next(self._messages, None)
        if message is None:
            raise errors.TransportError(f"{self._connection.url} closed the event stream before its first message")
        self._pending_message = message if message.data else None
        if not message.data:
            self._process_message(message)

    def _receive_messages(self) -> Generator[_Message, None, None]:
        headers = {} if self.last_event_id is None else {"Last-Event-ID": str(self.last_event_id)}
        response = self._connection.open_stream(
            "/v1/events", "text/event-stream", headers=headers, timeout=READ_TIMEOUT_SECONDS
        )
        with closing(response), self._connection.translate_errors():
            yield from _parse_messages(response.iter_bytes())

    def _read_message(self) -> _Message | None:
        """Return the next message, or None if the connection has ended."""
        try:
            return next(self._messages, None)
        except errors.TransportError as error:
            logger.warning("The event stream was interrupted after event %s: %s", self.last_event_id, error)
            return None

    def _reconnect(self) -> None:
        """Retry with exponential backoff. Raise a permanent error at once, and others after `reconnect_timeout`."""
        start_time = time.monotonic()
        backoff = INITIAL_BACKOFF_SECONDS
        while True:
            time.sleep(backoff)
            try:
                self._connect()
                return
            except (errors.TransportError, errors.APIError, errors.UnexpectedResponseError) as error:
                is_transient = isinstance(error, errors.TransportError) or error.status_code >= 500
                elapsed = time.monotonic() - start_time
                if not is_transient or (self._reconnect_timeout is not None and elapsed >= self._reconnect_timeout):
                    raise
                logger.warning("Reconnecting the event stream failed: %s", error)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

    def _process_message(self, message: _Message) -> Event | None:
        """Advance `last_event_id`, and return the message's event, or None if it has no data."""
        try:
            if message.id is not None:
                self.last_event_id = int(message.id)
            if not message.data:
                return None
            fields = json.loads(message.data) | {"id": self.last_event_id, "kind": message.kind}
            return EVENT_CLASSES_BY_KIND.get(message.kind, Event).model_validate(fields)
        except (ValueError, TypeError) as error:
            raise errors.UnexpectedResponseError(f"event {message.id} of kind {message.kind} is malformed") from error


def _split_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Yield complete lines. httpx's iter_lines also splits at U+2028, which a name can contain."""
    remainder = b""
    for chunk in chunks:
        *lines, remainder = (remainder + chunk).split(b"\n")
        for line in lines:
            yield line.removesuffix(b"\r").decode(errors="replace")


def _parse_messages(chunks: Iterable[bytes]) -> Iterator[_Message]:
    """Yield the complete server-sent event messages. One that the end of `chunks` truncates is discarded."""
    fields: dict[str, str] = {}
    data_lines: list[str] = []
    for line in _split_lines(chunks):
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if name == "data":
            data_lines.append(value)
        elif name in ("id", "event"):
            fields[name] = value
        elif not line and (fields or data_lines):
            yield _Message(fields.get("id"), fields.get("event", "message"), "\n".join(data_lines))
            fields = {}
            data_lines = []


def parse_mjpeg(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each complete JPEG of a multipart/x-mixed-replace body whose parts have a Content-Length."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while (header_end := buffer.find(b"\r\n\r\n")) >= 0:
            length_match = re.search(rb"(?i)content-length: *(\d+)", bytes(buffer[:header_end]))
            if length_match is None:
                raise errors.UnexpectedResponseError("a part of the Motion JPEG stream has no Content-Length")
            body_start = header_end + len(b"\r\n\r\n")
            body_end = body_start + int(length_match[1])
            if len(buffer) < body_end:
                break
            yield bytes(buffer[body_start:body_end])
            del buffer[:body_end]
