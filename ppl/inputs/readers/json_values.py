"""Reads JSON Lines and JSON. Tools save either under either suffix, so the first line decides which it is."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from ppl.errors import BadRowError, PplError, option
from ppl.inputs.chats import holds_messages
from ppl.inputs.documents import Place
from ppl.inputs.fields import list_columns, quote_name
from ppl.inputs.matching import read_objects
from ppl.inputs.readers import limits
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.text import PIECE_CHARACTERS, find_undecodable, open_text, read_lines
from ppl.inputs.rows import Row
from ppl.inputs.shapes import have_a_shape, list_shapes

# Files that were joined end to end have byte-order marks between their values.
_SPACE = " \t\r\n\ufeff"
_NOT_SPACE = re.compile(f"[^{_SPACE}]")
# A number, literal or escape that the buffer's end cuts in two begins at most this far before it.
_LONGEST_TOKEN = 16
_TOO_DEEP = "nested too deeply, or too long a number"
_DECODER = json.JSONDecoder()


def read_json(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    with open_text(file, options.encoding) as text:
        line, start = 1, text.readline(PIECE_CHARACTERS)
        while start.isspace():
            line, start = line + start.count("\n"), text.readline(PIECE_CHARACTERS)
        if _is_json_lines(start.strip(), file.format, options):
            lines = enumerate(read_lines(text, start), line)
            values: Iterator[tuple[Any, Place]] = (
                (_parse_line(each, options.encoding, number == line), Place(file.name, number))
                for number, each in lines
                if each is None or (not each.isspace() and _NOT_SPACE.search(each))
            )
        else:
            values = _Cursor(text, start, line, file.name, options.encoding).values()
        first = list(islice(values, 1))
        is_array = start.lstrip(_SPACE).startswith("[")
        rows = _unpack_table(first[0][0], options) if first and not is_array else None
        if file.format == "json" and not is_array and [value for value, _ in first] == [{}]:
            # A table whose keys are its rows' numbers, and which has no rows.
            rows = []
        first += [] if rows is None else islice(values, 1)
        if rows is not None and len(first) == 1:
            first = [(row, Place(file.name, number, "row")) for number, row in enumerate(rows, 1)]
        yield from read_objects(chain(first, values), options)


def _unpack_table(value: Any, options: ReadOptions) -> list[Any] | None:
    """The rows of an object that is a whole table, as pandas' `to_json` writes one, or {"data": [...]}."""
    if not value or not isinstance(value, dict):
        return None
    parts = list(value.values())
    if is_by_column(value, options):
        return [{name: column[index] for name, column in value.items()} for index in parts[0]]
    if _has_field(value, options):
        return None
    if all(map(str.isdigit, value)):
        return parts
    rows = value.get("data", parts[0] if len(parts) == 1 else None)
    match rows, value.get("columns"):
        case [], _:
            return []
        case [list(), *_], list(names) if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case [dict() as row, *_], _ if holds_messages(row) and not _has_field(row, options):
            # These are the messages of one chat.
            return None
        case [dict() | str() as row, *_], _ if "data" in value or isinstance(row, dict):
            return rows
    return None


def read_item_texts(text: IO[str], name: str, encoding: str) -> tuple[bool, Iterator[str]]:
    """Whether this JSON is an array, and the text of each of its rows."""
    cursor = _Cursor(text, "", 1, name, encoding)
    return cursor.peek() == "[", (cursor.item_text for _ in cursor.values())


def _has_field(value: dict[str, Any], options: ReadOptions) -> bool:
    return have_a_shape(value, list_shapes(options))


def is_by_column(value: dict[str, Any], options: ReadOptions) -> bool:
    parts = list(value.values())
    is_grid = all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts)
    # The one row of a file may hold nothing but the object that a nested field leads into.
    is_nested = "." in (options.field or "") and options.field not in value
    return is_grid and ((_has_field(value, options) and not is_nested) or all(map(str.isdigit, parts[0])))


