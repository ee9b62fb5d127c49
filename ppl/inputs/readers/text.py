"""Plain text: one document for each file, or for each line."""

from collections.abc import Iterator

from ppl.errors import BadRowError
from ppl.inputs.readers import limits
from ppl.inputs.readers.decoding import PIECE_CHARACTERS, bounded_lines, decoded, undecodable
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.rows import Row


def text_rows(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    if not options.lines:
        yield _whole_file(file, options.encoding)
        return
    with decoded(file, options.encoding) as text:
        for number, line in enumerate(bounded_lines(text), 1):
            error = limits.row_too_large() if line is None else undecodable(line, options.encoding)
            yield Row(error or (line or "").removesuffix("\n"), f"{file.name}, line {number}")


def _whole_file(file: OpenFile, encoding: str) -> Row:
    whole = bytearray()
    try:
        with decoded(file, encoding) as text:
            while piece := text.read(PIECE_CHARACTERS):
                try:
                    whole += piece.encode()
                except UnicodeEncodeError as error:
                    line = 1 + whole.count(b"\n") + piece.count("\n", 0, error.start)
                    cause = undecodable(piece, encoding) or BadRowError("a lone surrogate is not text.")
                    return Row(cause, f"{file.name}, line {line}", file.name)
                if len(whole) > limits.TEXT_FILE_BYTES:
                    raise limits.text_file_too_large()
    except BadRowError as error:
        return Row(error, file.name, file.name)
    return Row(whole.decode(), file.name, file.name)
