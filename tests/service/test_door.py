import socket
import threading
from contextlib import contextmanager

import pytest
from helpers import wait_until

from fvedge.runtime import Recognizer
from fvedge.runtime.source import FrameSource
from fvedge.service.door import DoorController
from fvedge.service.outputs import BuzzerCommand, Output
from fvedge.simulator import Finger
from fvedge.simulator.camera import SimulatedCamera


class RecordingOutput(Output):
    def __init__(self, name, before_send=lambda: None):
        self.name = name
        self.before_send = before_send
        self.messages = []
        self.is_closed = False

    def send(self, message):
        self.before_send()
        self.messages.append(message)

    def close(self):
        self.is_closed = True


class FailingSource(FrameSource):
    def ticks(self):
        raise_injected_error()


def raise_injected_error():
    raise RuntimeError("injected error")


@contextmanager
def run_controller(home, *outputs):
    with Recognizer(home) as recognizer:
        controller = DoorController(recognizer, SimulatedCamera(), outputs)
        thread = threading.Thread(target=controller.run)
        thread.start()
        try:
            yield controller
        finally:
            controller.stop()
            thread.join()


def count_undelivered_grants(controller):
    return sum(event.event == "undelivered" for event in controller.gallery.log.events())


def test_controller_isolates_blocked_and_failing_outputs(home):
    unblocked = threading.Event()
    blocked_output = RecordingOutput("blocked", unblocked.wait)
    failing_output = RecordingOutput("failing", raise_injected_error)
    healthy_output = RecordingOutput("healthy")
    with run_controller(home, blocked_output, failing_output, healthy_output) as controller:
        for finger_seed in (100, 1):
            controller.camera.present_finger(Finger(finger_seed), 0.2)
        wait_until(lambda: len(healthy_output.messages) == 2)
        grant = healthy_output.messages[1]
        assert (grant.event.person, grant.card) == ("ada", 1001)
        assert grant.event in controller.gallery.log.events()

        wait_until(lambda: count_undelivered_grants(controller) == 2 and controller.get_health().outputs["blocked"])
        assert [name for name, error in controller.get_health().outputs.items() if error] == ["blocked", "failing"]
        unblocked.set()
    assert [message.event.event for message in blocked_output.messages] == ["denied"]
    assert healthy_output.is_closed


def test_controller_names_suspended_person_only_in_log(home):
    output = RecordingOutput("relay")
    with run_controller(home, output) as controller:
        controller.gallery.suspend("ada")
        controller.camera.present_finger(Finger(1), 0.2)
        (message,) = wait_until(lambda: output.messages)
        assert (message.event.reason, message.event.person, message.event.person_id) == ("suspended", None, None)
        assert message.card is None
        assert "denied" in [event.event for event in controller.gallery.log.events(person="ada")]


def test_controller_forwards_panel_commands(home):
    command, received_commands = BuzzerCommand(True, 0.2, 0.1, 3), []

    class PanelOutput(RecordingOutput):
        def read_panel_commands(self):
            return [] if received_commands else [command]

    class BuzzerOutput(RecordingOutput):
        def handle_panel_command(self, command):
            received_commands.append(command)

    with run_controller(home, PanelOutput("panel"), BuzzerOutput("buzzer")):
        assert wait_until(lambda: received_commands)[0] == command


def test_controller_reports_deleted_gallery_while_idle(home):
    with run_controller(home) as controller:
        wait_until(lambda: controller.get_health().ok)
        (home / "gallery.db").unlink()
        assert "gallery.db" in wait_until(lambda: controller.get_health().problems)[0]


def test_controller_closes_outputs_on_exception(home):
    output = RecordingOutput("relay")
    with Recognizer(home) as recognizer, pytest.raises(RuntimeError, match="injected error"):
        DoorController(recognizer, FailingSource(), [output]).run()
    assert output.is_closed


def test_controller_sends_keepalives_unless_stalled(home, tmp_path, monkeypatch):
    monkeypatch.setattr("fvedge.service.watchdog.KEEPALIVE_INTERVAL_S", 0.1)
    monkeypatch.setattr("fvedge.service.door.STALL_TIMEOUT_S", 0.5)
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(tmp_path / "notify"))
        notify_socket.settimeout(30)
        with run_controller(home) as controller:
            assert [notify_socket.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
            with controller.gallery.store.database.lock:
                wait_until(lambda: not controller.get_health().ok)
                notify_socket.settimeout(0.4)
                with pytest.raises(TimeoutError):
                    for _ in range(12):  # Drains the keepalives that were sent before the stall.
                        notify_socket.recv(64)
            wait_until(lambda: controller.get_health().ok)
