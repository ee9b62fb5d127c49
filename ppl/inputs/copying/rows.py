"""Writes some of a file's rows to another file, in the same format, encoding and compression."""

import codecs
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice
from typing import IO, Any

import numpy as np

from ppl.errors import BadRowError
from ppl.inputs.copying.fields import NewFields, no_fields_error
from ppl.inputs.copying.parquet import copy_parquet, has_row_labels
from ppl.inputs.documents import Place
from ppl.inputs.fields import quote_name
from ppl.inputs.readers.delimited import read_header
from ppl.inputs.readers.json_values import is_by_column, read_item_texts
from ppl.inputs.readers.opening import InputFile, OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.text import BYTE_ORDER_MARK, PIECE_CHARACTERS, is_wide, open_text

_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class FileRows:
    """Where the reader found each row of one file."""

    file: InputFile
    # The place of any one row, which shows how the file is laid out. None if it has no rows.
    sample: Place | None
    # The line on which each row begins, and how many lines it takes.
    lines: np.ndarray
    heights: np.ndarray


def any_has_row_labels(files: Iterable[InputFile]) -> bool:
    """Tell whether any file has pandas row labels. Then all store theirs, since a first shard has 0, 1, 2, …"""
    for file in files:
        if file.format == "parquet":
            with file.open() as source:
                if has_row_labels(source):
                    return True
    return False


def copy_rows(
    rows: FileRows,
    kept: np.ndarray,
    options: ReadOptions,
    target: IO[bytes],
    store_labels: bool,
    added: NewFields | None = None,
) -> None:
    """Write the rows that `kept` flags to `target`. Any rows of the file after `rows` are left out."""
    sample, format = rows.sample, rows.file.format
    with rows.file.open() as source, ExitStack() as stack:
        if source.compression:
            target = stack.enter_context(source.compression(target, "wb"))
            # zstd writes no frame until it is given something, and a file without one cannot be read.
            target.write(b"")
        if format == "parquet":
            copy_parquet(source, kept, target, store_labels, added)
        elif format == "text" and added:
            raise no_fields_error()
        elif sample is None or sample.line is None:
            shutil.copyfileobj(source.stream, target)
        else:
            codec = _copy_mark(source, options.encoding, target)
            if sample.item is not None:
                pieces = _filter_items(source, kept, codec, added)
            elif sample.counts == "row":
                pieces = _filter_json_table(source, kept.tolist(), codec, options, added)
            else:
                # Each byte is a character in Latin-1, so every byte comes back as it was. So it does from UTF-8.
                codec = codec if is_wide(codec) or (added and codec == "utf-8") else "latin-1"
                pieces = _filter_lines(source, rows, kept, codec, options, added)
            if format == "text":
                pieces = _keep_empty_lines(pieces)
            errors = "surrogatepass" if is_wide(codec) else "surrogateescape"
            while some := list(islice(pieces, 256)):
                target.write("".join(some).encode(codec, errors))


def _copy_mark(source: OpenFile, encoding: str, target: IO[bytes]) -> str:
    """Moves past a byte-order mark, and gives the codec of what follows."""
    # UTF-32 comes before UTF-16, since its mark begins with that of UTF-16.
    for codec in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        mark = BYTE_ORDER_MARK.encode(codec)
        if source.stream.peek(4).startswith(mark):
            target.write(source.stream.read(len(mark)))
            return codec
    return codecs.lookup(encoding).name.removesuffix("-sig")


def _filter_lines(
    source: OpenFile,
    rows: FileRows,
    kept: np.ndarray,
    codec: str,
    options: ReadOptions,
    added: NewFields | None,
) -> Iterator[str]:
    spans = zip(rows.lines[kept].data, rows.heights[kept].data, strict=True)
    above = int(rows.lines[0]) - 1
    with open_text(source, codec, newline="") as text:
        if source.format not in ("csv", "tsv"):
            lines = _take_lines(text, spans)
            yield from added.add_to_objects(lines) if added else lines
        elif added is None:
            # A table keeps its header, and any title above that.
            yield from _take_lines(text, chain([(1, above)], spans))
        else:
            with rows.file.open() as again:
                header, commas_are_text = read_header(again, options)
            top = [(1, header.last_line), (header.last_line + 1, above - header.last_line)]
            lines = _take_lines(text, chain(top, spans))
            yield from added.add_to_table(lines, header, options.quote_character, commas_are_text)


def _take_lines(text: IO[str], spans: Iterable[tuple[int, int]]) -> Iterator[str]:
    """The text of each span, which is a first line and a count of lines. No other line is ever held whole."""
    read = partial(text.readline, PIECE_CHARACTERS)
    line, piece = 1, read()
    for first, count in spans:
        taken = []
        while piece and line < first + count:
            if line >= first:
                taken.append(piece)
            last, piece = piece[-1], read()
            # The limit on a piece may fall between a carriage return and its line feed.
            line += last == "\n" or (last == "\r" and piece != "\n")
        yield "".join(taken)


