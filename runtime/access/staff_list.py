"""Parsing of a staff list: a CSV file with a header row, and one person in each further row."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from fvedge.runtime.access.staff_cells import DateOrder, parse_cell
from fvedge.runtime.errors import InvalidInputError

MAX_STAFF_LIST_BYTES = 4 * 2**20
MAX_PERSON_COUNT = 20_000
MAX_COLUMN_COUNT = 1024

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROW_COUNT = 20
_SUMMARY_LABEL = re.compile(r"((grand |sub-?)?totals?|sum|count)(:.*|[ 0-9]*)", re.IGNORECASE)
_HEADINGS_BY_COLUMN = {  # in lowercase, without spaces or punctuation
    "name": "name fullname person",
    "first_name": "firstname givenname forename",
    "last_name": "lastname familyname surname",
    "card": "card cardnumber cardno badge badgenumber",
    "valid_from": "validfrom from firstday startdate",
    "valid_until": "validuntil validto until lastday enddate expires expirydate",
    "groups": "groups group accessgroups accessgroup",
    "external_id": "externalid employeeid employeenumber staffid staffnumber",
}
_COLUMNS_BY_HEADING = {heading: column for column, text in _HEADINGS_BY_COLUMN.items() for heading in text.split()}


@dataclass
class StaffList:
    """The contents of a staff list.

    Attributes:
        rows: The attributes that each valid row sets, by line number. Every row has "name".
        errors: The error of each other row, by line number.
        ignored_columns: The headings of the columns that are not imported.
    """

    rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    ignored_columns: list[str] = field(default_factory=list)


def parse_staff_list(
    content: bytes, *, date_order: DateOrder | None = None, ignore_other_columns: bool = False
) -> StaffList:
    """Parse a staff list. Rows above the header, and empty rows, are skipped.

    Args:
        content: CSV in UTF-8, delimited by commas, semicolons, tabs or vertical bars.
        date_order: The order in dates such as 01/02/2027. With None, a date that has two readings is an error.
        ignore_other_columns: Accept unknown columns. By default they are an error, because one may be a misspelled
            restriction, such as the last day of access.

    Returns:
        The rows and their errors, for `import_staff_list`.

    Raises:
        InvalidInputError: The file is too large, is not CSV in UTF-8, or has no valid header.
    """
    if len(content) > MAX_STAFF_LIST_BYTES:
        raise InvalidInputError(f"A staff list must be at most {MAX_STAFF_LIST_BYTES // 2**20} MB; split it.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError("The staff list is not UTF-8 text; save it as 'CSV UTF-8'.") from error
    delimiter, header_line_number, headings = _find_header(text)
    if len(headings) > MAX_COLUMN_COUNT:
        raise InvalidInputError(f"A staff list must have at most {MAX_COLUMN_COUNT} columns, got {len(headings)}.")
    columns, staff_list = list(map(_find_column, headings)), StaffList()
    staff_list.ignored_columns = [heading for heading in headings if heading and not _find_column(heading)]
    if staff_list.ignored_columns and not ignore_other_columns:
        raise InvalidInputError(
            f"Line {header_line_number}: unknown columns {', '.join(map(repr, staff_list.ignored_columns[:10]))}; "
            "the columns are name, card, valid from, valid until, groups and external id. Rename them, or ignore other "
            "columns (--ignore-other-columns)."
        )
    if duplicate := next((column for column in columns if column and columns.count(column) > 1), None):
        raise InvalidInputError(f"Line {header_line_number}: two columns are {duplicate}; delete one.")
    for line_number, cells in _read_rows(text, delimiter):
        if line_number <= header_line_number or not any(cells) or cells == headings:
            continue
        if len(staff_list.rows) + len(staff_list.errors) == MAX_PERSON_COUNT:
            raise InvalidInputError(f"A staff list must have at most {MAX_PERSON_COUNT:,} people; split it.")
        try:
            _check_cell_count(headings, cells, ignore_other_columns)
            texts = {column: cell for column, cell in zip(columns, cells, strict=False) if column}
            staff_list.rows[line_number] = _parse_row(texts, date_order)
        except InvalidInputError as error:
            staff_list.errors[line_number] = str(error)
    return staff_list


def _read_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and its stripped cells."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, [cell.strip() for cell in cells]
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InvalidInputError(f"Line {line_number}: invalid CSV ({error}); check its quotation marks.") from error


def _find_column(heading: str) -> str | None:
    return _COLUMNS_BY_HEADING.get(re.sub(r"[\W_]", "", heading.lower()))


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, the line number and the cells of the first row that has the most known headings."""
    candidates = []
    for delimiter in _DELIMITERS:
        with suppress(InvalidInputError):  # Quoted cells are malformed under a wrong delimiter.
            for line_number, cells in islice(_read_rows(text, delimiter), _HEADER_SEARCH_ROW_COUNT):
                columns = set(map(_find_column, cells[:MAX_COLUMN_COUNT])) - {None}
                if "name" in columns or columns >= {"first_name", "last_name"}:
                    candidates.append((len(columns), -line_number, delimiter, cells))
    if not candidates:
        raise InvalidInputError(
            f"The first {_HEADER_SEARCH_ROW_COUNT} rows have no header with the column 'name', or 'first name' and "
            "'last name'; add one, and save the list as 'CSV UTF-8'."
        )
    _, negated_line_number, delimiter, cells = max(candidates, key=lambda candidate: candidate[:2])
    return delimiter, -negated_line_number, cells


def _check_cell_count(headings: list[str], cells: list[str], ignore_other_columns: bool) -> None:
    """Reject a row whose cells may have shifted, or that is a note instead of a person."""
    if any(cells[len(headings) :]) or len(cells) == 1 < len(list(filter(None, headings))):
        raise InvalidInputError(f"expected {len(headings)} cells, got {len(cells)}; correct or delete the row.")
    if not ignore_other_columns and any(cell and not heading for heading, cell in zip(headings, cells, strict=False)):
        raise InvalidInputError("a cell has no heading; add one, or ignore other columns (--ignore-other-columns).")


def _parse_row(texts: dict[str, str], date_order: DateOrder | None) -> dict[str, Any]:
    """An empty cell never extends access: it sets no attribute, except that it clears the groups."""
    first_name, last_name = texts.pop("first_name", ""), texts.pop("last_name", "")
    if not texts.setdefault("name", f"{first_name} {last_name}".strip()):
        raise InvalidInputError("the name is empty; enter it, or delete the row.")
    if _SUMMARY_LABEL.fullmatch(texts["name"]):
        raise InvalidInputError(f"the name is {texts['name']!r}, which labels a summary; delete the row.")
    return {
        attribute: parse_cell(attribute, text, date_order)
        for attribute, text in texts.items()
        if text or attribute == "groups"
    }
