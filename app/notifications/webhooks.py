"""The event sink for webhooks, and the validation of their URLs."""

import ipaddress
import socket
import ssl
import time
from collections.abc import Collection
from datetime import UTC, datetime

import httpx
import sqlalchemy as sa
import standardwebhooks

from app.notifications.dispatcher import DELIVERY_TIMEOUT_SECONDS, DeliveryError
from app.notifications.events import serialize_event
from gallery.records import Event
from gallery.repositories import webhooks
from runtime.common.errors import UserError

# Statuses that reject a single event. 400 is excluded: receivers return it for every event if their secret is wrong.
REJECTION_STATUSES = (413, 422)
CLOUD_METADATA_ADDRESSES = ("100.100.100.200", "fd00:ec2::254")  # those that are not link-local


def check_webhook_url(url: str) -> None:
    """Raise UserError unless `url` is HTTP(S) and resolves to no reserved address. Private addresses are allowed."""
    try:
        parsed_url = httpx.URL(url)
        has_valid_port = 0 < (parsed_url.port or 1) < 2**16
        if parsed_url.scheme not in ("http", "https") or not parsed_url.host or not has_valid_port:
            raise ValueError
        address_infos = socket.getaddrinfo(parsed_url.raw_host, None)
        addresses = [ipaddress.ip_address(socket_address[0]) for *_, socket_address in address_infos]
    except (httpx.InvalidURL, ValueError):
        raise UserError("a webhook's URL must have the form http[s]://host[:port]/path", "invalid_url") from None
    except OSError:
        raise UserError(f"the host {parsed_url.host} cannot be resolved", "invalid_url") from None
    for address in addresses:
        if is_reserved_address(address):
            raise UserError(f"a webhook's URL must not resolve to the reserved address {address}", "invalid_url")


def is_reserved_address(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """Return whether `address` is link-local, multicast, unspecified, or that of a cloud's metadata service."""
    address = getattr(address, "ipv4_mapped", None) or address
    return (
        address.is_link_local
        or address.is_multicast
        or address.is_unspecified
        or str(address) in CLOUD_METADATA_ADDRESSES
    )


def _create_ssl_context() -> ssl.SSLContext:
    """Trust httpx's certificate authorities, the system's, and those in SSL_CERT_FILE."""
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    return context


class WebhookSink:
    """An EventSink that posts each event, signed according to the Standard Webhooks specification."""

    def __init__(self, webhook: webhooks.Webhook) -> None:
        self.label = f"webhook {webhook.id}"
        self.kinds: Collection[str] = webhook.events
        self._webhook = webhook
        self._client = httpx.Client(timeout=DELIVERY_TIMEOUT_SECONDS, verify=_create_ssl_context(), trust_env=False)

    def get_position(self, connection: sa.Connection) -> int:
        return webhooks.get_position(connection, self._webhook.id)

    def get_failure(self, connection: sa.Connection) -> str | None:
        return self._webhook.failure

    def save_state(self, connection: sa.Connection, position: int, failure: str | None, skipped_count: int) -> None:
        webhooks.save_delivery_state(connection, self._webhook.id, position, failure, skipped_count)

    def send_event(self, event: Event) -> None:
        body = serialize_event(event)
        timestamp = int(time.time())
        signer = standardwebhooks.Webhook(self._webhook.secret)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": str(event.id),
            "webhook-timestamp": str(timestamp),
            "webhook-signature": signer.sign(str(event.id), datetime.fromtimestamp(timestamp, UTC), body.decode()),
        }
        try:
            check_webhook_url(self._webhook.url)  # The host may resolve differently by now.
            with self._client.stream("POST", self._webhook.url, content=body, headers=headers) as response:
                status = response.status_code
        except (httpx.HTTPError, UserError) as error:
            raise DeliveryError(str(error) or type(error).__name__) from None
        if not 200 <= status < 300:
            raise DeliveryError(f"the receiver answered {status}", is_rejection=status in REJECTION_STATUSES)

    def close(self) -> None:
        self._client.close()
