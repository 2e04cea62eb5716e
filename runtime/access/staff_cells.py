"""Conversion of the cells of a staff list to attribute values. Each function raises `InvalidInputError`."""

import re
from contextlib import suppress
from datetime import date, datetime
from enum import Enum
from typing import Any

from fvedge.runtime.access.groups import GROUP_SEPARATOR_PATTERN
from fvedge.runtime.errors import InvalidInputError
from fvedge.runtime.gallery import normalize_attribute

_SPREADSHEET_DIGIT_COUNT = 15  # Spreadsheets replace any further digits of a number with zeros.
_TEXT_MARKER = re.compile(r"""'([0-9=+@-].*)|="(.*)\"""")
_ERROR_VALUE = re.compile(r"#(N/A|[A-Z/0]+[!?]|#+)")
_SCIENTIFIC_NOTATION = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]+", re.IGNORECASE)
_DAY_BOUNDARY = re.compile(r"[ T](0?0:00(:00)?(\.0+)?|12:00(:00)? AM|23:59(:59)?)$", re.IGNORECASE)
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


class DateOrder(str, Enum):
    """The order of the day, the month and the year in dates that do not start with a four-digit year."""

    DMY = "dmy"
    MDY = "mdy"


_FORMATS_BY_ORDER = {
    None: ("%d %m %Y", "%m %d %Y"),
    DateOrder.DMY: ("%d %m %Y", "%d %m %y", "%d %b %y"),
    DateOrder.MDY: ("%m %d %Y", "%m %d %y", "%d %b %y"),
}


def parse_cell(attribute: str, cell: str, date_order: DateOrder | None) -> Any:
    """Convert one cell.

    Args:
        attribute: "name", "card", "valid_from", "valid_until", "groups" or "external_id".
        cell: The text, without surrounding whitespace. "none" is the empty value of any attribute but the name.
        date_order: The order in numeric dates. With None, a date that has two readings is an error.

    Returns:
        The value, as `Person` stores it.
    """
    marker = _TEXT_MARKER.fullmatch(cell)
    text = marker[1] or marker[2] if marker else cell
    if _ERROR_VALUE.fullmatch(text) or "\ufffd" in text or _SCIENTIFIC_NOTATION.fullmatch(text):
        raise InvalidInputError(
            f"{attribute} is {text!r}, in which the spreadsheet has lost the value; enter it as text."
        )
    value: Any
    if attribute == "name":
        value = re.sub(r"[ \xa0]+", " ", text)
    elif text.lower() == "none":
        value = () if attribute == "groups" else None
    elif attribute == "groups":
        value = [name for name in GROUP_SEPARATOR_PATTERN.split(text) if name.strip()]
    elif attribute == "card":
        value = _parse_card(text, is_marked_as_text=bool(marker))
    else:
        value = text if attribute == "external_id" else _parse_date(attribute, text, date_order)
    return normalize_attribute(attribute, value)


def _parse_card(text: str, *, is_marked_as_text: bool) -> int:
    if not (match := re.fullmatch(r"0*([0-9]{1,19})([.,]00?)?", text)):
        raise InvalidInputError(f"card must be 1 to 19 digits without separators, got {text[:40]!r}; correct it.")
    if not is_marked_as_text and set(match[1][_SPREADSHEET_DIGIT_COUNT:]) == {"0"}:
        raise InvalidInputError(
            f"card is {text}, which a spreadsheet may have rounded to {_SPREADSHEET_DIGIT_COUNT} digits; "
            "write the exact number with an apostrophe before it."
        )
    return int(match[1])


def _parse_date(attribute: str, text: str, date_order: DateOrder | None) -> date:
    fields = " ".join(re.sub(r"[-/.,]", " ", _DAY_BOUNDARY.sub("", text)).split())
    formats = (*_MONTH_NAME_FORMATS, *_FORMATS_BY_ORDER[date_order])
    readings = _parse_formats(fields, ("%Y %m %d",)) or _parse_formats(fields, formats)
    if len(readings) == 1:
        return readings.pop()
    if not date_order and any(_parse_formats(fields, candidates) for candidates in _FORMATS_BY_ORDER.values()):
        raise InvalidInputError(
            f"{attribute} is {text!r}, which is ambiguous; write it as YYYY-MM-DD, or specify the date order "
            "(--date-order dmy or mdy)."
        )
    expected = f"YYYY-MM-DD or in the order {date_order.value}" if date_order else "YYYY-MM-DD"
    raise InvalidInputError(f"{attribute} must be a date as {expected}, got {text[:40]!r}; correct it.")


def _parse_formats(fields: str, formats: tuple[str, ...]) -> set[date]:
    readings = set()
    for date_format in formats:
        with suppress(ValueError):
            readings.add(datetime.strptime(fields, date_format).date())
    return readings