def _is_json_lines(first: str, format: str, options: ReadOptions) -> bool:
    if format == "json":
        return not (first.startswith("[") or first.endswith(("{", "[", ",")))
    # A row of JSON Lines may be a list too: of token ids, or of a chat's messages, which lack the field to score.
    columns = (
        column for shape in list_shapes(options) for name in shape.names for column in list_columns(name)
    )
    fields = "|".join(map(re.escape, columns))
    array_start = r"\[\s*\{" + (rf'[^{{]*"({fields})"\s*:' if options.chat else "")
    return first not in ("[", "{") and not re.match(array_start, first, re.IGNORECASE)


def _parse_line(line: str | None, encoding: str, is_first: bool) -> Any:
    if line is None:
        return limits.row_too_large_error()
    try:
        return find_undecodable(line, encoding) or _DECODER.decode(line.lstrip(_SPACE).rstrip())
    except json.JSONDecodeError as error:
        advice = "Give each line one value, or remove the line."
        if is_first and line.rstrip().endswith(("[", "{", ",")):
            advice = f"If rows take several lines, use {option('format', 'json')}."
        place = f"{quote_name(error.doc[error.pos : error.pos + 20])}, character {error.pos + 1}"
        return BadRowError(f"this is not JSON ({error.msg.removesuffix(' at')} at {place}). {advice}")
    except (ValueError, RecursionError):
        return BadRowError(f"this JSON is {_TOO_DEEP}.")


class _Cursor:
    """Streams the items of arrays, and values that span lines. `json` parses each; this steps between them.

    ijson cannot do this job: it refuses the NaN that Python writes, gives no line numbers, and its
    C parser turns a lone surrogate into another character.
    """

    def __init__(self, text: IO[str], start: str, line: int, name: str, encoding: str) -> None:
        self._text, self._name, self._encoding = text, name, encoding
        self._buffer, self._at, self._line, self._items = start, 0, line, 0
        # The last value that was given, as it is written.
        self.item_text = ""

    def values(self) -> Iterator[tuple[Any, Place]]:
        while self.peek():
            if not self._take("["):
                yield self._read_value()
            elif not self._take("]"):
                yield self._read_value()
                while self._take(","):
                    if self.peek() == "]":
                        raise self._syntax_error("a comma follows the last item")
                    yield self._read_value()
                if not self._take("]"):
                    raise self._syntax_error(
                        "Expecting ',' or ']'" if self.peek() else "the array is never closed"
                    )

    def _read_value(self) -> tuple[Any, Place]:
        self.peek()
        self._items += 1
        where = Place(self._name, self._line, item=self._items)
        while True:
            cause = value = None
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cause, fault = error.msg.removesuffix(" at").removesuffix(" starting"), error.pos
                end = len(self._buffer) if cause == "Unterminated string" else fault
            except (ValueError, RecursionError):
                raise self._syntax_error(_TOO_DEEP) from None
            if end - self._at > limits.ROW_CHARACTERS:
                raise PplError(f"{where}: {limits.row_too_large_error()} Save a large table as JSON Lines.")
            # Near the buffer's end, the value may only be cut short: read on, and parse it again.
            if end <= len(self._buffer) - _LONGEST_TOKEN or not self._read_more():
                break
        if cause:
            self._move(fault)
            raise self._syntax_error(cause)
        self.item_text = self._buffer[self._at : end]
        value = find_undecodable(self.item_text, self._encoding) or value
        self._move(end)
        return value, where

    def _read_more(self) -> bool:
        # Doubling the buffer keeps the time for a long item linear in its length.
        held = len(self._buffer) - self._at
        more = self._text.read(max(PIECE_CHARACTERS, min(held, limits.ROW_CHARACTERS - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """Skips spaces, and gives the next character, or "" at the file's end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._move(len(self._buffer))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def _move(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _syntax_error(self, cause: str) -> PplError:
        """The error for a broken item. Unlike a broken line, it has no known end, so it cannot be skipped."""
        error = find_undecodable(self._buffer[self._at : self._at + 1], self._encoding)
        message = error or f"this is not JSON ({cause}). Mend it; the rows after it cannot be told apart."
        return PplError(f"{self._name}, line {self._line}: {message}")
