import os
import stat
import time
import tty
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version

import pytest
from helpers import wait_until
from output_helpers import get_output_error
from pydantic import SecretStr

from fvedge.runtime import ConfigurationError, Gallery, InvalidInputError
from fvedge.service.config import OsdpConfig
from fvedge.service.outputs import BuzzerCommand, LedCommand, LedPattern, OutputError, UndeliverableGrantError

osdp = pytest.importorskip("osdp")

SECURE_CHANNEL_KEY = bytes(range(16))
OTHER_KEY = SECURE_CHANNEL_KEY[::-1]
PAIRING_ATTEMPT_REPLY_COUNT = 4  # identity, capabilities, and one challenge for each key
READER_ADDRESS = 5
ACK_PACKET_BYTES = 15


class LossyChannel(osdp.Channel):
    """The panel's end of a pseudo-terminal, with switches that drop packets in each direction."""

    def __init__(self):
        self.panel_fd, self.reader_fd = os.openpty()
        tty.setraw(self.reader_fd)
        os.set_blocking(self.panel_fd, False)
        self.drop_commands = False
        self.drop_card_reads = False
        self.reply_count = self.dropped_packet_count = 0

    def read(self, max_bytes):
        with suppress(BlockingIOError):
            packet = os.read(self.panel_fd, max_bytes)
            if not (self.drop_card_reads and len(packet) > ACK_PACKET_BYTES):
                self.reply_count += 1
                return packet
            self.dropped_packet_count += 1
        return b""

    def write(self, packet):
        return len(packet) if self.drop_commands else os.write(self.panel_fd, packet)

    def flush(self):
        pass


@pytest.fixture
def channel():
    yield (channel := LossyChannel())
    os.close(channel.panel_fd)
    os.close(channel.reader_fd)


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path) as gallery:
        yield gallery


@pytest.fixture
def open_output(channel, gallery):
    """A function that opens the output with the given additional settings."""
    from fvedge.service.outputs.osdp import OsdpOutput

    def open_with_settings(**settings):
        port = os.ttyname(channel.reader_fd)
        config = OsdpConfig(port=port, address=READER_ADDRESS, format="H10304", facility=9, **settings)
        return stack.enter_context(closing(OsdpOutput(config, gallery.home, gallery)))

    with ExitStack() as stack:
        yield open_with_settings


@pytest.fixture
def output(open_output):
    return open_output(key=SecretStr(SECURE_CHANNEL_KEY.hex()))


@pytest.fixture
def start_panel(channel):
    """A function that stops the previous libosdp control panel, and starts one with the given key and flags."""

    def start_control_panel(key, *flags):
        stack.close()
        channel.reply_count = 0
        channel.drop_card_reads = channel.drop_commands = False
        info = osdp.PDInfo(READER_ADDRESS, channel, key, flags=list(flags))
        panel = osdp.ControlPanel([info], osdp.LogLevel.Critical)
        panel.start()
        stack.callback(panel.teardown)
        return panel

    with ExitStack() as stack:
        yield start_control_panel


@pytest.fixture
def connected_panel(output, start_panel):
    return wait_for_connection(output, start_panel(SECURE_CHANNEL_KEY))


@pytest.fixture
def paired_link(open_output, start_panel):
    """An output that started in install mode, and the panel that has paired with it."""
    output = open_output(install_mode=True)
    return output, wait_for_connection(output, start_panel(SECURE_CHANNEL_KEY, osdp.LibFlag.InstallMode))


def wait_for_connection(output, panel):
    wait_until(lambda: not get_output_error(output) and panel.is_sc_active(READER_ADDRESS))
    return panel


def submit_command(panel, command):
    """Return whether the reader has accepted `command`."""
    results = []
    panel.set_command_completion_handler(lambda *arguments: results.append(arguments[-1]))
    assert panel.submit_command(READER_ADDRESS, command)
    return wait_until(lambda: results)[0] is osdp.CompletionStatus.Ok


def decode_card_number(card_read):
    """Extract the 19-bit card number of H10304, which precedes one parity bit and three padding bits."""
    return int.from_bytes(card_read.data, "big") >> 4 & 2**19 - 1


def test_osdp_sends_card_number_over_secure_channel(output, connected_panel, make_grant):
    output.send(make_grant(card=2**19 - 2))
    card_read = connected_panel.get_event(READER_ADDRESS)
    assert (card_read.bits, decode_card_number(card_read)) == (37, 2**19 - 2)


def test_osdp_rejects_grant_without_card_number(output, make_grant):
    with pytest.raises(OutputError, match="no card number"):
        output.send(make_grant(card=None))


