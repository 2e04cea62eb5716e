"""MQTT 5 output."""

import json
import logging
import math
import threading
import time
from collections import deque
from contextlib import closing, suppress

from paho.mqtt.reasoncodes import ReasonCode

from fvedge.service.config import MqttConfig
from fvedge.service.outputs.base import MAX_QUEUED_MESSAGES, Message, Output, OutputError, UndeliverableGrantError
from fvedge.service.outputs.mqtt_connection import KEEPALIVE_INTERVAL_S, TIMEOUT_ERROR, BrokerConnection, BrokerSettings
from fvedge.service.outputs.panel_commands import PanelCommand

_RETRY_INTERVAL_S = 1.0
_CLOSE_TIMEOUT_S = 1.0
_ORDERING_TIMEOUT_S = 0.1  # A grant waits this long for earlier events, and is then published before them.
# By this time, the broker has published the will of any earlier connection that had a different client ID.
_STATUS_REFRESH_DELAY_S = 2 * KEEPALIVE_INTERVAL_S
_NO_MATCHING_SUBSCRIBERS = 0x10

_logger = logging.getLogger(__name__)


class MqttOutput(Output):
    """Publishes events to `<topic>/event`, and a retained "online" or "offline" to `<topic>/status`.

    A background thread connects, reconnects, and publishes all events except grants until the broker accepts them.

    Args:
        config: The `[mqtt]` section.
        instance_name: Distinguishes services that use the same topic on one machine. Constant across restarts.

    Raises:
        ConfigurationError: `config.ca_file` cannot be loaded.
    """

    name = "mqtt"

    def __init__(self, config: MqttConfig, instance_name: str = "") -> None:
        self._settings = BrokerSettings(config, instance_name)
        self._event_topic = f"{config.topic}/event"
        self._connection: BrokerConnection | None = None
        self._connection_error = self._settings.describe_failure("still connecting")
        self._rejections: dict[str, str | None] = {}  # The error of the last publication, by topic.
        self._pending_events: deque[Message] = deque(maxlen=MAX_QUEUED_MESSAGES)
        self._queue_changed = threading.Condition()
        self._closed = threading.Event()
        threading.Thread(target=self._maintain_connection, name="mqtt-connection", daemon=True).start()

    def send(self, message: Message) -> None:
        """Publish a grant and wait for its acknowledgment, or queue any other event.

        Raises:
            OutputError: `message` is a grant, and the broker is disconnected, rejects it, has no subscriber for it, or
                does not respond before the deadline.
        """
        if message.is_grant:
            self._publish_grant(message)
        else:
            self._enqueue_event(message)

    def handle_panel_command(self, command: PanelCommand) -> None:
        """Publish `command` to `<topic>/panel`, without waiting. It is discarded if the broker is disconnected."""
        with suppress(OutputError):
            topic = f"{self._settings.config.topic}/panel"
            self._get_connection().publish_message(topic, json.dumps(command.to_json()), timeout_s=0, expiry_s=1)

    def check(self) -> None:
        """Raise `OutputError` if the broker is disconnected or stalled, or rejects a topic."""
        if self._get_connection().is_stalled:
            raise OutputError(TIMEOUT_ERROR)
        if rejection := self._rejections.get(self._event_topic) or self._rejections.get(self._settings.status_topic):
            raise OutputError(rejection)

    def close(self) -> None:
        """Publish the pending events and the "offline" status, and disconnect."""
        with suppress(OutputError):
            self._get_connection()
            self._wait_for_empty_queue(_CLOSE_TIMEOUT_S)
        self._closed.set()
        with suppress(OutputError), closing(self._get_connection()) as connection:
            self._publish_status(connection, _CLOSE_TIMEOUT_S)

    def _get_connection(self) -> BrokerConnection:
        connection = self._connection
        if connection is None:
            raise OutputError(self._connection_error)
        if connection.error_message:
            raise OutputError(connection.error_message)
        return connection

    def _enqueue_event(self, message: Message) -> None:
        with self._queue_changed:
            self._pending_events.append(message)
            self._queue_changed.notify_all()

    def _wait_for_empty_queue(self, timeout_s: float) -> None:
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: not self._pending_events, timeout_s)

    def _publish_grant(self, message: Message) -> None:
        connection = self._get_connection()
        self._wait_for_empty_queue(_ORDERING_TIMEOUT_S)
        # A stalled broker would read the grant from its socket when it resumes, so require a round trip first.
        self._publish_status(connection, message.seconds_left)
        if not (seconds_left := message.seconds_left):
            raise OutputError(TIMEOUT_ERROR)
        payload = json.dumps(message.to_json())
        reason = connection.publish_message(self._event_topic, payload, seconds_left, expiry_s=math.ceil(seconds_left))
        if rejection := self._record_acknowledgment(self._event_topic, reason):
            # This event is retried, which detects when the broker accepts the topic again.
            self._enqueue_event(Message(message.create_undelivered_event(rejection)))
            raise OutputError(rejection)
        if reason.value == _NO_MATCHING_SUBSCRIBERS:
            raise UndeliverableGrantError(f"No client subscribes to {self._event_topic}; check the subscriber.")

    def _publish_status(self, connection: BrokerConnection, timeout_s: float | None) -> None:
        topic, status = self._settings.status_topic, "offline" if self._closed.is_set() else "online"
        self._record_acknowledgment(topic, connection.publish_message(topic, status, timeout_s, is_retained=True))

    def _record_acknowledgment(self, topic: str, reason: ReasonCode) -> str | None:
        """Store and return the error message if `reason` is a rejection, or None."""
        rejection = f"The broker rejected a message on {topic} ({reason}); check its ACL and mqtt.topic."
        self._rejections[topic] = result = rejection if reason.is_failure else None
        return result

    def _maintain_connection(self) -> None:
        while not self._closed.is_set():
            try:
                with closing(BrokerConnection(self._settings)) as connection:
                    self._publish_status(connection, None)
                    self._connection = connection
                    _logger.info("mqtt: connected")
                    self._publish_until_disconnected(connection)
            except OutputError as error:
                self._connection_error, self._connection = str(error), None
            self._closed.wait(_RETRY_INTERVAL_S)

    def _publish_until_disconnected(self, connection: BrokerConnection) -> None:
        refresh_time = time.monotonic() + _STATUS_REFRESH_DELAY_S
        if self._closed.is_set():  # `close` ran while the connection was being established.
            self._publish_status(connection, _CLOSE_TIMEOUT_S)
            return
        while not connection.error_message:
            if time.monotonic() > refresh_time:
                refresh_time = math.inf
                self._publish_status(connection, None)
            elif self._rejections[self._settings.status_topic]:
                self._publish_status(connection, None)
            self._publish_next_event(connection)

    def _publish_next_event(self, connection: BrokerConnection) -> None:
        with self._queue_changed:
            if not self._queue_changed.wait_for(lambda: self._pending_events, _RETRY_INTERVAL_S):
                return
            message = self._pending_events[0]
        reason = connection.publish_message(self._event_topic, json.dumps(message.to_json()), None)
        if self._record_acknowledgment(self._event_topic, reason):
            time.sleep(_RETRY_INTERVAL_S)
            return
        with self._queue_changed:
            if self._pending_events[0] is message:  # A full queue may have discarded it.
                self._pending_events.popleft()
            self._queue_changed.notify_all()
