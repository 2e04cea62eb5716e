import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, suppress

import pytest
from helpers import find_free_port, wait_until
from output_helpers import get_output_error
from paho.mqtt.client import CallbackAPIVersion, Client
from pydantic import SecretStr

from fvedge.runtime import Event
from fvedge.service.config import MqttConfig
from fvedge.service.outputs import BuzzerCommand, Message, OutputError, UndeliverableGrantError
from fvedge.service.outputs.mqtt import MqttOutput

MOSQUITTO_EXECUTABLE = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(not MOSQUITTO_EXECUTABLE, reason="requires Mosquitto")


class Broker:
    """A Mosquitto process, and a subscriber that records each (topic, payload) in `messages`."""

    def __init__(self, directory):
        self.config_path = directory / "mosquitto.conf"
        self.port = find_free_port()
        self.messages = []
        self.process = None
        self.subscriber = Client(CallbackAPIVersion.VERSION2)
        self.subscriber.on_connect = lambda client, *_: client.subscribe("front/#", qos=1)
        self.subscriber.on_message = lambda _, __, message: self.messages.append((message.topic, message.payload))
        self.subscribed = threading.Event()
        self.subscriber.on_subscribe = self.subscriber.on_unsubscribe = lambda *_: self.subscribed.set()
        self.subscriber.reconnect_delay_set(0.05, 0.05)

    def start(self, extra_config=""):
        config = f"user {getpass.getuser()}\nallow_anonymous true\nlistener {self.port} 127.0.0.1\n"
        self.config_path.write_text(config + extra_config)
        self.process = subprocess.Popen([MOSQUITTO_EXECUTABLE, "-c", self.config_path], stderr=subprocess.DEVNULL)
        self.subscriber.connect_async("127.0.0.1", self.port)
        self.subscriber.loop_start()
        assert self.subscribed.wait(60)

    def get_events(self):
        return [json.loads(payload) for topic, payload in self.messages if topic == "front/event"]

    def wait_for_output(self, output):
        wait_until(lambda: not get_output_error(output) and ("front/status", b"online") in self.messages)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.subscriber.loop_stop()


class TcpProxy(ExitStack):
    """Forwards connections to the broker. A closed client socket leaves its broker socket open."""

    def __init__(self, broker_port):
        super().__init__()
        self.connections = []
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, args=(broker_port,), daemon=True).start()

    def _accept_connections(self, broker_port):
        with suppress(OSError):
            while True:
                client_socket = self.enter_context(self._listener.accept()[0])
                broker_socket = self.enter_context(socket.create_connection(("127.0.0.1", broker_port)))
                self.connections.append((client_socket, broker_socket))
                for sockets in ((client_socket, broker_socket), (broker_socket, client_socket)):
                    threading.Thread(target=self._copy_bytes, args=sockets, daemon=True).start()

    def _copy_bytes(self, source, destination):
        with suppress(OSError):
            while data := source.recv(4096):
                destination.sendall(data)


@pytest.fixture
def broker(tmp_path):
    with closing(Broker(tmp_path)) as broker:
        yield broker


@pytest.fixture
def open_output(broker, monkeypatch):
    """A function that opens the output with the given additional settings."""
    monkeypatch.setattr("fvedge.service.outputs.mqtt._RETRY_INTERVAL_S", 0.05)

    def open_with_settings(**settings):
        config = MqttConfig(**{"host": "127.0.0.1", "port": broker.port, "topic": "front"} | settings)
        return stack.enter_context(closing(MqttOutput(config)))

    with ExitStack() as stack:
        yield open_with_settings


@pytest.fixture
def output(open_output):
    return open_output()