def test_osdp_rejects_card_number_out_of_range(output, make_grant):
    output.check_card(2**19 - 1)
    with pytest.raises(InvalidInputError, match=r"\[0, 524287\]"):
        output.check_card(2**19)
    with pytest.raises(UndeliverableGrantError, match=r"\[0, 524287\]"):
        output.send(make_grant(card=2**19))


def test_osdp_discards_grant_while_disconnected(output, connected_panel, channel, make_grant):
    channel.drop_commands = True
    time.sleep(0.1)
    with pytest.raises(OutputError, match="did not acknowledge"):
        output.send(make_grant(card=111, lifetime_s=0.2))
    channel.drop_commands = False
    output.send(make_grant(card=222))
    assert decode_card_number(connected_panel.get_event(READER_ADDRESS)) == 222


def test_osdp_does_not_retransmit_expired_card_read(output, connected_panel, channel, make_grant):
    channel.drop_card_reads = True
    with pytest.raises(OutputError, match="did not acknowledge"):
        output.send(make_grant(card=111, lifetime_s=0.3))
    time.sleep(0.05)
    channel.drop_card_reads = False
    assert connected_panel.get_event(READER_ADDRESS, timeout=2.5) is None


@pytest.mark.parametrize("key", [None, OTHER_KEY], ids=["no_key", "wrong_key"])
def test_osdp_sends_nothing_without_secure_channel(output, start_panel, make_grant, key):
    panel = start_panel(key)
    time.sleep(1)
    with pytest.raises(OutputError, match="No secure channel"):
        output.send(make_grant(card=111))
    assert panel.get_event(READER_ADDRESS, timeout=0.2) is None


def test_osdp_reports_card_read_lost_in_link_restart(output, connected_panel, channel, start_panel, make_grant):
    channel.drop_card_reads = True
    with ThreadPoolExecutor(1) as executor:
        delivery = executor.submit(output.send, make_grant(card=111, lifetime_s=30))
        wait_until(lambda: channel.dropped_packet_count)
        panel = start_panel(SECURE_CHANNEL_KEY)
        with pytest.raises(OutputError, match="restarted the link"):
            delivery.result()
    wait_for_connection(output, panel)
    output.send(make_grant(card=222))
    assert decode_card_number(panel.get_event(READER_ADDRESS)) == 222


def test_osdp_key_from_pairing_is_encrypted_and_survives_restart(
    paired_link, open_output, start_panel, make_grant, tmp_path
):
    output, panel = paired_link
    output.send(make_grant(card=111))
    assert decode_card_number(panel.get_event(READER_ADDRESS)) == 111
    key_path = tmp_path / "osdp.scbk"
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    assert SECURE_CHANNEL_KEY not in key_path.read_bytes()
    output.close()
    output = open_output()
    panel = wait_for_connection(output, start_panel(SECURE_CHANNEL_KEY, osdp.LibFlag.EnforceSecure))
    output.send(make_grant(card=222))
    assert decode_card_number(panel.get_event(READER_ADDRESS)) == 222


@pytest.mark.parametrize("is_restarted", [False, True])
def test_osdp_paired_reader_does_not_pair_again(paired_link, open_output, channel, start_panel, tmp_path, is_restarted):
    output, _ = paired_link
    stored_key = (tmp_path / "osdp.scbk").read_bytes()
    if is_restarted:
        output.close()
        output = open_output(install_mode=True)
    panel = start_panel(OTHER_KEY, osdp.LibFlag.InstallMode)
    wait_until(lambda: channel.reply_count >= PAIRING_ATTEMPT_REPLY_COUNT)
    assert not panel.sc_wait(READER_ADDRESS, timeout=0.3)
    assert (tmp_path / "osdp.scbk").read_bytes() == stored_key


def test_osdp_paired_reader_sends_no_plaintext_card_read(paired_link, channel, start_panel, make_grant):
    output, _ = paired_link
    channel.drop_commands = True
    time.sleep(0.1)
    with ThreadPoolExecutor(1) as executor:
        delivery = executor.submit(output.send, make_grant(card=111, lifetime_s=30))
        panel = start_panel(None)
        with pytest.raises(OutputError, match="restarted the link"):
            delivery.result()
    assert panel.get_event(READER_ADDRESS, timeout=0.2) is None


def test_osdp_panel_can_replace_key_from_pairing(paired_link, open_output, start_panel, tmp_path):
    output, panel = paired_link
    stored_key = (tmp_path / "osdp.scbk").read_bytes()
    assert submit_command(panel, osdp.commands.Keyset(data=OTHER_KEY))
    wait_until(lambda: (tmp_path / "osdp.scbk").read_bytes() != stored_key)
    output.close()
    wait_for_connection(open_output(), start_panel(OTHER_KEY, osdp.LibFlag.EnforceSecure))


