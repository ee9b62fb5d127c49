"""CSV and TSV."""

import csv
import json
import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any

from ppl.errors import BadRowError, PplError, PplWarning
from ppl.inputs.readers import limits
from ppl.inputs.readers.decoding import BYTE_ORDER_MARK, PIECE_CHARACTERS, bounded_lines, decoded, undecodable
from ppl.inputs.readers.fields import Columns, Fields, quoted
from ppl.inputs.readers.files import OpenFile
from ppl.inputs.readers.header import Header, find_header, is_filled
from ppl.inputs.rows import Row

_HEADER_LINES = 50


def delimited_rows(file: OpenFile, encoding: str, fields: Fields, usual_separator: str) -> Iterator[Row]:
    # The setting is the whole process's, so it is never lowered. Rows are measured here instead.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_CHARACTERS))
    with decoded(file, encoding, keep_line_ends=True) as text:
        lines = bounded_lines(text)
        first_lines = _first_lines(lines, file.name)
        if not any(map(is_filled, first_lines)):
            return
        try:
            header, columns = find_header(first_lines, usual_separator, fields, file.name)
        except PplError:
            _check_decodable(first_lines, encoding, file.name)
            raise
        below = chain(first_lines[header.last_line :], lines)
        yield from _Table(header, columns, file.name, encoding).rows(below)


def _first_lines(lines: Iterator[str | None], name: str) -> list[str]:
    first: list[str] = []
    filled = size = 0
    for line in lines:
        if line is None:
            raise PplError(f"{name}, line {len(first) + 1}: {limits.row_too_large()}")
        first.append(line)
        filled += is_filled(line)
        size += len(line)
        if filled == _HEADER_LINES or (filled and size > PIECE_CHARACTERS):
            break
    return first


def _check_decodable(lines: list[str], encoding: str, name: str) -> None:
    """Where no header is found, the encoding is the likelier cause."""
    for number, line in enumerate(lines, 1):
        if error := undecodable(line, encoding):
            raise PplError(f"{name}, line {number}: {error}") from None


class _Table:
    """The rows below a header."""

    def __init__(self, header: Header, columns: Columns, name: str, encoding: str) -> None:
        self._header, self._columns, self._name, self._encoding = header, columns, name, encoding
        self._places = {column: header.names.index(column) for column in columns.names}
        self._lists = columns.lists
        self._named_cells = max(place for place, column in enumerate(header.names, 1) if column.strip())
        self._first_line = self._last_line = header.last_line
        self._row_size = 0
        self._blank = False

    @property
    def _where(self) -> str:
        return f"{self._name}, line {self._first_line}"

    def rows(self, lines: Iterator[str | None]) -> Iterator[Row]:
        header = self._header
        measured = map(self._measured, lines)
        reader = csv.reader(measured, delimiter=header.separator, skipinitialspace=header.padded, strict=True)
        while True:
            self._first_line, self._row_size = self._last_line + 1, 0
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                yield self._misquoted()
            else:
                if self._is_row(cells):
                    yield self._row(cells)

    def _measured(self, line: str | None) -> str:
        self._last_line += 1
        if line is None or (self._row_size and self._row_size + len(line) > limits.ROW_CHARACTERS):
            # The row's end is not known, so it cannot be skipped.
            raise PplError(f"{self._where}: {limits.row_too_large()} Or close the quote that it leaves open.")
        self._row_size += len(line)
        self._blank = line.isspace()
        return line

    def _misquoted(self) -> Row:
        cause = (
            "a quote opens a cell and does not close it at its end. "
            'Put a cell that holds quotes inside quotes, and double those in it ("").'
        )
        if self._last_line > self._first_line:
            # Skipping would drop every row that an open quote has swallowed, and count them as one.
            raise PplError(
                f"{self._where}: {cause} The quote runs on to line {self._last_line}, "
                "so the rows after it cannot be told apart."
            )
        return Row(BadRowError(cause), self._where)

    def _is_row(self, cells: list[str]) -> bool:
        names = self._header.names
        if len(cells) != len(names):
            return any(cell.strip() for cell in cells)
        if len(names) == 1:
            if self._blank:
                message = f"{self._name}: lines of spaces alone are no rows. Quote any that is a document."
                warnings.warn(message, PplWarning, stacklevel=1)
            # A lone "" is how a table of one column keeps an empty text.
            return not self._blank
        # Files joined end to end repeat their header.
        repeated = cells[1:] == names[1:] and cells[0].strip(BYTE_ORDER_MARK + '"') == names[0]
        return any(cells) and not repeated

    def _row(self, cells: list[str]) -> Row:
        try:
            self._check_width(cells)
            record = {column: self._value(column, cells[place]) for column, place in self._places.items()}
        except BadRowError as error:
            return Row(error, self._where)
        return self._columns.row(record, self._where)

    def _check_width(self, cells: list[str]) -> None:
        expected = len(self._header.names)
        if len(cells) != expected and (len(cells) < self._named_cells or any(cells[self._named_cells :])):
            raise BadRowError(
                f"this row has {len(cells)} cell{'s' * (len(cells) > 1)} and the header has {expected}. "
                f"A cell that holds {quoted(self._header.separator)} or a line break must be inside quotes."
            )

    def _value(self, column: str, cell: str) -> Any:
        if error := undecodable(cell, self._encoding):
            raise error
        if column not in self._lists:
            return cell
        try:
            return json.loads(cell) if cell else None
        except (ValueError, RecursionError):
            raise BadRowError(f"the field {quoted(column)} must hold a list, written as JSON.") from None
