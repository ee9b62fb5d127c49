"""Finds a table's header and separator: the first row that names the field to score, however it is split."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from ppl.errors import BadRowError, PplError, option, warn
from ppl.inputs.readers.decoding import undecodable
from ppl.inputs.readers.fields import folded, quoted
from ppl.inputs.readers.layout import Layout, find_layout
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions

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


def find_header(lines: Sequence[str], file: OpenFile, options: ReadOptions) -> tuple[Header, Layout]:
    """`lines` are the file's first lines, and at least one of them is filled."""
    lines = [line[:_LONGEST_HEADER] for line in lines]
    separators = dict.fromkeys(("\t" if file.format == "tsv" else ",") + SEPARATORS)
    # The same lines as each separator splits them, with the format's own separator first.
    readings = [_split(lines, separator, options) for separator in separators]
    wanted = set(map(folded, options.document_fields))
    named = [
        row
        for rows in readings
        for row in rows
        if wanted.intersection(map(folded, row.names)) and not _is_a_text(row, rows, file.format)
    ]
    header = (
        min(named, key=lambda row: (row.first_line, -row.width)) if named else _widest(readings, file.format)
    )
    try:
        if named:
            _check_is_not_data(header, readings, options)
        layout = find_layout(header.names, options)
        if layout.guessed:
            _check_is_a_name(header, readings[0], options.strict)
    except BadRowError as error:
        # If some byte did not decode, the encoding is the likelier cause.
        faults = ((number, undecodable(line, options.encoding)) for number, line in enumerate(lines, 1))
        number, cause = next((fault for fault in faults if fault[1]), (header.first_line, error))
        raise PplError(f"{file.name}, line {number}: {cause}") from None
    if any(row.last_line < header.first_line for row in readings[0]):
        message = (
            f"{file.name}: the header is on line {header.first_line}; what stands above it is not scored."
        )
        warn(message)
    return header, layout


def is_filled(line: str) -> bool:
    return bool(_CONTENT.search(line)) and not _EXCEL_HINT.fullmatch(line)


def _split(lines: Sequence[str], separator: str, options: ReadOptions) -> list[Header]:
    split = partial(csv.reader, delimiter=separator, quotechar=options.quote_character)
    reader = split(lines, skipinitialspace=True)
    rows, line = [], 0
    for cells in reader:
        if any(map(is_filled, lines[line : reader.line_num])):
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
    """A row of data can hold the word "text" too. It shows in that the lines above it look like a table."""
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
            f"this may be the header, or a row that happens to hold {quoted(options.document_fields[0])}. "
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


def _widest(readings: list[list[Header]], format: str) -> Header:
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
    """In a table of one column, the first row could also be a title or the first document."""
    if header.width > 1 or not header.names[0]:
        return
    name = "".join(header.names).strip()
    below = next((row for row in rows if row.first_line > header.last_line), None)
    titled = below and " " in name and "".join(below.names).strip().isidentifier()
    if _USUAL_NAME.fullmatch(name) and not titled:
        return
    if strict or not name.isidentifier():
        raise BadRowError(
            f"{quoted(name)} may be a title or a document rather than the column's name. If it is the name, give it "
            f'with {option("field")}. If the file has no header, add the line "text" at its top.'
        )
