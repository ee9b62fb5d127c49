"""Copies rows of a JSON object that holds a whole table. Values stay text, since parsing would round numbers."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ppl.errors import BadRowError
from ppl.inputs.readers.fields import quoted
from ppl.inputs.readers.json_values import table_with_rows
from ppl.inputs.readers.options import ReadOptions

_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


def kept_table(text: str, kept: Sequence[bool], options: ReadOptions) -> str:
    table = {name: _split(part) for name, part in _split(text.strip(" \t\r\n\ufeff")).items()}
    smaller = table_with_rows(table, kept, options)
    rows = table.get("data")
    if isinstance(rows, list):
        if len(table.get("index", rows)) != len(rows):
            # These are not the rows' labels, as they are in a table from pandas.
            smaller["index"] = table["index"]
        for name, part in smaller.items():
            if isinstance(part, list) and len(part) == len(rows) > sum(kept) and name != "columns":
                raise BadRowError(
                    f'{quoted(name)} has as many entries as "data", so it may or may not belong to the rows. '
                    "Move its entries into the rows or remove it, and filter again with the same run."
                )
    return _join(smaller) + "\n"


def _split(text: str) -> Any:
    """An array or an object, with the text of each value in the value's place. Anything else stays text."""
    if text[0] not in "[{":
        return text
    parts = list(_parts(text))
    return parts if text[0] == "[" else dict(zip(map(json.loads, parts[::2]), parts[1::2], strict=True))


def _parts(text: str) -> Iterator[str]:
    end = 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text) - 1:
        _, end = _DECODER.raw_decode(text, gap.end())
        yield text[gap.end() : end]


def _join(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_join(part)}" for key, part in value.items()) + "}"
    return "[" + ", ".join(value) + "]" if isinstance(value, list) else value
