"""A CSV file's separator and header, found from its first lines by the name of the field to read."""

import csv
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ppl.errors import BadRowError, PplError, PplWarning
from ppl.inputs.readers.fields import Columns, Fields, folded, quoted

_SEPARATORS = ",;\t|"
_LONGEST_HEADER = 1 << 20
_CONTENT = re.compile(rf'[^\s"{_SEPARATORS}]')
_EXCEL_HINT = re.compile(r'"?sep=."?\s*')
# Up to three words, and no sentence's punctuation.
_COLUMN_NAME = re.compile(r"[\w./-]+( [\w./-]+){0,2}(?<!\.)")


@dataclass(frozen=True)
class Header:
    """A row that may be the header, as one separator splits it."""

    names: list[str]
    separator: str
    # Whether a space follows each separator, as in "id, text".
    padded: bool
    first_line: int
    last_line: int

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def find_header(
    lines: Sequence[str], usual_separator: str, fields: Fields, name: str
) -> tuple[Header, Columns]:
    """From a file's first lines, of which one at least is filled."""
    lines = [line[:_LONGEST_HEADER] for line in lines]
    readings = [_split(lines, separator) for separator in dict.fromkeys(usual_separator + _SEPARATORS)]
    named = _named(readings, fields)
    header = named or _widest(readings)
    try:
        if named:
            _check_is_no_row(header, readings, fields)
        columns = fields.columns(header.names)
        if columns.only:
            _check_is_a_name(header, readings[0])
    except BadRowError as error:
        raise PplError(f"{name}, line {header.first_line}: {error}") from None
    if any(row.last_line < header.first_line for row in readings[0]):
        message = f"{name}: the header is on line {header.first_line}; what stands above it is not scored."
        warnings.warn(message, PplWarning, stacklevel=1)
    return header, columns


def is_filled(line: str) -> bool:
    return bool(_CONTENT.search(line)) and not _EXCEL_HINT.fullmatch(line)


def _split(lines: Sequence[str], separator: str) -> list[Header]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = [], 0
    for cells in reader:
        if any(map(is_filled, lines[line : reader.line_num])):
            _, *later = next(csv.reader([lines[line]], delimiter=separator)) or [""]
            padded = any(later) and all(cell.startswith(" ") for cell in later if cell)
            rows.append(Header(cells, separator, padded, line + 1, reader.line_num))
        line = reader.line_num
    return rows


def _named(readings: list[list[Header]], fields: Fields) -> Header | None:
    """The first row that names the field. What stands above it is a title."""
    wanted = set(map(folded, fields.wanted))
    found = [row for rows in readings for row in rows if wanted.intersection(map(folded, row.names))]
    return min(found, key=lambda row: (row.first_line, -row.width), default=None)


def _check_is_no_row(header: Header, readings: list[list[Header]], fields: Fields) -> None:
    """A row of data can hold the word "text" too. Then what stands above it looks like a table."""
    above_one_column = readings[0][0].names if header.width == 1 and fields.field is None else []
    below_a_name = readings[0][0].last_line < header.first_line and "".join(above_one_column).isidentifier()
    if below_a_name or any(_continues_table(rows, header.first_line) for rows in readings):
        raise BadRowError(
            f"this may be the header, or a row that happens to hold {quoted(fields.wanted[0])}. "
            "Remove what stands above the header, or choose a field with --field."
        )


def _continues_table(rows: list[Header], line: int) -> bool:
    """Whether the row on this line has one as wide above it, with no blank line between."""
    upwards = [row for row in reversed(rows) if row.first_line <= line]
    for below, previous in pairwise(upwards):
        if previous.last_line + 1 != below.first_line:
            break
        row = upwards[0]
        if previous.width >= row.width and len(previous.names) == len(row.names) and previous.width > 1:
            return True
    return False


def _widest(readings: list[list[Header]]) -> Header:
    """With no name to go by: the first row, unless it is a title above a wider table."""
    first = max((rows[0] for rows in readings), key=lambda row: (row.width, len(row.names)))
    for rows in readings:
        table = [row for row in rows if row.width > 1]
        regular = len({len(row.names) for row in table}) == 1 and table == rows[-len(table) :]
        if first.width == 1 and first.names[0] and len(table) > 1 and regular:
            return table[0]
    return first


def _check_is_a_name(header: Header, rows: list[Header]) -> None:
    """Nothing but its looks tells an only column's name from a title or the first document."""
    if header.width > 1 or not header.names[0]:
        return
    name = "".join(header.names).strip()
    below = next((row for row in rows if row.first_line > header.last_line), None)
    titled = below and " " in name and "".join(below.names).strip().isidentifier()
    if titled or not _COLUMN_NAME.fullmatch(name):
        raise BadRowError(
            f"{quoted(name)} may be a title or a document rather than the column's name. Name the column "
            'with --field; if the file has no header, add the line "text" at its top.'
        )
