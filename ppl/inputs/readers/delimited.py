"""CSV and TSV: the rows below the header."""

import csv
import json
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from ppl.errors import BadRowError, PplError, PplWarning
from ppl.inputs.readers import limits
from ppl.inputs.readers.decoding import PIECE_CHARACTERS, bounded_lines, decoded, undecodable
from ppl.inputs.readers.header import Header, find_header, is_filled
from ppl.inputs.readers.layout import Layout, quoted
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.rows import Row

_HEADER_LINES = 50


def delimited_rows(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    # This limit is shared by the whole process, so it is only ever raised. `_records` applies ours.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_CHARACTERS))
    with decoded(file, options.encoding, newline="") as text:
        lines = bounded_lines(text)
        first_lines = _first_lines(lines, file.name)
        if not any(map(is_filled, first_lines)):
            return
        header, layout = find_header(first_lines, file, options)
        value = partial(_value, header, layout, options.encoding)
        below = chain(first_lines[header.last_line :], lines)
        for cells, raw, where in _records(below, header, file.name):
            if cells is None:
                yield _misquoted(where)
            elif _is_row(cells, raw, header, file.name):
                error = _wrong_width(cells, header)
                yield Row(error, where) if error else layout.row(partial(value, cells), where)


def _first_lines(lines: Iterator[str | None], name: str) -> list[str]:
    """The lines in which the header is looked for."""
    first: list[str] = []
    filled = size = 0
    for line in lines:
        if line is None:
            raise PplError(f"{name}, line {len(first) + 1}: {limits.row_too_large()}")
        first.append(line)
        filled, size = filled + is_filled(line), size + len(line)
        if filled == _HEADER_LINES or (filled and size > PIECE_CHARACTERS):
            break
    return first


def _records(
    lines: Iterator[str | None], header: Header, name: str
) -> Iterator[tuple[list[str] | None, list[str], str]]:
    """Each row's cells (None if its quotes are wrong), the lines that it takes, and its place."""

    def kept(line: str | None) -> str:
        nonlocal size
        size += len(line or "")
        if line is None or (raw and size > limits.ROW_CHARACTERS):
            # The row's end is not known, so it cannot be skipped.
            raise PplError(f"{where}: {limits.row_too_large()} Or close the quote that it leaves open.")
        raw.append(line)
        return line

    reader = csv.reader(
        map(kept, lines), delimiter=header.separator, skipinitialspace=header.padded, strict=True
    )
    while True:
        raw: list[str] = []
        size, where = 0, f"{name}, line {header.last_line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
            if len(raw) > 1:
                # Skipping would drop every row that the open quote has swallowed, and count them as one.
                raise PplError(
                    f"{where}: {_misquoted(where).content} The quote runs on to line "
                    f"{header.last_line + reader.line_num}, so the rows after it cannot be told apart."
                ) from None
        yield cells, raw, where


def _misquoted(where: str) -> Row:
    cause = (
        "a quote opens a cell and does not close it at its end. "
        'Put a cell that holds quotes inside quotes, and double those in it ("").'
    )
    return Row(BadRowError(cause), where)


def _is_row(cells: list[str], raw: list[str], header: Header, name: str) -> bool:
    """Whether these cells are data, and not a blank line or a repeated header."""
    if len(cells) != len(header.names):
        return any(cell.strip() for cell in cells)
    if len(cells) == 1:
        # A table of one column writes an empty text as "", so only a line without quotes is blank.
        if blank := raw[-1].isspace():
            message = f"{name}: lines of spaces alone are no rows. Quote any that is a document."
            warnings.warn(message, PplWarning, stacklevel=1)
        return not blank
    # Files that were joined end to end repeat their header, byte-order mark included.
    return any(cells) and not (cells[1:] == header.names[1:] and cells[0].strip('\ufeff"') == header.names[0])


def _wrong_width(cells: list[str], header: Header) -> BadRowError | None:
    """Empty cells after the last named column may be missing or extra."""
    if len(cells) == len(header.names):
        return None
    named = max(place for place, column in enumerate(header.names, 1) if column.strip())
    if len(cells) >= named and not any(cells[named:]):
        return None
    return BadRowError(
        f"this row has {len(cells)} cell{'s' * (len(cells) > 1)} and the header has {len(header.names)}. "
        f"A cell that holds {quoted(header.separator)} or a line break must be inside quotes."
    )


def _value(header: Header, layout: Layout, encoding: str, cells: list[str], column: str) -> Any:
    cell = cells[header.names.index(column)]
    if error := undecodable(cell, encoding):
        raise error
    if column not in layout.lists:
        return cell
    try:
        return json.loads(cell) if cell else None
    except (ValueError, RecursionError):
        raise BadRowError(f"the field {quoted(column)} must hold a list, written as JSON.") from None
