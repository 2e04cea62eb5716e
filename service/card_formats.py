"""Wiegand card formats for access-control panels."""

from dataclasses import dataclass

from fvedge.runtime.errors import InvalidInputError

_PARITY_BIT_COUNT = 2


@dataclass(frozen=True)
class CardFormat:
    """A Wiegand bit layout: even parity bit, facility code, card number, odd parity bit.

    The even parity bit covers the first half of the payload, and the odd parity bit covers the second half.

    Attributes:
        facility_bit_count: Width of the facility code.
        card_bit_count: Width of the card number.
    """

    facility_bit_count: int
    card_bit_count: int

    @property
    def bit_count(self) -> int:
        """Total width, including the parity bits."""
        return self.facility_bit_count + self.card_bit_count + _PARITY_BIT_COUNT

    def check_card(self, card_number: int) -> None:
        """Raise `InvalidInputError` unless `card_number` is in [0, 2**card_bit_count)."""
        _check_field_width("card number", card_number, self.card_bit_count)

    def encode_card(self, facility_code: int, card_number: int) -> bytes:
        """Encode a card read.

        Args:
            facility_code: Integer in [0, 2**facility_bit_count).
            card_number: Integer in [0, 2**card_bit_count).

        Returns:
            `bit_count` bits, most significant first, zero-padded at the end to a byte boundary.

        Raises:
            InvalidInputError: A value is out of range. Values are never truncated.
        """
        _check_field_width("facility code", facility_code, self.facility_bit_count)
        self.check_card(card_number)
        payload = facility_code << self.card_bit_count | card_number
        payload_width = self.bit_count - _PARITY_BIT_COUNT
        half_width = (payload_width + 1) // 2  # If payload_width is odd, both halves include the middle bit.
        even_parity = (payload >> (payload_width - half_width)).bit_count() % 2
        odd_parity = 1 - (payload % 2**half_width).bit_count() % 2
        codeword: int = even_parity << (payload_width + 1) | payload << 1 | odd_parity
        padding_width = -self.bit_count % 8
        return (codeword << padding_width).to_bytes((self.bit_count + padding_width) // 8, "big")


CARD_FORMATS = {
    "H10301": CardFormat(8, 16),  # 26 bits
    "H10306": CardFormat(16, 16),  # 34 bits
    "H10302": CardFormat(0, 35),  # 37 bits
    "H10304": CardFormat(16, 19),  # 37 bits
}


def _check_field_width(field_name: str, value: int, bit_count: int) -> None:
    # The message omits the value: a card number is a credential, and the message appears in the health report.
    if value >> bit_count:
        raise InvalidInputError(
            f"The {field_name} must be in [0, {2**bit_count - 1}] in this card format; change it or osdp.format."
        )
