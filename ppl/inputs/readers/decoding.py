"""Turns a file's bytes into text, and into lines of bounded length."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ppl.errors import BadRowError, first_line, option
from ppl.inputs.readers import limits
from ppl.inputs.readers.opening import OpenFile

BYTE_ORDER_MARK = "\ufeff"
PIECE_CHARACTERS = 1 << 16
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


@contextmanager
def decoded(file: OpenFile, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    """A byte that does not decode stays in the text as a surrogate, so that it spoils only its own row."""
    errors = "surrogatepass" if is_wide(encoding) else "surrogateescape"
    text = io.TextIOWrapper(file.stream, encoding, errors, newline)
    try:
        # Most codecs keep a byte-order mark as the text's first character.
        if file.stream.peek(4)[:4].decode(encoding, "replace").startswith(BYTE_ORDER_MARK):
            text.read(1)
        yield text
    except UnicodeError as error:
        raise BadRowError(
            f"this is not {encoding} ({first_line(error)}). Name its encoding with {option('encoding')}; "
            "UTF-16 without a byte-order mark is utf-16-le or utf-16-be."
        ) from None
    finally:
        # Whoever opened the stream closes it, and standard input must stay open.
        if not text.closed:
            text.detach()


def is_wide(encoding: str) -> bool:
    """Whether even an ASCII character takes several bytes."""
    return codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))


def undecodable(text: str, encoding: str) -> BadRowError | None:
    """The error for the first byte of `text` that did not decode, if there is one."""
    if text.isascii() or not (found := _ESCAPED_BYTE.search(text)):
        return None
    return BadRowError(
        f"byte 0x{ord(found[0]) & 0xFF:02X} is not {encoding}. "
        f"Name the file's encoding with {option('encoding')}, such as cp1252. "
        f"If the rest of the file is {encoding}, mend this byte instead."
    )


def bounded_lines(text: IO[str], start: str = "") -> Iterator[str | None]:
    """Each line with its end, or None for one over the limit. `start` is what was already read of the first."""
    room = limits.ROW_CHARACTERS + len("\r\n")
    line = start if start.endswith("\n") else start + text.readline(room)
    while line:
        if len(line) <= limits.ROW_CHARACTERS or len(line.rstrip("\r\n")) <= limits.ROW_CHARACTERS:
            yield line
        else:
            line = line[-1]
            yield None
            while line and not line.endswith(("\n", "\r")):
                line = text.readline(PIECE_CHARACTERS)
        line = text.readline(room)
