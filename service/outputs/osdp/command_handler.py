"""Handling of the commands that a control panel sends."""

import logging
from collections import deque

from osdp import (
    BuzzerControlCode,
    NakCode,
    NakError,
    NotificationType,
    StatusReportType,
    TemporaryLEDControlCode,
    commands,
)

from fvedge.service.config import OsdpConfig
from fvedge.service.outputs.osdp.key_store import KeyStore
from fvedge.service.outputs.panel_commands import BuzzerCommand, LedCommand, LedPattern, PanelCommand

_TIMER_UNITS_PER_SECOND = 10
_MAX_PENDING_COMMANDS = 100

_logger = logging.getLogger(__name__)


class CommandHandler:
    """Stores the panel's key, and queues its LED and buzzer commands. libosdp calls it on the bus thread.

    Args:
        config: The `[osdp]` section. If it has a key, the panel cannot change it.
        key_store: Stores the key that the panel sets.

    Attributes:
        key: The secure channel base key, or None until the panel has set one.
        key_error: The reason that the last key could not be stored, or None.
        pending_commands: The most recent LED and buzzer commands, oldest first.

    Raises:
        ConfigurationError: The stored key is unreadable.
    """

    def __init__(self, config: OsdpConfig, key_store: KeyStore) -> None:
        self.key = bytes.fromhex(config.key.get_secret_value()) if config.key else key_store.read_key()
        self.key_error: str | None = None
        self.pending_commands: deque[PanelCommand] = deque(maxlen=_MAX_PENDING_COMMANDS)
        self._key_store = None if config.key else key_store
        self._is_authenticated = False

    def handle_command(self, command: commands.Command) -> commands.Command | None:
        """Return the reply to `command`, or None to acknowledge it. Raises `NakError` to reject it."""
        if isinstance(command, commands.Notification):
            if command.type is NotificationType.SecureChannelStatus:
                self._is_authenticated = command.active and not command.scbk_d
        elif isinstance(command, commands.Status) and command.type is StatusReportType.Local:
            return commands.Status(type=command.type, report=bytes(2))  # No tamper, no power failure.
        elif isinstance(command, commands.LED | commands.Buzzer):
            if self._is_authenticated:
                converted = _convert_led(command) if isinstance(command, commands.LED) else _convert_buzzer(command)
                self.pending_commands.append(converted)
        elif isinstance(command, commands.Keyset) and self._key_store:
            self._store_key(self._key_store, command.data)  # libosdp accepts it only in a secure session.
        else:
            raise NakError(NakCode.Record)
        return None

    def _store_key(self, key_store: KeyStore, key: bytes) -> None:
        try:
            key_store.write_key(key)
        except OSError as error:
            self.key_error = f"Cannot write {key_store.path} ({error.strerror}); check the free space."
            _logger.warning("osdp: The panel's key was rejected. %s", self.key_error)
            raise NakError(NakCode.Record) from error
        self.key, self.key_error = key, None
        _logger.info("osdp: The panel has set a new key.")


def _convert_led(command: commands.LED) -> LedCommand:
    permanent = _convert_pattern(command.permanent) if command.permanent else None
    if (temporary := command.temporary) is None:
        return LedCommand(permanent, None, None)
    if temporary.control_code is TemporaryLEDControlCode.Cancel:
        return LedCommand(permanent, None, 0.0)
    return LedCommand(permanent, _convert_pattern(temporary), temporary.timer_count / _TIMER_UNITS_PER_SECOND)


def _convert_pattern(parameters: commands.PermanentLEDParams | commands.TemporaryLEDParams) -> LedPattern:
    return LedPattern(
        on_color=parameters.on_color.name.lower(),
        off_color=parameters.off_color.name.lower(),
        on_s=parameters.on_count / _TIMER_UNITS_PER_SECOND,
        off_s=parameters.off_count / _TIMER_UNITS_PER_SECOND,
    )


def _convert_buzzer(command: commands.Buzzer) -> BuzzerCommand:
    return BuzzerCommand(
        is_on=command.control_code is BuzzerControlCode.DefaultTone,
        on_s=command.on_count / _TIMER_UNITS_PER_SECOND,
        off_s=command.off_count / _TIMER_UNITS_PER_SECOND,
        cycle_count=command.rep_count,
    )
