"""Decodes a file into lines of bounded length, and reads plain text: one document for each file or each line."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ppl.errors import BadRowError, first_line, option
from ppl.inputs.documents import Place
from ppl.inputs.readers import limits
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.rows import EncodedText, Row

BYTE_ORDER_MARK = "\ufeff"
PIECE_CHARACTERS = 1 << 16
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_LONGEST_STRING_BYTES = 1 << 22


@contextmanager
def open_text(file: OpenFile, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    """Decode a file. A byte that does not decode stays as a surrogate, so that it spoils only its own row."""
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


def find_undecodable(text: str, encoding: str) -> BadRowError | None:
    """The error for the first byte of `text` that did not decode, if there is one."""
    if text.isascii() or not (found := _ESCAPED_BYTE.search(text)):
        return None
    return BadRowError(
        f"byte 0x{ord(found[0]) & 0xFF:02X} is not {encoding}. "
        f"Name the file's encoding with {option('encoding')}, such as cp1252. "
        f"If the rest of the file is {encoding}, mend this byte instead."
    )


def read_lines(text: IO[str], start: str = "") -> Iterator[str | None]:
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


def read_text(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    if not options.lines:
        yield _read_whole_file(file, options.encoding)
        return
    with open_text(file, options.encoding) as text:
        for number, line in enumerate(read_lines(text), 1):
            error = limits.row_too_large_error() if line is None else find_undecodable(line, options.encoding)
            yield Row(error or (line or "").removesuffix("\n"), Place(file.name, number), kind="text")


def _read_whole_file(file: OpenFile, encoding: str) -> Row:
    whole, line = io.BytesIO(), 1
    try:
        with open_text(file, encoding) as text:
            while piece := text.read(PIECE_CHARACTERS):
                try:
                    whole.write(piece.encode())
                except UnicodeEncodeError as error:
                    line += piece.count("\n", 0, error.start)
                    cause = find_undecodable(piece, encoding) or BadRowError("a lone surrogate is not text.")
                    return Row(cause, Place(file.name, line), file.name)
                line += piece.count("\n")
                if whole.tell() > limits.TEXT_FILE_BYTES:
                    raise limits.text_file_too_large_error()
    except BadRowError as error:
        return Row(error, Place(file.name), file.name)
    data = whole.getvalue()
    content = EncodedText(data) if len(data) > _LONGEST_STRING_BYTES else data.decode()
    return Row(content, Place(file.name), file.name, kind="text")
