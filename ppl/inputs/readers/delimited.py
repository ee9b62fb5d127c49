"""Reads CSV and TSV. The header is the first row that names the field to score, under any separator."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

from ppl.errors import BadRowError, PplError, option, warn
from ppl.inputs.documents import Place
from ppl.inputs.fields import as_list, quote_name
from ppl.inputs.layout import Layout
from ppl.inputs.matching import find_layout
from ppl.inputs.readers import limits
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.text import BYTE_ORDER_MARK, PIECE_CHARACTERS, find_undecodable, open_text, read_lines
from ppl.inputs.rows import Row
from ppl.inputs.shapes import have_a_shape, list_scored_fields, list_shapes

SEPARATORS = ",;\t|"
_LONGEST_HEADER = 1 << 20
_CONTENT = re.compile(rf'[^\s"{SEPARATORS}]')
_EXCEL_HINT = re.compile(r'"?sep=."?\s*')
# A table's only column is trusted to have a header if the name is made of these words, or has an underscore.
_USUAL_WORD = (
    "(abstract|answer|article|body|caption|code|comment|completion|content|data|description|doc|document|input"
    "|line|message|output|paragraph|passage|post|prompt|query|question|response|review|sentence|story|summary"
    "|text|title|transcript|tweet|utterance)s?"
)
_USUAL_NAME = re.compile(rf"{_USUAL_WORD}([ .-]?{_USUAL_WORD})?\d?|(?=\w*_)\w+|0", re.IGNORECASE)
_HEADER_LINES = 50
# How far to look for a sign that a TSV file quotes its cells.
_ROWS_AHEAD = 200
_AROUND_A_LINE = BYTE_ORDER_MARK + "\r\n"
# A row's cells (None if its quotes are wrong), the lines that it takes, and its place.
Record = tuple[list[str] | None, list[str], Place]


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

    @property
    def is_like_prose(self) -> bool:
        return self.padded and any(" " in name.strip() for name in self.names)


def read_delimited(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    # This limit is shared by the whole process, so it is only ever raised. `_read_records` applies ours.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_CHARACTERS))
    with open_text(file, options.encoding, newline="") as text:
        lines = read_lines(text)
        first_lines = _read_first_lines(lines, file.name)
        if not any(map(_is_filled, first_lines)):
            return
        header, layout = _find_header(first_lines, file, options)
        value = partial(_read_cell, header, layout, options.encoding)
        header_line, *below = ["", *first_lines][header.last_line :]
        records = _read_records(chain(below, lines), header, file.name, options)
        if header.separator == "\t" and options.quotes is None and '"' not in header_line:
            records = _check_quotes(records, len(header.names), options.strict)
        # An Excel that separates cells by semicolons puts no quotes around a comma.
        commas_are_text = (
            header.separator == "," and len(header.names) == 1 and not _has_columns(below, options)
        )
        # In one column, a repeated header looks like any other row.
        header_may_repeat = len(header.names) == 1 and options.strict and options.quotes != "text"
        for cells, row_lines, where in records:
            if cells is None:
                yield Row(_misquoted_error(), where)
            elif header_may_repeat and row_lines[0].strip(_AROUND_A_LINE) == header_line.strip(
                _AROUND_A_LINE
            ):
                yield Row(_repeated_header_error(), where)
            elif _is_row(cells, row_lines, header, file.name):
                if commas_are_text and len(row_lines) == 1 and row_lines[0][0] != options.quote_character:
                    cells = [row_lines[0].rstrip("\r\n")]
                error = _find_width_error(cells, header, options)
                yield Row(error, where) if error else layout.read_row(partial(value, cells), where)


def read_header(file: OpenFile, options: ReadOptions) -> tuple[Header, bool]:
    """The header of a table that has rows, and whether the commas in its unquoted lines are text."""
    with open_text(file, options.encoding, newline="") as text:
        lines = _read_first_lines(read_lines(text), file.name)
    header, _ = _find_header(lines, file, options)
    is_one_column = header.separator == "," and len(header.names) == 1
    return header, is_one_column and not _has_columns(lines[header.last_line :], options)


def _find_header(lines: Sequence[str], file: OpenFile, options: ReadOptions) -> tuple[Header, Layout]:
    """Find the header among a file's first lines, of which at least one is filled."""
    lines = [line[:_LONGEST_HEADER] for line in lines]
    separators = dict.fromkeys(("\t" if file.format == "tsv" else ",") + SEPARATORS)
    # The same lines as each separator splits them, with the format's own separator first.
    readings = [_split(lines, separator, options) for separator in separators]
    shapes = list_shapes(options)
    headless = _name_lettered_columns(readings) if options.choices else None
    named = (
        [headless]
        if headless
        else [
            row
            for rows in readings
            for row in rows
            if have_a_shape(row.names, shapes) and not _is_a_text(row, rows, file.format)
        ]
    )
    header = (
        min(named, key=lambda row: (row.first_line, -row.width))
        if named
        else _pick_widest(readings, file.format)
    )
    try:
        if named and not headless:
            _check_is_not_data(header, readings, options)
        layout = find_layout(header.names, options)
        if layout.guessed:
            _check_is_a_name(header, readings[0], options.strict)
    except BadRowError as error:
        # If some byte did not decode, the encoding is the likelier cause.
        faults = ((number, find_undecodable(line, options.encoding)) for number, line in enumerate(lines, 1))
        number, cause = next((fault for fault in faults if fault[1]), (header.first_line, error))
        raise PplError(f"{file.name}, line {number}: {cause}") from None
    if any(row.last_line < header.first_line for row in readings[0]):
        warn(f"{file.name}: the header is on line {header.first_line}; what stands above it is not scored.")
    return header, layout


