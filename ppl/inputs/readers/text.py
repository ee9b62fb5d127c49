"""Plain text: one document for each file, or for each line."""

import io
from collections.abc import Iterator

from ppl.errors import BadRowError
from ppl.inputs.documents import Place
from ppl.inputs.readers import limits
from ppl.inputs.readers.decoding import PIECE_CHARACTERS, bounded_lines, decoded, undecodable
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.rows import EncodedText, Row

_LONGEST_STRING_BYTES = 1 << 22


def text_rows(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    if not options.lines:
        yield _whole_file(file, options.encoding)
        return
    with decoded(file, options.encoding) as text:
        for number, line in enumerate(bounded_lines(text), 1):
            error = limits.row_too_large() if line is None else undecodable(line, options.encoding)
            yield Row(error or (line or "").removesuffix("\n"), Place(file.name, number))


def _whole_file(file: OpenFile, encoding: str) -> Row:
    whole, line = io.BytesIO(), 1
    try:
        with decoded(file, encoding) as text:
            while piece := text.read(PIECE_CHARACTERS):
                try:
                    whole.write(piece.encode())
                except UnicodeEncodeError as error:
                    line += piece.count("\n", 0, error.start)
                    cause = undecodable(piece, encoding) or BadRowError("a lone surrogate is not text.")
                    return Row(cause, Place(file.name, line), file.name)
                line += piece.count("\n")
                if whole.tell() > limits.TEXT_FILE_BYTES:
                    raise limits.text_file_too_large()
    except BadRowError as error:
        return Row(error, Place(file.name), file.name)
    data = whole.getvalue()
    return Row(
        EncodedText(data) if len(data) > _LONGEST_STRING_BYTES else data.decode(), Place(file.name), file.name
    )
