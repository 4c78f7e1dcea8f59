"""Publishes alert events and the latest counts to an MQTT broker."""

import logging
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from headcount.live.config import get_topic_prefix
from headcount.live.home_assistant import build_discovery_messages, build_state_messages
from headcount.live.outbox import DeliveryError
from headcount.live.status import WatchStatus
from headcount.live.urls import SecretUrl
from headcount.schemas.alerts import AlertEvent

logger = logging.getLogger(__name__)

_ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 10
_KEEPALIVE_SECONDS = 15
_MAX_RECONNECT_DELAY_SECONDS = 8


class MqttPublisher:
    """Connects in the background, and reconnects for as long as it is open."""

    def __init__(self, url: SecretUrl) -> None:
        parts = urlsplit(url.value)
        self.url, self._prefix = url, get_topic_prefix(url)
        self._published: dict[str, str] = {}  # The retained payloads, by topic.
        self._needs_republish = self._has_logged_failure = False
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        if url.credentials:
            client.username_pw_set(*url.credentials)
        if parts.scheme == "mqtts":
            client.tls_set()
        client.will_set(f"{self._prefix}/status", "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, _MAX_RECONNECT_DELAY_SECONDS)
        client.max_queued_messages_set(100)  # paho would otherwise keep each retry that a hung broker ignores.
        client.on_connect = self._handle_connect
        client.on_connect_fail = lambda *_: self._log_failure("the broker is unreachable, or its TLS handshake failed")
        default_port = 8883 if parts.scheme == "mqtts" else 1883
        client.connect_async(parts.hostname or "", parts.port or default_port, _KEEPALIVE_SECONDS)
        client.loop_start()

    def send_event(self, event: AlertEvent) -> None:
        deadline = time.monotonic() + 1  # At startup, the connection may still be opening.
        while not self._client.is_connected() and time.monotonic() < deadline:
            time.sleep(0.05)
        if self._client.is_connected():
            with suppress(ValueError, RuntimeError):  # The queue is full, or the connection was lost.
                message = self._client.publish(f"{self._prefix}/alerts", event.model_dump_json(), qos=1)
                message.wait_for_publish(_ACKNOWLEDGEMENT_TIMEOUT_SECONDS)
                if message.is_published():
                    return
        raise DeliveryError(f"the broker {self.url} did not acknowledge it")

    def publish_status(self, status: WatchStatus) -> None:
        """Publish the retained messages that have changed, and delete those of removed cameras and alerts."""
        if not self._client.is_connected():
            return
        messages = build_discovery_messages(self._prefix, status) | build_state_messages(self._prefix, status)
        messages[f"{self._prefix}/status"] = "online"
        needs_republish, self._needs_republish = self._needs_republish, False
        for topic, payload in (dict.fromkeys(self._published, "") | messages).items():
            if needs_republish or payload != self._published.get(topic):
                self._client.publish(topic, payload, retain=True)
        self._published = messages

    def close(self) -> None:
        if self._client.is_connected():
            self._client.publish(f"{self._prefix}/status", "offline", retain=True)
        self._client.disconnect()
        self._client.loop_stop()

    def _handle_connect(self, client: Client, userdata: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._log_failure(str(reason))
        else:
            # A restarted broker may have lost the retained messages.
            self._needs_republish, self._has_logged_failure = True, False

    def _log_failure(self, reason: str) -> None:
        if not self._has_logged_failure:
            logger.warning("Cannot connect to %s; retrying: %s", self.url, reason)
        self._has_logged_failure = True
