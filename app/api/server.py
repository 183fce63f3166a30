"""Run the application on uvicorn: the socket, TLS, the first credentials and shutdown."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
import ssl
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from app.api.dependencies import AppContext
from app.api.factory import open_app
from app.api.request_body import MAX_CHUNK_BYTES
from app.log_config import configure_logging
from app.settings import Settings
from gallery.directory_lock import SCRATCH_DIRECTORY
from gallery.repositories import api_keys
from runtime.common.errors import UserError
from runtime.common.records import Camera

log = logging.getLogger(__name__)

# The event loop waits this long for the GIL after each system call. Python's default is 0.005.
GIL_SWITCH_INTERVAL_SECONDS = 0.001
LISTEN_BACKLOG = 1024
SHUTDOWN_TIMEOUT_SECONDS = 5


class _HttpProtocol(H11Protocol):
    """Limits each read, since one event loop iteration reads from every connection of a burst of uploads."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if hasattr(transport, "max_size"):  # Only the selector event loop's plain transports have it.
            transport.max_size = MAX_CHUNK_BYTES


class _Server(uvicorn.Server):
    """Ends the open streams on a signal. Otherwise they would last until the shutdown timeout."""

    def __init__(self, config: uvicorn.Config, context: AppContext) -> None:
        super().__init__(config)
        self._context = context

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._context.shutdown_event.set()
        super().handle_exit(sig, frame)


def run_server(settings: Settings, sample_cameras: Sequence[Camera] = ()) -> None:
    """Serve until SIGINT or SIGTERM. With `sample_cameras`, a sign-in link is printed for the configured key too."""
    configure_logging(settings.log_format)
    _check_certificate(settings)
    # uvicorn raises the signal again after it has stopped. As SystemExit, it still lets the gallery close.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _bind_socket(settings.host, settings.port) as listener, ExitStack() as stack:
        bound_address, bound_port, *_ = listener.getsockname()
        _check_transport(settings, bound_address)
        app = stack.enter_context(open_app(settings, sample_cameras))
        context: AppContext = app.state.context

        # Uploads can exceed the size of the system's temporary directory.
        stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = str((settings.data / SCRATCH_DIRECTORY).absolute())

        service_url = settings.model_copy(update={"port": bound_port}).service_url
        show_key = settings.show_first_key and not _is_stdout_journaled()
        _print_credentials(context, service_url, always_print_link=bool(sample_cameras), show_key=show_key)
        _tune_interpreter()
        listener.listen(LISTEN_BACKLOG)
        log.info("Serving on %s (try the API at /docs)", service_url)
        config = uvicorn.Config(
            app,
            http=_HttpProtocol,
            log_config=None,
            access_log=False,  # Query strings can contain names.
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        _Server(config, context).run([listener])


def _print_credentials(context: AppContext, service_url: str, always_print_link: bool, show_key: bool) -> None:
    """On the first start, create an admin key. Print its secret if `show_key`, and a sign-in link."""
    key = context.authenticator.configured_key if always_print_link else None
    if first_credentials := context.authenticator.create_first_key():
        key, secret = first_credentials
        if show_key:
            print(f"This key is shown only once:\n\n  export CROSSCAM_API_KEY={secret}\n", flush=True)
        else:
            print("No key is shown, since this output is stored. To create one, run:\n", flush=True)
            print("  crosscam keys add NAME --role admin\n", flush=True)
    if key:
        with context.gallery.write_transaction() as connection:
            link = api_keys.create_sign_in_link(connection, key, service_url)
        print(f"Open the page with this link, which works once, within 15 minutes:\n\n  {link}\n", flush=True)


def _is_stdout_journaled() -> bool:
    """systemd sets JOURNAL_STREAM to the device and inode of the stream that it stores. Child processes inherit it."""
    if journal_stream := os.environ.get("JOURNAL_STREAM"):
        stdout_stat = os.fstat(sys.stdout.fileno())
        return journal_stream == f"{stdout_stat.st_dev}:{stdout_stat.st_ino}"
    return False


def _check_transport(settings: Settings, bound_address: str) -> None:
    """Refuse to send keys and images unencrypted beyond loopback. `bound_address` is the host's resolved address."""
    if ipaddress.ip_address(bound_address).is_loopback:
        return
    if not (settings.tls_cert or settings.uses_https or settings.allow_plain_http):
        raise UserError(
            f"host {settings.host} is not a loopback address, so keys and images would be sent unencrypted; "
            "pass --tls-cert and --tls-key, or set url to the https:// address of a TLS proxy. "
            "If the port is protected in another way, set CROSSCAM_ALLOW_PLAIN_HTTP=true"
        )


def _tune_interpreter() -> None:
    """Shorten the event loop's pauses while other threads are busy."""
    gc.collect()
    gc.freeze()  # Full collections hold the GIL, and would otherwise traverse every imported module.
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)


def _check_certificate(settings: Settings) -> None:
    if settings.tls_key and not settings.tls_cert:
        raise UserError("--tls-key needs --tls-cert")
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            paths = " and ".join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
            raise UserError(f"{paths}: not a PEM certificate with its unencrypted key ({error.strerror})") from None


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bind without listening: a busy port fails before anything is stored, and no client connects too early."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener
