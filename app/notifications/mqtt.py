"""The event sink for an MQTT broker. Topics are <prefix>/<kind>, or <prefix>/<kind>/<camera> if there is a camera."""

import logging
from collections.abc import Collection
from queue import Empty, SimpleQueue
from urllib.parse import quote, unquote, urlsplit

import sqlalchemy as sa
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from app.notifications.dispatcher import DELIVERY_TIMEOUT_SECONDS, DeliveryError
from app.notifications.events import serialize_event
from gallery.records import Event
from gallery.repositories import change_log
from gallery.repositories.metadata import get_metadata_value, set_metadata_value

log = logging.getLogger(__name__)

POSITION_METADATA_KEY = "mqtt_position"
FAILURE_METADATA_KEY = "mqtt_failure"


class MqttSink:
    """An EventSink that publishes with QoS 1. It prefers MQTT 5, whose acknowledgments report a rejected message."""

    label = "the MQTT broker"
    kinds: Collection[str] = ()

    def __init__(self, url: str, topic: str) -> None:
        self._url = urlsplit(url)
        self._topic_prefix = topic
        self._client: Client | None = None
        # The reason codes of the current connection: CONNACK's, then each PUBACK's. None marks a disconnection.
        self._reason_codes: SimpleQueue[ReasonCode | None] = SimpleQueue()

    def get_position(self, connection: sa.Connection) -> int:
        return int(get_metadata_value(connection, POSITION_METADATA_KEY) or change_log.get_last_position(connection))

    def get_failure(self, connection: sa.Connection) -> str | None:
        return get_metadata_value(connection, FAILURE_METADATA_KEY) or None

    def save_state(self, connection: sa.Connection, position: int, failure: str | None, skipped_count: int) -> None:
        set_metadata_value(connection, POSITION_METADATA_KEY, str(position))
        set_metadata_value(connection, FAILURE_METADATA_KEY, failure or "")

    def send_event(self, event: Event) -> None:
        kind_topic = f"{self._topic_prefix}/{event.kind}"
        topic = kind_topic
        if "camera" in event.details:
            # Percent-encoding escapes the characters that have a meaning in a topic: / + # and $.
            topic += "/" + quote(event.details["camera"], safe="")
        try:
            self._ensure_connection().publish(topic, serialize_event(event), qos=1)
            reason_code = self._wait_for_reason_code()
        except (OSError, RuntimeError) as error:
            self.close()  # Otherwise the client would send the message later, perhaps after its name was erased.
            raise DeliveryError(str(error)) from None
        if reason_code.is_failure:
            raise DeliveryError(f"the broker rejected a message under {kind_topic}: {reason_code}")

    def close(self) -> None:
        client = self._client
        self._client = None
        if client:
            client.disconnect()
            client.loop_stop()

    def _ensure_connection(self) -> Client:
        if self._client and self._client.is_connected():
            return self._client
        client = self._open_connection(MQTTProtocolVersion.MQTTv5)
        reason_code = self._wait_for_reason_code()
        if reason_code == "Unsupported protocol version":
            log.warning("The MQTT broker lacks MQTT 5, so it cannot report the messages that it rejects")
            client = self._open_connection(MQTTProtocolVersion.MQTTv311)
            reason_code = self._wait_for_reason_code()
        if reason_code.is_failure:
            raise ConnectionRefusedError(f"the broker refused the login: {reason_code}")
        return client

    def _open_connection(self, protocol: MQTTProtocolVersion) -> Client:
        self.close()
        url = self._url
        reason_codes: SimpleQueue[ReasonCode | None] = SimpleQueue()
        client = Client(CallbackAPIVersion.VERSION2, protocol=protocol, reconnect_on_failure=False)
        self._reason_codes = reason_codes
        self._client = client
        client.on_connect = lambda _client, _data, _flags, reason_code, _properties: reason_codes.put(reason_code)
        client.on_publish = lambda _client, _data, _id, reason_code, _properties: reason_codes.put(reason_code)
        client.on_disconnect = lambda *_: reason_codes.put(None)
        if url.username:
            client.username_pw_set(unquote(url.username), unquote(url.password or ""))
        uses_tls = url.scheme == "mqtts"
        if uses_tls:
            client.tls_set()
        default_port = 8883 if uses_tls else 1883
        client.connect(url.hostname or "", url.port or default_port)
        client.loop_start()
        return client

    def _wait_for_reason_code(self) -> ReasonCode:
        try:
            reason_code = self._reason_codes.get(timeout=DELIVERY_TIMEOUT_SECONDS)
        except Empty:
            raise TimeoutError(f"the broker did not answer within {DELIVERY_TIMEOUT_SECONDS} s") from None
        if reason_code is None:
            raise ConnectionResetError("the broker closed the connection")
        return reason_code
