"""JSON Lines: one row on each line."""

import json
from collections.abc import Iterable, Iterator

from ppl.errors import BadRowError
from ppl.inputs.readers import limits
from ppl.inputs.readers.decoding import BYTE_ORDER_MARK, undecodable
from ppl.inputs.readers.records import Records
from ppl.inputs.rows import Row


def json_lines_rows(
    lines: Iterable[tuple[int, str | None]], name: str, encoding: str, records: Records
) -> Iterator[Row]:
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
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        spread = line.endswith(("[", "{", ","))
        advice = "If rows take several lines, use --format json." if spread else "Give each line one value."
        return Row(BadRowError(f"this is not JSON ({cause}). {advice}"), where)
    except (ValueError, RecursionError):
        return Row(BadRowError("this JSON is nested too deeply, or holds too long a number."), where)
    return records.row(value, where)