def test_osdp_panel_cannot_replace_configured_key(output, connected_panel, tmp_path):
    assert not submit_command(connected_panel, osdp.commands.Keyset(data=OTHER_KEY))
    assert not (tmp_path / "osdp.scbk").exists()


def test_osdp_rejects_key_that_cannot_be_stored(open_output, start_panel, make_grant, tmp_path):
    output = open_output(install_mode=True)
    (tmp_path / "osdp.scbk").mkdir()
    start_panel(SECURE_CHANNEL_KEY, osdp.LibFlag.InstallMode)
    wait_until(lambda: "Cannot write" in get_output_error(output))
    with pytest.raises(OutputError, match="Cannot write"):
        output.send(make_grant(card=111))


def test_osdp_in_install_mode_ignores_plaintext_panel(open_output, start_panel, make_grant):
    output, panel = open_output(install_mode=True), start_panel(None)
    wait_until(lambda: panel.is_online(READER_ADDRESS))
    submit_command(panel, osdp.commands.Buzzer(on_count=1))
    assert output.read_panel_commands() == []
    with pytest.raises(OutputError, match="in install mode"):
        output.send(make_grant(card=111))


def test_osdp_install_mode_times_out(open_output, start_panel, monkeypatch):
    monkeypatch.setattr("fvedge.service.outputs.osdp.output.INSTALL_MODE_TIMEOUT_S", 0)
    assert "timed out" in get_output_error(open_output(install_mode=True))
    assert not start_panel(SECURE_CHANNEL_KEY, osdp.LibFlag.InstallMode).online_wait(READER_ADDRESS, timeout=0.3)


def test_osdp_requires_key_or_install_mode(open_output):
    with pytest.raises(ConfigurationError, match=r"osdp\.key is missing"):
        open_output()


def test_osdp_corrupt_key_file_does_not_enable_install_mode(open_output, tmp_path):
    (tmp_path / "osdp.scbk").touch()
    with pytest.raises(ConfigurationError, match="is corrupt"):
        open_output(install_mode=True)


def test_osdp_reports_configured_identity(open_output, start_panel):
    output = open_output(install_mode=True, vendor_code="AC-DE-48", model_number=7, serial_number=2**32 - 2)
    panel = wait_for_connection(output, start_panel(SECURE_CHANNEL_KEY, osdp.LibFlag.InstallMode))
    identity = panel.get_pd_id(READER_ADDRESS)
    assert identity.vendor_code.to_bytes(3, "little").hex() == "acde48"  # in the order of transmission
    assert (identity.model, identity.serial_number % 2**32) == (7, 2**32 - 2)
    assert version("fvedge").startswith(".".join(map(str, identity.firmware_version.to_bytes(3, "big"))))


def test_osdp_default_serial_number_is_constant_and_differs_between_boards(tmp_path, monkeypatch):
    from fvedge.service.outputs.osdp import identity

    def get_serial_number(board_serial_number):
        (tmp_path / "serial-number").write_bytes(board_serial_number)
        return identity.create_identity(OsdpConfig(port="/dev/ttyUSB0")).serial_number

    monkeypatch.setattr(identity, "DEVICE_ID_PATHS", (tmp_path / "missing", tmp_path / "serial-number"))
    assert get_serial_number(b"1421\0") == get_serial_number(b"1421\0") != get_serial_number(b"1422\0")


def test_osdp_converts_led_and_buzzer_commands(output, connected_panel):
    commands, colors = osdp.commands, osdp.LEDColor
    flashing = commands.TemporaryLEDParams(on_color=colors.Green, on_count=3, off_count=2, timer_count=30)
    cancel = commands.TemporaryLEDParams(control_code=osdp.TemporaryLEDControlCode.Cancel)
    for command in (
        commands.LED(temporary=flashing),
        commands.LED(temporary=cancel, permanent=commands.PermanentLEDParams(on_color=colors.Red, on_count=1)),
        commands.Buzzer(on_count=2, off_count=1, rep_count=3),
        commands.Buzzer(control_code=osdp.BuzzerControlCode.Off),
    ):
        assert submit_command(connected_panel, command)
    assert output.read_panel_commands() == [
        LedCommand(None, LedPattern("green", "black", 0.3, 0.2), 3.0),
        LedCommand(LedPattern("red", "black", 0.1, 0.0), None, 0.0),
        BuzzerCommand(True, 0.2, 0.1, 3),
        BuzzerCommand(False, 0.0, 0.0, 0),
    ]
    assert output.read_panel_commands() == []
