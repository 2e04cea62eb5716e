"""One connection to an MQTT 5 broker, using paho-mqtt."""

import hashlib
import math
import socket
import ssl
import threading
import time
import uuid

from paho.mqtt.client import MQTT_LOG_ERR, Client, DisconnectFlags, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from fvedge.runtime.errors import ConfigurationError
from fvedge.service.config import MqttConfig, is_loopback
from fvedge.service.outputs.base import OutputError

KEEPALIVE_INTERVAL_S = 10
TIMEOUT_ERROR = "The broker did not respond in time; check the broker and the network."

_CONNACK_TIMEOUT_S = 5.0
_STALL_TIMEOUT_S = 1.0
_TLS_PORT = 8883
_PLAINTEXT_PORT = 1883


class BrokerSettings:
    """The connection parameters that follow from the configuration.

    Args:
        config: The `[mqtt]` section.
        instance_name: Distinguishes services that use the same topic on one machine.

    Raises:
        ConfigurationError: `config.ca_file` cannot be loaded.
    """

    def __init__(self, config: MqttConfig, instance_name: str) -> None:
        use_tls = config.tls if config.tls is not None else bool(config.ca_file) or not is_loopback(config.host)
        self.config = config
        self.status_topic = f"{config.topic}/status"
        self.tls_context = _create_tls_context(config) if use_tls else None
        self.port = config.port or (_TLS_PORT if use_tls else _PLAINTEXT_PORT)
        self.description = f"{config.host}:{self.port}{' with TLS' if use_tls else ''}"
        # With a constant ID, the broker ends a stale connection, and publishes its will, before it accepts a new one.
        identity = repr((socket.gethostname(), uuid.getnode(), instance_name, config.topic))
        self.client_id = f"fvedge{hashlib.sha256(identity.encode()).hexdigest()}"[:23]  # The portable maximum length.

    def describe_failure(self, cause: str) -> str:
        """Return the error message for a connection that failed because of `cause`."""
        return f"No connection to {self.description} ({cause}); check the broker, mqtt.host, mqtt.port and mqtt.tls."