def _keep_empty_lines(lines: Iterator[str]) -> Iterator[str]:
    """Protect an empty line after a lone carriage return, which would take its line feed for its own end."""
    previous = ""
    for line in lines:
        yield "\r\n" if line == "\n" and previous.endswith("\r") else line
        previous = line


def _filter_items(source: OpenFile, kept: np.ndarray, codec: str, added: NewFields | None) -> Iterator[str]:
    """Copy the kept items of a JSON array, or of a series of values, each as it was written."""
    with open_text(source, codec, newline="") as text:
        is_array, items = read_item_texts(text, source.name, codec)
        items = added.add_to_objects(compress(items, kept)) if added else compress(items, kept)
        if not is_array:
            yield from (item + "\n" for item in items)
            return
        yield "["
        for number, item in enumerate(items):
            yield (",\n" if number else "\n") + item
        yield "\n]\n"


def _filter_json_table(
    source: OpenFile, kept: Sequence[bool], codec: str, options: ReadOptions, added: NewFields | None
) -> Iterator[str]:
    """Copy a JSON object that holds a whole table. Values stay text, since parsing would round numbers."""
    with open_text(source, codec) as stream:
        text = stream.read()
    table = {name: _split(part) for name, part in _split(text.strip(" \t\r\n\ufeff")).items()}
    smaller = _keep_rows(table, kept, options)
    rows = table.get("data")
    if isinstance(rows, list):
        if len(table.get("index", rows)) != len(rows):
            # These are not the rows' labels, as they are in a table from pandas.
            smaller["index"] = table["index"]
        for name, part in smaller.items():
            if isinstance(part, list) and len(part) == len(rows) > sum(kept) and name != "columns":
                raise BadRowError(
                    f'{quote_name(name)} has as many entries as "data", so it may or may not belong to the rows. '
                    "Move its entries into the rows or remove it, and filter again with the same run."
                )
    yield _join(_add_fields(smaller, table, options, added) if added else smaller) + "\n"


def _split(text: str) -> Any:
    """Split a JSON array or object into the texts of its values. Anything else stays text."""
    if text[0] not in "[{":
        return text
    parts = list(_split_values(text))
    return parts if text[0] == "[" else dict(zip(map(json.loads, parts[::2]), parts[1::2], strict=True))


def _split_values(text: str) -> Iterator[str]:
    end = 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text) - 1:
        _, end = _DECODER.raw_decode(text, gap.end())
        yield text[gap.end() : end]


def _join(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_join(part)}" for key, part in value.items()) + "}"
    return "[" + ", ".join(value) + "]" if isinstance(value, list) else value


def _keep_rows(table: dict[str, Any], kept: Sequence[bool], options: ReadOptions) -> dict[str, Any]:
    """An object that is a whole table, with only some of its rows."""
    first = next(iter(table.values()))
    if is_by_column(table, options):
        return {name: {key: column[key] for key in compress(first, kept)} for name, column in table.items()}
    if all(map(str.isdigit, table)):
        return dict(compress(table.items(), kept))
    # pandas may keep the rows' labels beside them.
    by_row = [name for name in table if name in ("data", "index") or len(table) == 1]
    return table | {name: list(compress(table[name], kept)) for name in by_row if type(table[name]) is list}


def _add_fields(
    table: dict[str, Any], original: dict[str, Any], options: ReadOptions, added: NewFields
) -> dict[str, Any]:
    """Add fields to what `_keep_rows` has left of the `original` table."""
    if is_by_column(original, options):
        added.check_names(table)
        rows = dict(zip(next(iter(table.values())), added.spell(), strict=True))
        return table | {
            name: {key: row[at] for key, row in rows.items()} for at, name in enumerate(added.columns)
        }
    if all(map(str.isdigit, original)):
        return dict(zip(table, added.add_to_objects(map(_join, table.values())), strict=True))
    name = "data" if "data" in table else next(iter(table))
    if isinstance(names := table.get("columns"), list) and all(row[0] == "[" for row in original[name]):
        added.check_names(str(json.loads(each)) for each in names)
        cells = ([*_split(row), *["null"] * len(names)][: len(names)] for row in table[name])
        extended = [_join(row + values) for row, values in zip(cells, added.spell(), strict=True)]
        return table | {"columns": [*names, *map(json.dumps, added.columns)], name: extended}
    table = table | {name: list(added.add_to_objects(table[name]))}
    schema = table.get("schema")
    if isinstance(schema, dict) and isinstance(fields := _split(schema.get("fields", "null")), list):
        # pandas reads only the fields that its table schema lists.
        types = {
            name: "number" if column.dtype.kind == "f" else "integer"
            for name, column in added.columns.items()
        }
        fields += [json.dumps({"name": name, "type": type}) for name, type in types.items()]
        table["schema"] = schema | {"fields": fields}
    return table
