"""A CSV file's separator and header, found from its first lines by the name of the field to read."""

import csv
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ppl.errors import BadRowError, PplError, PplWarning
from ppl.text.readers.fields import Columns, Fields, folded, quoted

_SEPARATORS = ",;\t|"
# Up to three words, and no sentence's punctuation.
_COLUMN_NAME = re.compile(r"[\w./-]+( [\w./-]+){0,2}(?<!\.)")


@dataclass(frozen=True)
class Header:
    """A row that may be the header, as one separator splits it."""

    names: list[str]
    separator: str
    first_line: int
    last_line: int

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def padded(self) -> bool:
        """Whether a space follows each separator, as in "id, text"."""
        return self.width > 1 and all(name.startswith(" ") for name in self.names[1:] if name)


def find_header(
    lines: Sequence[str], usual_separator: str, fields: Fields, name: str
) -> tuple[Header, Columns] | None:
    """None for a file with nothing in it."""
    readings = [_split(lines, separator) for separator in dict.fromkeys(usual_separator + _SEPARATORS)]
    if not any(readings) or not all(readings):
        return None
    header = _named(readings, fields, name) or _widest(readings)
    try:
        columns = fields.columns(header.names)
        if columns.only:
            _check_is_a_name(header, readings[0])
    except BadRowError as error:
        raise PplError(f"{name}, line {header.first_line}: {error}") from None
    return header, columns


def _split(lines: Sequence[str], separator: str) -> list[Header]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=False)
    rows, line = [], 0
    with suppress(csv.Error):
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append(Header(cells, separator, line + 1, reader.line_num))
            line = reader.line_num
    return rows


def _named(readings: list[list[Header]], fields: Fields, name: str) -> Header | None:
    """The first row that names the field. What stands above it is a title."""
    wanted = set(map(folded, fields.wanted))
    found = [
        (row, rows[:index])
        for rows in readings
        for index, row in enumerate(rows)
        if wanted.intersection(map(folded, row.names))
    ]
    if not found:
        return None
    header, above = min(found, key=lambda pair: (pair[0].first_line, -pair[0].width))
    if not above:
        return header
    previous = above[-1]
    if previous.last_line + 1 == header.first_line and previous.width >= header.width > 1:
        raise PplError(
            f"{name}, line {header.first_line}: this may be the header, or a row that happens to hold "
            f"{quoted(fields.wanted[0])}, since the line above is as wide. "
            "Remove what stands above the header, or choose a field with --field."
        )
    message = f"{name}: the header is on line {header.first_line}; what stands above it is not scored."
    warnings.warn(message, PplWarning, stacklevel=1)
    return header


def _widest(readings: list[list[Header]]) -> Header:
    """With no name to go by: the first row, unless it is a title above a wider table."""
    first = max((rows[0] for rows in readings), key=lambda row: row.width)
    for rows in readings:
        table = [row for row in rows if row.width > 1]
        regular = len({len(row.names) for row in table}) == 1 and table == rows[-len(table) :]
        if first.width == 1 and len(table) > 1 and regular:
            return table[0]
    return first


def _check_is_a_name(header: Header, rows: list[Header]) -> None:
    """Nothing but its looks tells an only column's name from a title or the first document."""
    if header.width > 1:
        return
    name = "".join(header.names).strip()
    below = next((row for row in rows if row.first_line > header.last_line), None)
    titled = below and " " in name and "".join(below.names).strip().isidentifier()
    if titled or not _COLUMN_NAME.fullmatch(name):
        raise BadRowError(
            f"{quoted(name)} may be a title or a document rather than the column's name. Name the column "
            'with --field; if the file has no header, add the line "text" at its top.'
        )