@pytest.fixture
def tls_port(broker, tmp_path):
    """A TLS listener for localhost. Its CA, tmp_path/ca.crt, has no key usage extension, as in mosquitto-tls(7)."""
    key_options = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        f"req -x509 {key_options} -extensions v3_ca -subj /CN=ca -keyout ca.key -out ca.crt",
        f"req {key_options} -subj /CN=localhost -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt",
    ):
        subprocess.run(["openssl", *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    port = find_free_port()
    broker.start(f"listener {port} 127.0.0.1\ncertfile {tmp_path}/server.crt\nkeyfile {tmp_path}/server.key\n")
    return port


@pytest.fixture
def connected_output(broker, output):
    broker.start()
    broker.wait_for_output(output)
    return output


def test_mqtt_publishes_events_and_expiry_of_grant(broker, connected_output, make_grant):
    grant, other_event = make_grant(card=1001), Event("enrolled", 'a/#"é')
    connected_output.send(grant)
    connected_output.send(Message(other_event))
    wait_until(lambda: len(broker.get_events()) == 2)
    assert broker.get_events() == [
        grant.event.to_json() | {"expires": grant.to_json()["expires"]},
        other_event.to_json(),
    ]


def test_mqtt_close_publishes_offline_status_after_pending_events(broker, connected_output):
    connected_output.send(Message(Event("denied")))
    connected_output.close()
    wait_until(lambda: broker.messages[-1] == ("front/status", b"offline"))
    assert len(broker.get_events()) == 1


def test_mqtt_discards_grant_while_disconnected(broker, output, make_grant):
    with pytest.raises(OutputError, match="No connection"):
        output.send(make_grant())
    broker.start()
    broker.wait_for_output(output)
    output.send(Message(Event("denied")))
    assert [event["event"] for event in wait_until(broker.get_events)] == ["denied"]


def test_mqtt_discards_grant_while_broker_is_stalled(broker, connected_output, make_grant):
    broker.process.send_signal(signal.SIGSTOP)
    with pytest.raises(OutputError, match="did not respond"):
        connected_output.send(make_grant(lifetime_s=0.3))
    broker.process.send_signal(signal.SIGCONT)
    connected_output.send(Message(Event("denied")))
    assert [event["event"] for event in wait_until(broker.get_events)] == ["denied"]


def test_mqtt_reports_acl_rejection_until_acl_is_corrected(broker, output, make_grant, tmp_path):
    (acl_path := tmp_path / "acl").write_text("topic read front/#\ntopic write front/status\n")
    broker.start(f"acl_file {acl_path}\n")
    broker.wait_for_output(output)
    with pytest.raises(OutputError, match="rejected a message on front/event"):
        output.send(make_grant())
    assert "Not authorized" in get_output_error(output)
    acl_path.write_text("topic readwrite front/#\n")
    broker.process.send_signal(signal.SIGHUP)
    broker.wait_for_output(output)
    assert [event["event"] for event in wait_until(broker.get_events)] == ["undelivered"]


def test_mqtt_grant_without_subscriber_is_undeliverable(broker, connected_output, make_grant):
    broker.subscribed.clear()
    broker.subscriber.unsubscribe("front/#")
    assert broker.subscribed.wait(60)
    with pytest.raises(UndeliverableGrantError, match="No client subscribes"):
        connected_output.send(make_grant())
    connected_output.check()


def test_mqtt_status_is_online_after_one_sided_reconnection(broker, open_output):
    broker.start()
    with TcpProxy(broker.port) as proxy:
        broker.wait_for_output(output := open_output(port=proxy.port))
        client_socket, broker_socket = proxy.connections[0]
        client_socket.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: broker.messages.count(("front/status", b"online")) == 2)
        with suppress(OSError):
            broker_socket.shutdown(socket.SHUT_RDWR)
        output.send(Message(Event("denied")))
        wait_until(broker.get_events)
        assert [payload for topic, payload in broker.messages if topic == "front/status"][-1] == b"online"


def test_mqtt_accepts_ca_without_key_usage(broker, open_output, tls_port, tmp_path):
    broker.wait_for_output(open_output(host="localhost", port=tls_port, ca_file=tmp_path / "ca.crt"))


def test_mqtt_reports_cause_of_tls_failure(broker, open_output, tls_port, tmp_path):
    outputs = {
        "unable to get local issuer": open_output(host="localhost", port=tls_port, tls=True),
        "mismatch": open_output(port=tls_port, ca_file=tmp_path / "ca.crt"),
        "handshake": open_output(tls=True),
    }
    wait_until(lambda: all(cause in get_output_error(output) for cause, output in outputs.items()))


def test_mqtt_reports_rejected_password(broker, open_output, tmp_path):
    (tmp_path / "passwords").touch(0o600)
    broker.start(f"password_file {tmp_path}/passwords\n")
    output = open_output(username="front", password=SecretStr("incorrect"))
    wait_until(lambda: "check mqtt.username" in get_output_error(output))


def test_mqtt_publishes_panel_command(broker, connected_output):
    connected_output.handle_panel_command(BuzzerCommand(True, 0.2, 0.1, 3))
    (payload,) = wait_until(lambda: [payload for topic, payload in broker.messages if topic == "front/panel"])
    assert json.loads(payload) == {"command": "buzzer", "is_on": True, "on_s": 0.2, "off_s": 0.1, "cycle_count": 3}