def _name_lettered_columns(readings: list[list[Header]]) -> Header | None:
    """The header that MMLU's own files lack. Each row has a question, four choices, and a letter."""
    letters = ["A", "B", "C", "D"]
    for rows in readings:
        cells = [[cell.strip().upper() for cell in row.names] for row in rows]
        fits = [len(own) > 5 and own[5] in letters and not any(own[6:]) for own in cells]
        if fits and fits[0] and 2 * sum(fits) >= len(fits) and cells[0][2:6] != letters:
            above = rows[0].first_line - 1
            return Header(["question", *letters, "answer"], rows[0].separator, rows[0].padded, above, above)
    return None


def _is_filled(line: str) -> bool:
    return bool(_CONTENT.search(line)) and not _EXCEL_HINT.fullmatch(line)


def _split(lines: Sequence[str], separator: str, options: ReadOptions) -> list[Header]:
    split = partial(csv.reader, delimiter=separator, quotechar=options.quote_character)
    reader = split(lines, skipinitialspace=True)
    rows, line = [], 0
    for cells in reader:
        if any(map(_is_filled, lines[line : reader.line_num])):
            _, *later = next(split([lines[line]])) or [""]
            padded = any(later) and all(cell.startswith(" ") for cell in later if cell)
            rows.append(Header(cells, separator, padded, line + 1, reader.line_num))
        line = reader.line_num
    return rows


def _is_a_text(row: Header, rows: list[Header], format: str) -> bool:
    """Whether a row below the first is a sentence that its commas split, as "Call, text, or write" is."""
    if row is rows[0] or not row.padded:
        return False
    return not _heads_a_table(row, rows) or (row.is_like_prose and format == "tsv" and row.separator != "\t")


def _heads_a_table(header: Header, rows: list[Header]) -> bool:
    widths = [len(row.names) for row in rows if row.first_line > header.last_line]
    return 2 * sum(width >= header.width for width in widths) >= max(len(widths), 1)


