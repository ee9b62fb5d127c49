"""CSV and TSV: the rows below the header."""

import csv
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from ppl.errors import BadRowError, PplError, option, warn
from ppl.inputs.documents import Place
from ppl.inputs.readers import limits
from ppl.inputs.readers.decoding import BYTE_ORDER_MARK, PIECE_CHARACTERS, bounded_lines, decoded, undecodable
from ppl.inputs.readers.fields import quoted
from ppl.inputs.readers.header import Header, find_header, is_filled
from ppl.inputs.readers.layout import Layout
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.values import as_list
from ppl.inputs.rows import Row

_HEADER_LINES = 50
# How far to look for a sign that a TSV file quotes its cells.
_ROWS_AHEAD = 200
_AROUND_A_LINE = BYTE_ORDER_MARK + "\r\n"
# A row's cells (None if its quotes are wrong), the lines that it takes, and its place.
Record = tuple[list[str] | None, list[str], Place]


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
        header_line, *below = first_lines[header.last_line - 1 :]
        records = _records(chain(below, lines), header, file.name, options)
        if header.separator == "\t" and options.quotes is None and '"' not in header_line:
            records = _with_quotes_checked(records, len(header.names), options.strict)
        # An Excel that separates cells by semicolons puts no quotes around a comma.
        commas_are_text = (
            header.separator == "," and len(header.names) == 1 and not _has_columns(below, options)
        )
        # In one column, a repeated header looks like any other row.
        header_may_repeat = len(header.names) == 1 and options.strict and options.quotes != "text"
        for cells, row_lines, where in records:
            if cells is None:
                yield Row(_misquoted(), where)
            elif header_may_repeat and row_lines[0].strip(_AROUND_A_LINE) == header_line.strip(
                _AROUND_A_LINE
            ):
                yield Row(_repeated_header(), where)
            elif _is_row(cells, row_lines, header, file.name):
                if commas_are_text and len(row_lines) == 1 and row_lines[0][0] != options.quote_character:
                    cells = [row_lines[0].rstrip("\r\n")]
                error = _wrong_width(cells, header, options)
                yield Row(error, where) if error else layout.row(partial(value, cells), where)


def _has_columns(lines: list[str], options: ReadOptions) -> bool:
    """Whether the commas in these lines separate cells: each row has as many, and no space follows one."""
    rows = [cells for cells in csv.reader(lines, quotechar=options.quote_character) if cells]
    widths = {len(cells) for cells in rows}
    return widths != {1} and len(widths) == 1 and not any(c.startswith(" ") for row in rows for c in row[1:])


def _with_quotes_checked(records: Iterator[Record], width: int, strict: bool) -> Iterator[Record]:
    """Some programs quote the cells of a TSV file and others do not. Stops where that matters and is unknown."""
    advice = (
        f"Use {option('quotes', 'text')} if quotes are part of the text, or else {option('quotes', 'parse')}."
    )
    for record in records:
        cells, lines, where = record
        if cells and (unparsed := _unparsed(lines)) != [cells]:
            if len(unparsed) > 1 and width > 1 and all(len(row) == width for row in unparsed):
                raise PplError(f"{where}: a quote would merge {len(lines)} complete rows into one. {advice}")
            if _shows_quoting(record, width):
                yield from chain([record], records)
                return
            # Excel also quotes a cell that holds a comma.
            has_comma = len(lines) == 1 and any("," in cell for cell in set(cells) - set(unparsed[0]))
            if strict and not has_comma:
                ahead = list(islice(records, _ROWS_AHEAD))
                if not any(_shows_quoting(later, width) for later in ahead):
                    raise PplError(f"{where}: these quotes may enclose a cell, or be part of it. {advice}")
                yield from chain([record], ahead, records)
                return
        yield record


def _unparsed(lines: list[str]) -> list[list[str]]:
    """The rows that these lines of TSV would be if quotes were part of the text."""
    return [line.rstrip("\r\n").split("\t") for line in lines if line.strip("\r\n")]


def _shows_quoting(record: Record, width: int) -> bool:
    """Whether only a program that quotes its cells writes such a row."""
    cells, lines, _ = record
    if not cells or (unparsed := _unparsed(lines)) == [cells]:
        return False
    return any(len(row) != width for row in unparsed) or any('""' in line for line in lines)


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
    lines: Iterator[str | None], header: Header, name: str, options: ReadOptions
) -> Iterator[Record]:
    row_lines: list[str]
    size: int

    def kept(line: str | None) -> str:
        nonlocal size
        size += len(line or "")
        if line is None or (row_lines and size > limits.ROW_CHARACTERS):
            # The row's end is not known, so it cannot be skipped.
            raise PplError(f"{where}: {limits.row_too_large()} Or close the quote that it leaves open.")
        row_lines.append(line)
        return line

    dialect: dict[str, Any] = {"delimiter": header.separator, "quotechar": options.quote_character}
    reader = csv.reader(map(kept, lines), skipinitialspace=header.padded, strict=True, **dialect)
    while True:
        row_lines, size, where = [], 0, Place(name, header.last_line + reader.line_num + 1)
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
            if len(row_lines) > 1:
                # Skipping would drop every row that the open quote has swallowed, and count them as one.
                raise PplError(
                    f"{where}: {_misquoted()} The quote runs on to line "
                    f"{header.last_line + reader.line_num}, so the rows after it cannot be told apart."
                ) from None
        yield cells, row_lines, where if len(row_lines) == 1 else where._replace(height=len(row_lines))


def _misquoted() -> BadRowError:
    return BadRowError(
        "a quote opens a cell and does not close it at its end. If this file does not quote its cells, use "
        f"{option('quotes', 'text')}. If it does, put such a cell inside quotes and double those in it."
    )


def _repeated_header() -> BadRowError:
    return BadRowError(
        f"this may be the header again, or a text. If it is the header, use {option('skip_bad_rows', True)}. "
        "If it is a text, put it in quotes, and the header in none."
    )


def _is_row(cells: list[str], row_lines: list[str], header: Header, name: str) -> bool:
    """Whether these cells are data, and not a blank line or a repeated header."""
    if len(cells) != len(header.names):
        return any(cell.strip() for cell in cells)
    if len(cells) == 1:
        # A table of one column writes an empty text as "", so only a line without quotes is blank.
        if blank := row_lines[-1].isspace():
            message = f"{name}: lines of spaces alone are blank lines, and no rows."
            warn(message)
        return not blank
    # Files that were joined end to end repeat their header, byte-order mark included.
    return any(cells) and not (cells[1:] == header.names[1:] and cells[0].strip('\ufeff"') == header.names[0])


def _wrong_width(cells: list[str], header: Header, options: ReadOptions) -> BadRowError | None:
    """Empty cells after the last named column may be missing or extra."""
    if len(cells) == len(header.names):
        return None
    named = max(place for place, column in enumerate(header.names, 1) if column.strip())
    if len(cells) >= named and not any(cells[named:]):
        return None
    return BadRowError(
        f"this row has {len(cells)} cell{'s' * (len(cells) > 1)} and the header has {len(header.names)}. "
        f"A cell that holds {quoted(header.separator)} or a line break must be inside quotes"
        + ("." if options.quote_character else f", and needs {option('quotes', 'parse')}.")
    )


def _value(header: Header, layout: Layout, encoding: str, cells: list[str], column: str) -> Any:
    cell = cells[header.names.index(column)]
    if error := undecodable(cell, encoding):
        raise error
    if column not in layout.lists:
        return cell
    if isinstance(value := as_list(cell or None), str):
        raise BadRowError(f"the field {quoted(column)} must hold a list, written as JSON.")
    return value
