"""JSON that is not one row to a line: an array, or indented objects, read an item at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from ppl.errors import PplError
from ppl.inputs.readers import limits
from ppl.inputs.readers.decoding import PIECE_CHARACTERS, undecodable
from ppl.inputs.readers.records import Records
from ppl.inputs.rows import Row

_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
# The parser may stumble this close to a cut that splits a number, a literal or an escape.
_LONGEST_TOKEN = 16


class JsonItems:
    """A cursor that steps over an array's brackets and commas, and leaves each item to `json`."""

    def __init__(self, text: IO[str], start: str, line: int, name: str, encoding: str) -> None:
        self._text, self._name, self._encoding = text, name, encoding
        self._buffer, self._at, self._line = start, 0, line
        self._items = 0
        self._decoder = json.JSONDecoder()

    def rows(self, records: Records) -> Iterator[Row]:
        while self._peek():
            if self._take("["):
                yield from self._array(records)
            else:
                yield self._row(records)

    def _array(self, records: Records) -> Iterator[Row]:
        if self._take("]"):
            return
        yield self._row(records)
        while self._take(","):
            if self._peek() == "]":
                raise self._broken("a comma follows the last item")
            yield self._row(records)
        if not self._take("]"):
            raise self._broken("Expecting ',' or ']'" if self._peek() else "the array is never closed")

    def _row(self, records: Records) -> Row:
        self._peek()
        self._items += 1
        where = f"{self._name}, line {self._line}, item {self._items}"
        value, end = self._parse(where)
        error = undecodable(self._buffer[self._at : end], self._encoding)
        self._move(end)
        return Row(error, where) if error else records.row(value, where)

    def _parse(self, where: str) -> tuple[Any, int]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated string") or self._near_end(error.pos)
                if cut and len(self._buffer) - self._at > limits.ROW_CHARACTERS + _LONGEST_TOKEN:
                    break
                if not (cut and self._read_more()):
                    self._move(error.pos)
                    raise self._broken(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except (ValueError, RecursionError):
                raise self._broken("nested too deeply, or too long a number") from None
            else:
                if end - self._at > limits.ROW_CHARACTERS:
                    break
                if not (self._near_end(end) and self._read_more()):
                    return value, end
        raise PplError(f"{where}: {limits.row_too_large()}")

    def _near_end(self, position: int) -> bool:
        return position > len(self._buffer) - _LONGEST_TOKEN

    def _read_more(self) -> bool:
        # Doubling keeps the work on a long item linear.
        held = len(self._buffer) - self._at
        more = self._text.read(max(PIECE_CHARACTERS, min(held, limits.ROW_CHARACTERS - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is no space, or none at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._move(len(self._buffer))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _move(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _broken(self, cause: str) -> PplError:
        """Unlike a line, a broken item has no known end, so it cannot be skipped."""
        error = undecodable(self._buffer[self._at : self._at + 1], self._encoding)
        message = error or f"this is not JSON ({cause}). Mend it; the rows after it cannot be told apart."
        return PplError(f"{self._name}, line {self._line}: {message}")