def _check_is_not_data(header: Header, readings: list[list[Header]], options: ReadOptions) -> None:
    """Refuse a header that may be a row holding the word "text", since the lines above look like a table."""
    top = readings[0][0]
    may_be_a_text = False
    if options.field is None and top.last_line < header.first_line:
        is_below_a_name = "".join(top.names).isidentifier()
        own = next(rows for rows in readings if header in rows)
        if header.width == 1:
            may_be_a_text = is_below_a_name
        elif options.strict and top.width == 1:
            may_be_a_text = header.is_like_prose or (is_below_a_name and not _heads_a_table(header, own))
    if may_be_a_text or any(_continues_table(rows, header.first_line) for rows in readings):
        raise BadRowError(
            f"this may be the header, or a row that happens to hold {quote_name(list_scored_fields(options)[0])}. "
            f"If it is the header, remove the lines above it. If not, name the field to score with {option('field')}."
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


def _pick_widest(readings: list[list[Header]], format: str) -> Header:
    """The header when no row names the field: the first row, unless that is a title above a wider table."""
    first = max((rows[0] for rows in readings), key=lambda row: (row.width, len(row.names)))
    for rows in readings:
        table = [row for row in rows if row.width > 1]
        regular = len({len(row.names) for row in table}) == 1 and table == rows[-len(table) :]
        is_below_title = first.width == 1 and first.names[0] and len(table) > 1 and regular
        if is_below_title and not (
            any(map(_is_sentence, table[0].names)) or _is_a_text(table[0], rows, format)
        ):
            return table[0]
    return first


def _is_sentence(cell: str) -> bool:
    return cell.endswith((".", "!", "?")) or len(cell.split()) > 4


def _check_is_a_name(header: Header, rows: list[Header], strict: bool) -> None:
    """Refuse the first row of a table of one column if it could be a title or the first document."""
    if header.width > 1 or not header.names[0]:
        return
    name = "".join(header.names).strip()
    below = next((row for row in rows if row.first_line > header.last_line), None)
    titled = below and " " in name and "".join(below.names).strip().isidentifier()
    if _USUAL_NAME.fullmatch(name) and not titled:
        return
    if strict or not name.isidentifier():
        raise BadRowError(
            f"{quote_name(name)} may be a title or a document rather than the column's name. If it is the name, "
            f'give it with {option("field")}. If the file has no header, add the line "text" at its top.'
        )


def _has_columns(lines: list[str], options: ReadOptions) -> bool:
    """Whether the commas in these lines separate cells: each row has as many, and no space follows one."""
    rows = [cells for cells in csv.reader(lines, quotechar=options.quote_character) if cells]
    widths = {len(cells) for cells in rows}
    return widths != {1} and len(widths) == 1 and not any(c.startswith(" ") for row in rows for c in row[1:])


def _check_quotes(records: Iterator[Record], width: int, strict: bool) -> Iterator[Record]:
    """Pass on a TSV file's records, and stop where it matters and is unknown whether quotes enclose cells."""
    advice = (
        f"Use {option('quotes', 'text')} if quotes are part of the text, or else {option('quotes', 'parse')}."
    )
    for record in records:
        cells, lines, where = record
        if cells and (unparsed := _split_unquoted(lines)) != [cells]:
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


def _split_unquoted(lines: list[str]) -> list[list[str]]:
    """The rows that these lines of TSV would be if quotes were part of the text."""
    return [line.rstrip("\r\n").split("\t") for line in lines if line.strip("\r\n")]


def _shows_quoting(record: Record, width: int) -> bool:
    """Whether only a program that quotes its cells writes such a row."""
    cells, lines, _ = record
    if not cells or (unparsed := _split_unquoted(lines)) == [cells]:
        return False
    return any(len(row) != width for row in unparsed) or any('""' in line for line in lines)


def _read_first_lines(lines: Iterator[str | None], name: str) -> list[str]:
    """The lines in which the header is looked for."""
    first: list[str] = []
    filled = size = 0
    for line in lines:
        if line is None:
            raise PplError(f"{name}, line {len(first) + 1}: {limits.row_too_large_error()}")
        first.append(line)
        filled, size = filled + _is_filled(line), size + len(line)
        if filled == _HEADER_LINES or (filled and size > PIECE_CHARACTERS):
            break
    return first


def _read_records(
    lines: Iterator[str | None], header: Header, name: str, options: ReadOptions
) -> Iterator[Record]:
    row_lines: list[str]
    size: int

    def kept(line: str | None) -> str:
        nonlocal size
        size += len(line or "")
        if line is None or (row_lines and size > limits.ROW_CHARACTERS):
            # The row's end is not known, so it cannot be skipped.
            raise PplError(f"{where}: {limits.row_too_large_error()} Or close the quote that it leaves open.")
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
                    f"{where}: {_misquoted_error()} The quote runs on to line "
                    f"{header.last_line + reader.line_num}, so the rows after it cannot be told apart."
                ) from None
        yield cells, row_lines, where if len(row_lines) == 1 else where._replace(height=len(row_lines))


def _misquoted_error() -> BadRowError:
    return BadRowError(
        "a quote opens a cell and does not close it at its end. If this file does not quote its cells, use "
        f"{option('quotes', 'text')}. If it does, put such a cell inside quotes and double those in it."
    )


def _repeated_header_error() -> BadRowError:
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
            warn(f"{name}: lines of spaces alone are blank lines, and no rows.")
        return not blank
    # Files that were joined end to end repeat their header, byte-order mark included.
    return any(cells) and not (cells[1:] == header.names[1:] and cells[0].strip('\ufeff"') == header.names[0])


def _find_width_error(cells: list[str], header: Header, options: ReadOptions) -> BadRowError | None:
    """The error for a row of the wrong width. Empty cells after the last named column may be missing or extra."""
    if len(cells) == len(header.names):
        return None
    named = max(place for place, column in enumerate(header.names, 1) if column.strip())
    if len(cells) >= named and not any(cells[named:]):
        return None
    return BadRowError(
        f"this row has {len(cells)} cell{'s' * (len(cells) > 1)} and the header has {len(header.names)}. "
        f"A cell that holds {quote_name(header.separator)} or a line break must be inside quotes"
        + ("." if options.quote_character else f", and needs {option('quotes', 'parse')}.")
    )


def _read_cell(header: Header, layout: Layout, encoding: str, cells: list[str], column: str) -> Any:
    cell = cells[header.names.index(column)]
    if error := find_undecodable(cell, encoding):
        raise error
    if column not in layout.lists:
        return cell
    if isinstance(value := as_list(cell or None), str):
        raise BadRowError(f"the field {quote_name(column)} must hold a list, written as JSON.")
    return value
