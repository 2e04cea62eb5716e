"""The output that reports grants as card reads."""

import time
from contextlib import suppress
from pathlib import Path

from osdp import (
    Capability,
    CardFormat,
    CompletionStatus,
    LibFlag,
    LogLevel,
    PDCapabilities,
    PDInfo,
    PeripheralDevice,
    events,
)

from fvedge.runtime.errors import ConfigurationError, InvalidInputError
from fvedge.runtime.gallery import GalleryStorage
from fvedge.service.card_formats import CARD_FORMATS
from fvedge.service.config import OsdpConfig
from fvedge.service.outputs.base import Message, Output, OutputError, UndeliverableGrantError
from fvedge.service.outputs.osdp.channel import CardRead, SerialChannel
from fvedge.service.outputs.osdp.command_handler import CommandHandler
from fvedge.service.outputs.osdp.identity import create_identity
from fvedge.service.outputs.osdp.key_store import KeyStore
from fvedge.service.outputs.panel_commands import PanelCommand

INSTALL_MODE_TIMEOUT_S = 15 * 60.0

_REOPEN_INTERVAL_S = 2.0
_POLL_INTERVAL_S = 0.005
_TIMEOUT_ERROR = "The panel did not acknowledge the card read in time; check the wiring and the panel."
# Each entry is (capability, compliance level, item count). The levels mean timed commands with three LED colors.
_CAPABILITIES = PDCapabilities(
    [(Capability.CardDataFormat, 1, 0), (Capability.LEDControl, 4, 1), (Capability.AudibleControl, 2, 1)]
)


class OsdpOutput(Output):
    """Reports each grant to the control panel as a read of the person's card. The panel controls the lock.

    Args:
        config: The `[osdp]` section.
        home: Data directory, which stores the key that the panel sets.
        gallery: The gallery in `home`. Its key encrypts the panel's.

    Raises:
        ConfigurationError: The serial port cannot be opened, the stored key is unreadable, or there is no key and
            `config.install_mode` is false.
    """

    name = "osdp"

    def __init__(self, config: OsdpConfig, home: Path, gallery: GalleryStorage) -> None:
        self._command_handler = CommandHandler(config, KeyStore(home, gallery))
        if not (self._command_handler.key or config.install_mode):
            raise ConfigurationError("osdp.key is missing; add it, or set osdp.install_mode to pair with the panel.")
        self._config = config
        self._install_mode_end_time = time.monotonic() + INSTALL_MODE_TIMEOUT_S
        self._card_read = CardRead(deadline=0.0)  # The most recently submitted one.
        self._last_timeout_time = 0.0
        self._next_reopen_time = 0.0
        self._device: PeripheralDevice | None = None
        self._open_device()

    def send(self, message: Message) -> None:
        """If `message` is a grant, send its card number and wait for the panel's acknowledgment.

        Raises:
            UndeliverableGrantError: The person has no card number, or it is out of range for the card format.
            OutputError: There is no secure channel, or the panel did not acknowledge the card read.
            ConfigurationError: The serial port cannot be reopened.
        """
        if not message.is_grant:
            return
        card_event = self._create_card_event(message.card)
        device = self._get_connected_device()
        self._card_read = card_read = CardRead(message.deadline)
        device.submit_event(card_event)
        while message.seconds_left and not (card_read.is_acknowledged or card_read.is_lost):
            time.sleep(_POLL_INTERVAL_S)
        if card_read.is_acknowledged:
            return
        device.flush_events()  # Otherwise libosdp would deliver the expired grant after a reconnection.
        if card_read.is_lost:
            raise OutputError("The panel restarted the link before it acknowledged the card read; check the wiring.")
        self._last_timeout_time = time.monotonic()
        raise OutputError(_TIMEOUT_ERROR)

    def check(self) -> None:
        """Reopen the serial port if it has failed.

        Raises:
            OutputError: There is no secure channel, or the panel has not polled since a card read timed out.
            ConfigurationError: The serial port cannot be reopened.
        """
        self._get_connected_device()
        if self._channel.last_reply_time < self._last_timeout_time:
            raise OutputError(_TIMEOUT_ERROR)

    def check_card(self, card: int) -> None:
        """Raise `InvalidInputError` if `card` is out of range for the card format."""
        CARD_FORMATS[self._config.format].check_card(card)

    def read_panel_commands(self) -> list[PanelCommand]:
        """Return the LED and buzzer commands that the panel has sent since the last call."""
        pending_commands = self._command_handler.pending_commands
        return [pending_commands.popleft() for _ in range(len(pending_commands))]

    def close(self) -> None:
        """Stop the device, discard unsent bytes, and close the serial port."""
        if self._device:
            self._device.teardown()
            self._device = None
            with suppress(Exception):  # An unplugged port raises termios.error, which is not an OSError.
                self._channel.port.reset_output_buffer()
            self._channel.port.close()

    def _create_card_event(self, card: int | None) -> events.CardRead:
        if card is None:
            raise UndeliverableGrantError(
                "The person has no card number; assign one with `fvedge gallery set NAME --card N`."
            )
        card_format = CARD_FORMATS[self._config.format]
        try:
            card_data = card_format.encode_card(self._config.facility, card)
        except InvalidInputError as error:
            raise UndeliverableGrantError(str(error)) from error
        return events.CardRead(format=CardFormat.Wiegand, data=card_data, bits=card_format.bit_count)

    def _get_connected_device(self) -> PeripheralDevice:
        if not self._command_handler.key and time.monotonic() > self._install_mode_end_time:
            self.close()
            if not self._command_handler.key:  # The panel may have set one before the bus thread stopped.
                raise OutputError("Install mode has timed out; restart the service, and pair it from the panel.")
        if self._channel.has_failed:
            self.close()
        if self._device is None and time.monotonic() >= self._next_reopen_time:
            self._next_reopen_time = time.monotonic() + _REOPEN_INTERVAL_S
            self._open_device()
        while self._device and self._device.get_command(-1):
            pass  # Drain the command queue of libosdp, which is unbounded.
        if not self._command_handler.key:  # A session with the published default key is not secure.
            raise OutputError(
                self._command_handler.key_error or "The reader is in install mode; pair it from the panel."
            )
        if not (self._device and self._device.is_sc_active()):
            raise OutputError("No secure channel to the panel; check the wiring, osdp.address and the key.")
        return self._device

    def _open_device(self) -> None:
        config = self._config
        self._channel = SerialChannel(config)
        key, handle_command = self._command_handler.key, self._command_handler.handle_command
        flags = [LibFlag.EnforceSecure if key else LibFlag.InstallMode, LibFlag.EnableNotification]
        info = PDInfo(config.address, self._channel, key, "fvedge", flags, create_identity(config), config.baud_rate)
        self._device = PeripheralDevice(
            info, _CAPABILITIES, LogLevel.Critical, handle_command, self._handle_event_completion
        )
        self._device.start()

    def _handle_event_completion(self, _event: object, status: CompletionStatus) -> None:
        if status is CompletionStatus.Ok:
            self._channel.track_card_read(self._card_read)
