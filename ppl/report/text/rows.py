"""Writers of row-by-row results: the words of `words`, and the items of `choose`."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, BinaryIO

from ppl.errors import PplError
from ppl.report.characters import escape_formula, make_printable
from ppl.report.outputs import OutputFile, is_stream, open_standard_output
from ppl.results.choices import ItemScore
from ppl.results.tokens import WordScore
from ppl.storage.overwriting import Inputs

_COLUMNS = {
    "document": "int64",
    "id": "string",
    "word": "string",
    "start": "int64",
    "end": "int64",
    "logprob": "float64",
    "bits": "float64",
    "tokens": "int64",
}
_get_cells = attrgetter(*_COLUMNS)
_GROUP_ROWS = 1 << 16
_HEADER_BYTES = 1 << 10

_ITEM_FIELDS = ItemScore(0, (0.0, 0.0), (1, 1), 0).to_dict().keys()
_LONGEST_LINE = 1 << 24


def prepare_word_writer(path: Path | None, inputs: Inputs) -> Callable[[Iterable[WordScore]], None]:
    """A function that writes words to this file, or to standard output. A bad path is refused at once."""
    if path is None:
        return _print
    write = _FORMATS.get(path.suffix.lower(), _FORMATS[".tsv"] if is_stream(path) else None)
    if write is None:
        raise PplError(
            f'"{path}" is not the name of a table. Name a file that ends in .tsv, .csv or .parquet.'
        )
    return partial(_save, OutputFile(path, "the words", "-o", _holds_words, inputs), write)


def _save(output: OutputFile, write: Callable[[BinaryIO, Iterable[Any]], None], rows: Iterable[Any]) -> None:
    rows = iter(rows)
    first = list(islice(rows, 1))
    with output.open(is_empty=not first) as file:
        write(file, chain(first, rows))


def _holds_words(path: Path) -> bool:
    """Whether the table has exactly our columns. One to which the user has added a column is theirs."""
    with path.open("rb") as file:
        start = file.readline(_HEADER_BYTES)
        if not start.startswith(b"PAR1"):
            return re.split("[,\t]", start.decode(errors="replace").rstrip("\r\n")) == list(_COLUMNS)
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            return pq.read_schema(file).names == list(_COLUMNS)
        except (pa.ArrowException, OSError):
            return False


def _print(words: Iterable[WordScore]) -> None:
    with open_standard_output() as console:
        _write_rows(console.file, "\t", words)


def _write_rows(file: IO[str], delimiter: str, words: Iterable[WordScore]) -> None:
    shown = make_printable if file.isatty() else str

    def format_cell(value: object) -> object:
        if isinstance(value, str):
            return shown(escape_formula(value))
        return f"{value:.7g}" if isinstance(value, float) else value

    # Lines end in "\n". The writer keeps its own "\r\n", or it would not quote a cell that holds "\r".
    lines = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
    writer = csv.writer(lines, delimiter=delimiter)
    writer.writerow(_COLUMNS)
    writer.writerows(map(format_cell, _get_cells(word)) for word in words)


def _write_delimited(delimiter: str, file: BinaryIO, words: Iterable[WordScore]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        _write_rows(text, delimiter, words)
    finally:
        text.detach()


def _write_parquet(file: BinaryIO, words: Iterable[WordScore]) -> None:
    # Imported late, since pyarrow would slow `ppl --help`.
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = map(_get_cells, words)
    with pq.ParquetWriter(file, pa.schema(_COLUMNS)) as writer:
        while group := list(islice(rows, _GROUP_ROWS)):
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=writer.schema))


_FORMATS: dict[str, Callable[[BinaryIO, Iterable[WordScore]], None]] = {
    ".tsv": partial(_write_delimited, "\t"),
    ".csv": partial(_write_delimited, ","),
    ".parquet": _write_parquet,
}


def prepare_item_writer(path: Path, inputs: Inputs) -> Callable[[Iterable[ItemScore]], None]:
    """A function that writes items to this file. A bad path is refused at once."""
    if path.suffix.lower() != ".jsonl" and not is_stream(path):
        raise PplError(f'"{path}" is not the name of a JSON Lines file. Give -o one that ends in .jsonl.')
    return partial(_save, OutputFile(path, "the items", "-o", _holds_items, inputs), _write_items)


def _write_items(file: BinaryIO, items: Iterable[ItemScore]) -> None:
    file.writelines(json.dumps(item.to_dict()).encode() + b"\n" for item in items)


def _holds_items(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            first = json.loads(file.readline(_LONGEST_LINE))
        except ValueError:
            return False
    return isinstance(first, dict) and first.keys() == _ITEM_FIELDS
