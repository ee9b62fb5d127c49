"""JSON Lines: one row on each line."""

import json
from collections.abc import Iterable, Iterator

from ppl.errors import BadRowError
from ppl.text.readers import limits
from ppl.text.readers.decoding import BYTE_ORDER_MARK, bounded_lines, decoded, undecodable
from ppl.text.readers.fields import Fields
from ppl.text.readers.files import OpenFile
from ppl.text.readers.records import Records
from ppl.text.rows import Row


def json_lines_rows(file: OpenFile, encoding: str, fields: Fields) -> Iterator[Row]:
    with decoded(file, encoding) as text:
        yield from rows_of_lines(enumerate(bounded_lines(text), 1), file.name, encoding, fields)


def rows_of_lines(
    lines: Iterable[tuple[int, str | None]], name: str, encoding: str, fields: Fields
) -> Iterator[Row]:
    records = Records(fields)
    for number, line in lines:
        where = f"{name}, line {number}"
        if line is None:
            yield Row(limits.row_too_large(), where)
        elif error := undecodable(line, encoding):
            yield Row(error, where)
        # Files joined end to end keep their marks.
        elif line := line.removeprefix(BYTE_ORDER_MARK).rstrip():
            yield _row(line, where, records)


def _row(line: str, where: str, records: Records) -> Row:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        spread = line.endswith(("[", "{", ","))
        advice = "If this is an array, or a row takes several lines, use --format json." if spread else ""
        return Row(BadRowError(f"{not_json(error)} {advice}".rstrip()), where)
    return records.row(value, where)


def not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
    return "this JSON is nested too deeply, or holds too long a number."
