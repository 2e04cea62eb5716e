"""The serial transport, which tracks the delivery of a card read in the reader's own replies."""

import time
from dataclasses import dataclass

import serial
from osdp import Channel

from fvedge.runtime.errors import ConfigurationError
from fvedge.service.config import OsdpConfig

# The packet layout of IEC 60839-11-5.
_MARK_BYTE = b"\xff"
_CONTROL_INDEX = 4
_PLAINTEXT_CODE_INDEX = 5
_SECURITY_TYPE_INDEX = 6
_SEQUENCE_MASK = 0x03
_SECURITY_BLOCK_FLAG = 0x08
_HANDSHAKE_REPLY_TYPES = (0x12, 0x14)
_SESSION_REPLY_TYPES = (0x16, 0x18)
_CARD_READ_CODE = 0x50


@dataclass
class CardRead:
    """The delivery state of one card read. `packet` is None until it has been transmitted."""

    deadline: float
    packet: bytes | None = None
    is_acknowledged: bool = False
    is_lost: bool = False

    def process_reply(self, reply: bytes) -> None:
        """Update the state from a later reply of this reader.

        Only a command with the next sequence number in the same secure session proves that the panel has received the
        card read. A reply to any other command may be part of a link restart.
        """
        if self.packet is None or self.is_acknowledged or self.is_lost:
            return
        sequence_number, security_type = _parse_header(reply)
        next_sequence_number = _parse_header(self.packet)[0] % _SEQUENCE_MASK + 1
        self.is_lost = sequence_number == 0 or security_type in _HANDSHAKE_REPLY_TYPES
        self.is_acknowledged = sequence_number == next_sequence_number and security_type in _SESSION_REPLY_TYPES


def _parse_header(packet: bytes) -> tuple[int, int | None]:
    """Return the sequence number, and the type of the security block if there is one."""
    packet = packet.lstrip(_MARK_BYTE)
    control = packet[_CONTROL_INDEX]
    return control & _SEQUENCE_MASK, packet[_SECURITY_TYPE_INDEX] if control & _SECURITY_BLOCK_FLAG else None


def _is_plaintext_card_read(packet: bytes) -> bool:
    return _parse_header(packet)[1] is None and packet.lstrip(_MARK_BYTE)[_PLAINTEXT_CODE_INDEX] == _CARD_READ_CODE


class SerialChannel(Channel):
    """A serial transport that never raises into libosdp, and transmits no expired or unencrypted card read."""

    def __init__(self, config: OsdpConfig) -> None:
        try:
            self.port = serial.Serial(config.port, config.baud_rate, timeout=0, write_timeout=0.2, exclusive=True)
        except (OSError, ValueError) as error:
            raise ConfigurationError(
                f"Cannot open {config.port}; check osdp.port, and that this user is in group dialout."
            ) from error
        self.has_failed = False
        self.last_reply = b""
        self.last_reply_time = 0.0
        self.card_read = CardRead(deadline=0.0)  # The most recently transmitted one.

    def track_card_read(self, card_read: CardRead) -> None:
        """Record that the last reply was `card_read`."""
        card_read.packet, card_read.is_lost = self.last_reply, _is_plaintext_card_read(self.last_reply)
        self.card_read = card_read

    def read(self, max_bytes: int) -> bytes:
        try:
            return bytes(self.port.read(max_bytes))
        except OSError:
            self.has_failed = True
            return b""

    def write(self, packet: bytes) -> int:
        # A panel requests retransmission of a lost reply, and libosdp retransmits with no time limit.
        if packet == self.card_read.packet and time.monotonic() > self.card_read.deadline:
            return len(packet)
        self.last_reply, self.last_reply_time = bytes(packet), time.monotonic()
        self.card_read.process_reply(self.last_reply)
        # A device that started in install mode cannot enforce the secure channel, even after it has been paired.
        if _is_plaintext_card_read(self.last_reply):
            return len(packet)
        try:
            self.port.write(packet)
        except OSError:
            self.has_failed = True
        return len(packet)

    def flush(self) -> None:
        self.read(4096)
