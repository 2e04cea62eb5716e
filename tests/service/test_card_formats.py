import pytest

from fvedge.service.card_formats import CARD_FORMATS


# Derived from each format's layout: even parity, facility code, card number, odd parity.
@pytest.mark.parametrize(
    ("format_name", "facility_code", "card_number", "expected_bits"),
    [
        ("H10301", 1, 1, "1 00000001 0000000000000001 0"),
        ("H10301", 90, 324, "0 01011010 0000000101000100 0"),
        ("H10301", 255, 65535, "0 11111111 1111111111111111 1"),
        ("H10306", 1, 3, "1 0000000000000001 0000000000000011 1"),
        ("H10304", 1, 1, "1 0000000000000001 0000000000000000001 0"),
        ("H10304", 0, 2**17, "1 0000000000000000 0100000000000000000 0"),  # Both parities cover this bit.
        ("H10302", 0, 2**34 + 2, "1 10000000000000000000000000000000010 0"),
    ],
)
def test_encode_card_matches_known_bits(format_name, facility_code, card_number, expected_bits):
    card_format = CARD_FORMATS[format_name]
    expected_bits = expected_bits.replace(" ", "")
    actual_bits = "".join(f"{byte:08b}" for byte in card_format.encode_card(facility_code, card_number))
    assert card_format.bit_count == len(expected_bits)
    assert actual_bits == expected_bits + "0" * (-len(expected_bits) % 8)
