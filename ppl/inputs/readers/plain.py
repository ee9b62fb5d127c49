"""Text files: one document each, or one for each line."""

from collections.abc import Iterator

from ppl.inputs.readers import limits
from ppl.inputs.readers.decoding import (
    BYTE_ORDER_MARK,
    PIECE_CHARACTERS,
    bounded_lines,
    decoded,
    first_undecodable,
    undecodable,
)
from ppl.inputs.readers.files import OpenFile
from ppl.inputs.rows import Row


def text_rows(file: OpenFile, encoding: str) -> Iterator[Row]:
    yield _whole_file(file, encoding)


def line_rows(file: OpenFile, encoding: str) -> Iterator[Row]:
    with decoded(file, encoding) as text:
        for number, line in enumerate(bounded_lines(text), 1):
            where = f"{file.name}, line {number}"
            if line is None:
                yield Row(limits.row_too_large(), where)
            else:
                yield Row(undecodable(line, encoding) or line.removesuffix("\n"), where)


def _whole_file(file: OpenFile, encoding: str) -> Row:
    pieces: list[str] = []
    size = 0
    with decoded(file, encoding) as text:
        while piece := text.read(PIECE_CHARACTERS):
            if error := undecodable(piece, encoding):
                before = [*pieces, piece[: first_undecodable(piece)]]
                line = 1 + sum(part.count("\n") for part in before)
                return Row(error, f"{file.name}, line {line}", file.name)
            size += len(piece.encode())
            if size > limits.TEXT_FILE_BYTES:
                return Row(limits.text_file_too_large(), file.name, file.name)
            pieces.append(piece if pieces else piece.removeprefix(BYTE_ORDER_MARK))
    return Row("".join(pieces), file.name, file.name)
