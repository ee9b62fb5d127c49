"""A JSON file's layout, told by how it starts: tools save either under either suffix."""

from collections.abc import Iterator

from ppl.inputs.readers.decoding import BYTE_ORDER_MARK, PIECE_CHARACTERS, bounded_lines, decoded
from ppl.inputs.readers.fields import Fields
from ppl.inputs.readers.files import OpenFile
from ppl.inputs.readers.json_array import JsonItems
from ppl.inputs.readers.json_lines import json_lines_rows
from ppl.inputs.readers.records import Records
from ppl.inputs.rows import Row


def json_rows(file: OpenFile, encoding: str, fields: Fields, format: str) -> Iterator[Row]:
    with decoded(file, encoding) as text:
        line, start = 1, text.readline(PIECE_CHARACTERS).removeprefix(BYTE_ORDER_MARK)
        while start.isspace():
            line, start = line + start.count("\n"), text.readline(PIECE_CHARACTERS)
        if _is_spread(start.strip(), format, fields.chat):
            yield from JsonItems(text, start, line, file.name, encoding).rows(Records(fields))
        else:
            lines = enumerate(bounded_lines(text, start), line)
            yield from json_lines_rows(lines, file.name, encoding, Records(fields))


def _is_spread(start: str, format: str, chat: bool) -> bool:
    if format == "json":
        return start.startswith("[") or start.endswith(("{", "[", ","))
    # A line of JSON Lines may be a list too: of token ids, or of a chat's messages.
    return start == "[" or (start.startswith("[{") and not chat)
