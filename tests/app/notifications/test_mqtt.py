"""Delivery of events to an MQTT broker."""

import json
import queue
import socket
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from app.notifications.dispatcher import DeliveryError
from app.notifications.mqtt import MqttSink
from gallery.records import Event
from tests.app.api.helpers import register_image
from tests.app.notifications.helpers import publish_offline_events
from tests.support.processes import find_free_port, require_executable, run_process, run_rtsp_server, wait_until

CONNACK_PACKET_TYPE = 0x20
PUBACK_PACKET_TYPE = 0x40


@contextmanager
def run_broker(port, extra_config=""):
    """Yield a queue of the (topic, payload) of every message."""
    Path("mosquitto.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nuser root\n{extra_config}")
    messages = queue.SimpleQueue()
    subscribed_event = threading.Event()
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = lambda _, __, message: messages.put((message.topic, json.loads(message.payload)))
    client.on_subscribe = lambda *_: subscribed_event.set()
    with run_process([require_executable("mosquitto"), "-c", "mosquitto.conf"], port, Path("mosquitto.log")):
        client.connect("127.0.0.1", port)
        client.subscribe("#", 1)
        client.loop_start()
        assert subscribed_event.wait(10)
        yield messages
        client.disconnect()
        client.loop_stop()


def wait_for_message(messages, kind):
    while True:
        topic, payload = messages.get(timeout=60)
        if payload["event"] == kind:
            return topic, payload


def test_live_camera_events_are_published_with_escaped_topics(start_app, video_directory, jpeg_images):
    camera = "+ #$<script>=1+1"
    expected_topic_level = "%2B%20%23%24%3Cscript%3E%3D1%2B1"
    mqtt_port = find_free_port()
    with run_broker(mqtt_port) as messages, start_app(mqtt_url=f"mqtt://127.0.0.1:{mqtt_port}") as api:
        register_image(api, jpeg_images["light"], "../x/#", watched=True)
        rtsp_port = find_free_port()
        with run_rtsp_server(rtsp_port, [video_directory / "hall.mp4"]):
            camera_url = f"rtsp://127.0.0.1:{rtsp_port}/hall"
            assert api.post("/v1/cameras", json={"name": camera, "url": camera_url}).is_success
            topic, alert = wait_for_message(messages, "alert")
        assert (topic, alert["name"], alert["camera"]) == (f"crosscam/alert/{expected_topic_level}", "../x/#", camera)
        topic, _ = wait_for_message(messages, "camera_offline")
        assert topic == f"crosscam/camera_offline/{expected_topic_level}"


def test_publish_that_the_acl_denies_is_not_delivered():
    Path("acl").write_text("topic read #\ntopic write crosscam/camera_online/#\n")
    port = find_free_port()
    with (
        run_broker(port, "acl_file acl\n") as messages,
        closing(MqttSink(f"mqtt://127.0.0.1:{port}", "crosscam")) as sink,
    ):
        with pytest.raises(DeliveryError, match="Not authorized"):
            sink.send_event(Event(1, 0, "camera_offline", {"camera": "door"}))
        sink.send_event(Event(2, 0, "camera_online", {"camera": "door"}))
        _, payload = messages.get(timeout=30)
        assert payload["id"] == 2


def test_broker_without_mqtt_5_receives_events_over_mqtt_3():
    packets = []

    def serve_mqtt_3(listener):
        for return_code in (1, 0):  # "unacceptable protocol version", then "accepted"
            connection, _ = listener.accept()
            with connection:
                packets.append(connection.recv(1024))
                connection.sendall(bytes([CONNACK_PACKET_TYPE, 2, 0, return_code]))
                if return_code == 0:
                    packets.append(connection.recv(1024))
                    connection.sendall(bytes([PUBACK_PACKET_TYPE, 2, 0, 1]))
                connection.recv(1024)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_mqtt_3, args=(listener,), daemon=True).start()
        with closing(MqttSink(f"mqtt://127.0.0.1:{listener.getsockname()[1]}", "crosscam")) as sink:
            sink.send_event(Event(1, 0, "camera_online", {"camera": "door"}))
    mqtt_5_connect, mqtt_3_connect, publish_packet = packets
    assert b"MQTT\x05" in mqtt_5_connect
    assert b"MQTT\x04" in mqtt_3_connect
    assert b"crosscam/camera_online/door" in publish_packet


def test_events_are_delivered_after_a_broker_outage(start_app):
    port = find_free_port()
    mqtt_url = f"mqtt://127.0.0.1:{port}"
    with start_app(mqtt_url=mqtt_url) as api:
        publish_offline_events(api.app.state.context.gallery, ["../x"])
        wait_until(lambda: "crosscam_mqtt_failing 1" in api.get("/metrics").text)
    with run_broker(port) as messages, start_app(mqtt_url=mqtt_url):
        topic, _ = messages.get(timeout=30)
        assert topic == "crosscam/camera_offline/..%2Fx"