class BrokerConnection:
    """A connection that is never reestablished, so that paho cannot retransmit a grant after its deadline.

    The constructor blocks until the broker accepts the connection. All methods are thread-safe.

    Args:
        settings: The connection parameters.

    Attributes:
        error_message: The reason that the connection has ended, or None while it is open.

    Raises:
        OutputError: The connection failed. The message names the cause.
    """

    def __init__(self, settings: BrokerSettings) -> None:
        self.error_message: str | None = None
        self._settings = settings
        self._state_changed = threading.Condition()
        self._is_accepted = False
        self._last_socket_error = ""
        self._reason_codes: dict[int, ReasonCode] = {}  # by message ID
        self._abandoned_ids: set[int] = set()
        self._unanswered_since = math.inf
        self._client = self._create_client()
        self._open_socket()
        self._client.loop_start()
        with self._state_changed:
            if not self._state_changed.wait_for(lambda: self._is_accepted or self.error_message, _CONNACK_TIMEOUT_S):
                self._record_failure(settings.describe_failure("no MQTT response"))
        if self.error_message:
            self.close()
            raise OutputError(self.error_message)

    @property
    def is_stalled(self) -> bool:
        """Whether an acknowledgment is overdue."""
        return time.monotonic() - self._unanswered_since > _STALL_TIMEOUT_S

    def publish_message(
        self, topic: str, payload: str, timeout_s: float | None, *, is_retained: bool = False, expiry_s: int = 0
    ) -> ReasonCode:
        """Publish at QoS 1, and wait for the acknowledgment.

        Args:
            topic: The topic name.
            payload: The message text.
            timeout_s: Maximum time to wait. None waits until the connection ends.
            is_retained: Whether the broker keeps the message for later subscribers.
            expiry_s: The message expiry interval, or 0 for none.

        Returns:
            The reason code of the acknowledgment, which may be a rejection.

        Raises:
            OutputError: The connection ended, or `timeout_s` elapsed.
        """
        properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        if expiry_s:
            properties.MessageExpiryInterval = expiry_s
        self._unanswered_since = min(self._unanswered_since, time.monotonic())
        message_id = self._client.publish(topic, payload, qos=1, retain=is_retained, properties=properties).mid
        with self._state_changed:
            self._state_changed.wait_for(lambda: message_id in self._reason_codes or self.error_message, timeout_s)
            if message_id not in self._reason_codes:
                # A late acknowledgment would remain in `_reason_codes`, and be mistaken for a reused message ID's.
                self._abandoned_ids.add(message_id)
                raise OutputError(self.error_message or TIMEOUT_ERROR)
            return self._reason_codes.pop(message_id)

    def close(self) -> None:
        """Disconnect, and wake the threads that wait for an acknowledgment."""
        self._record_failure(self._settings.describe_failure("disconnected"))
        self._client.disconnect()
        self._client.loop_stop()

    def _create_client(self) -> Client:
        settings, config = self._settings, self._settings.config
        client = Client(CallbackAPIVersion.VERSION2, settings.client_id, protocol=MQTTv5, reconnect_on_failure=False)
        if settings.tls_context:
            client.tls_set_context(settings.tls_context)
        client.username_pw_set(config.username, config.password.get_secret_value() if config.password else None)
        client.will_set(settings.status_topic, "offline", qos=1, retain=True)
        client.on_connect = self._handle_connack
        client.on_publish = self._handle_puback
        client.on_disconnect = self._handle_disconnection
        client.on_log = self._handle_log_message
        return client

    def _open_socket(self) -> None:
        settings = self._settings
        try:
            self._client.connect(settings.config.host, settings.port, KEEPALIVE_INTERVAL_S, clean_start=True)
        except ssl.SSLCertVerificationError as error:
            raise OutputError(
                f"The certificate of {settings.description} was rejected ({error.verify_message}); "
                "check mqtt.ca_file, mqtt.host and the system clock."
            ) from error
        except (ssl.SSLError, ConnectionResetError) as error:
            raise OutputError(
                f"The handshake with {settings.description} failed ({getattr(error, 'reason', None) or error}); "
                "check mqtt.tls, mqtt.port and the broker's listener."
            ) from error
        except (OSError, ValueError) as error:
            raise OutputError(settings.describe_failure(getattr(error, "strerror", None) or str(error))) from error

    def _record_failure(self, error_message: str) -> None:
        with self._state_changed:
            self.error_message = self.error_message or error_message
            self._state_changed.notify_all()

    def _handle_connack(self, _client: Client, _data: object, _flags: object, reason: ReasonCode, _: object) -> None:
        if reason.is_failure:
            self._record_failure(
                f"The broker rejected the connection ({reason}); check mqtt.username and mqtt.password, "
                "and that it supports MQTT 5."
            )
        with self._state_changed:
            self._is_accepted = not reason.is_failure
            self._state_changed.notify_all()

    def _handle_puback(self, _client: Client, _data: object, message_id: int, reason: ReasonCode, _: object) -> None:
        with self._state_changed:
            self._unanswered_since = math.inf
            if message_id in self._abandoned_ids:
                self._abandoned_ids.remove(message_id)
            else:
                self._reason_codes[message_id] = reason
            self._state_changed.notify_all()

    def _handle_disconnection(
        self, _client: Client, _data: object, flags: DisconnectFlags, reason: ReasonCode, _: object
    ) -> None:
        has_reason = flags.is_disconnect_packet_from_server or reason.getName() == "Keep alive timeout"
        cause = str(reason) if has_reason else self._last_socket_error or "the connection was closed"
        self._record_failure(self._settings.describe_failure(cause))

    def _handle_log_message(self, _client: Client, _data: object, level: int, text: str) -> None:
        if level == MQTT_LOG_ERR:  # paho reports a TLS alert after the handshake only in its log.
            self._last_socket_error = text


def _create_tls_context(config: MqttConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot load {config.ca_file}; set mqtt.ca_file to a readable PEM certificate."
        ) from error
    if config.ca_file:
        # The recipe in mosquitto-tls(7) omits extensions that strict mode, the default since Python 3.13, requires.
        # The chain, the validity period and the host name are still verified.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
