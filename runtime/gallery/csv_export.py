"""CSV export of the event log."""

import csv
import re
import time
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import TextIO

from fvedge.runtime.gallery.event import Event

_TEXT_COLUMNS = ("event", "person", "finger", "reason", "detail")
# These follow `local_time`, so that the released columns keep their positions.
_CHANGE_COLUMNS = ("actor", "old_value", "new_value", "reader", "person_id")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_FORMULA_PREFIXES = "=+-@"
_BYTE_ORDER_MARK = "\ufeff"  # Without it, Excel decodes UTF-8 as a legacy code page.


def write_csv(events: Iterable[Event], file: TextIO) -> None:
    """Write events as CSV, escaped so that a spreadsheet does not parse a name as a formula or a number.

    `time` is ISO 8601 in UTC. `local_time` is in the device's time zone, in a form that spreadsheets parse as a date.

    Args:
        events: The events, one per row.
        file: The output stream. It receives a byte order mark and a header row first.
    """
    writer = csv.writer(file)
    file.write(_BYTE_ORDER_MARK)
    writer.writerow(["time", *_TEXT_COLUMNS, "local_time", *_CHANGE_COLUMNS])
    for event in events:
        row = event.to_json()
        cells = [row["time"], *(_escape_cell(row[column] or "") for column in _TEXT_COLUMNS)]
        cells.append(time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time)))
        writer.writerow([*cells, *(_format_change_cell(row[column]) for column in _CHANGE_COLUMNS)])


def _format_change_cell(value: str | int | None) -> str:
    cell = "" if value is None else str(value)
    return cell if _ISO_DATE.fullmatch(cell) else _escape_cell(cell)


@lru_cache(4096)
def _escape_cell(cell: str) -> str:
    first_character = unicodedata.normalize("NFKC", cell.lstrip())[:1]
    if first_character and (first_character in _FORMULA_PREFIXES or first_character.isdigit()):
        cell = f"'{cell}"
    # In locales whose column delimiter is the semicolon, the text after one starts a new cell.
    for prefix in _FORMULA_PREFIXES:
        cell = cell.replace(f";{prefix}", f";'{prefix}")
    return cell
