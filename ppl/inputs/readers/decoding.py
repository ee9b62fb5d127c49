"""Bytes as text, in lines of bounded length."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ppl.errors import BadRowError, PplError, first_line
from ppl.inputs.readers import limits
from ppl.inputs.readers.files import OpenFile

BYTE_ORDER_MARK = "\ufeff"
PIECE_CHARACTERS = 1 << 16

# Decoding runs ahead of the rows. A byte that fails is left in the text as a lone surrogate, which no
# sound file decodes to, so that the rows before it are kept and its own can be named.
MARK_ERRORS = "ppl.mark"
_FIRST_MARK = 0xDC00
_MARK = re.compile("[\udc00-\udcff]")


def _mark(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return chr(_FIRST_MARK + error.object[error.start]), error.end


codecs.register_error(MARK_ERRORS, _mark)


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise PplError(
            f"--encoding {encoding} is not a text encoding. Use a name such as utf-8, utf-16 or cp1252."
        ) from None


@contextmanager
def decoded(file: OpenFile, encoding: str, *, keep_line_ends: bool = False) -> Iterator[IO[str]]:
    text = io.TextIOWrapper(file.stream, encoding, MARK_ERRORS, newline="" if keep_line_ends else None)
    try:
        yield text
    except UnicodeError as error:
        raise PplError(
            f"{file.name} is not {encoding}: {first_line(error)}. Name its encoding with --encoding."
        ) from error
    finally:
        # The stream is its opener's to close, and standard input stays open.
        if not text.closed:
            text.detach()


def first_undecodable(text: str) -> int | None:
    found = None if text.isascii() else _MARK.search(text)
    return found.start() if found else None


def undecodable(text: str, encoding: str) -> BadRowError | None:
    at = first_undecodable(text)
    if at is None:
        return None
    return BadRowError(
        f"byte 0x{ord(text[at]) - _FIRST_MARK:02X} is not {encoding}. "
        "Name the file's encoding with --encoding, such as cp1252 or utf-16."
    )


def bounded_lines(text: IO[str], start: str = "") -> Iterator[str | None]:
    """Each line with its end, or None for one over the limit. `start` is what was read of the first."""
    # Room for a byte-order mark and a Windows line end.
    room = limits.ROW_CHARACTERS + 3
    line = start if start.endswith("\n") else start + text.readline(room)
    line = line.removeprefix(BYTE_ORDER_MARK)
    while line:
        if len(line) <= limits.ROW_CHARACTERS or len(line.rstrip("\r\n")) <= limits.ROW_CHARACTERS:
            yield line
        else:
            line = line[-1]
            yield None
            while line and not line.endswith(("\n", "\r")):
                line = text.readline(PIECE_CHARACTERS)
        line = text.readline(room)
