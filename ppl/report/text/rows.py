"""Writers of row-by-row results: the words of `words`, and the items of `choose`."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice, starmap
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, BinaryIO

from ppl.errors import PplError
from ppl.inputs.rows import Source
from ppl.inputs.word_rows import list_joined_columns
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
_SCORES = ("logprob", "bits", "tokens")
_get_cells = attrgetter(*_COLUMNS)
_GROUP_ROWS = 1 << 16
_HEADER_BYTES = 1 << 16
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")

_ITEM_FIELDS = ItemScore(0, (0.0, 0.0), (1, 1), 0).to_dict().keys()
_LONGEST_LINE = 1 << 24


def prepare_word_writer(path: Path | None, source: Source) -> Callable[[Iterable[WordScore]], None]:
    """A function that writes words to this file, or to standard output. A bad path is refused at once."""
    if path is None:
        return _print
    write = _FORMATS.get(path.suffix.lower(), _FORMATS[".tsv"] if is_stream(path) else None)
    if write is None:
        raise PplError(
            f'"{path}" is not the name of a table. Name a file that ends in .tsv, .csv or .parquet.'
        )
    is_earlier = partial(_holds_words, source)
    return partial(_save, OutputFile(path, "the words", "-o", is_earlier, source.local_files), write)


def _save(output: OutputFile, write: Callable[[BinaryIO, Iterable[Any]], None], rows: Iterable[Any]) -> None:
    rows = iter(rows)
    first = list(islice(rows, 1))
    with output.open(is_empty=not first) as file:
        write(file, chain(first, rows))


def _holds_words(source: Source, path: Path) -> bool:
    """Whether the table has exactly the columns that we would write. One with a further column is the user's."""
    found = _read_columns(path)
    if found == list(_COLUMNS):
        return True
    own = list_joined_columns(source)
    return bool(own) and found in (
        _add_score_columns(own),
        list(map(escape_formula, _add_score_columns(own))),
    )


def _read_columns(path: Path) -> list[str]:
    with path.open("rb") as file:
        start = file.readline(_HEADER_BYTES)
        if not start.startswith(b"PAR1"):
            line = start.decode(errors="replace").partition("\r")[0]
            return next(csv.reader([line], delimiter="\t" if "\t" in line else ","), [])
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            return list(pq.read_schema(file).names)
        except (pa.ArrowException, OSError):
            return []


def _add_score_columns(own: Iterable[str]) -> list[str]:
    """A table's own columns, and then ours. Ours get a number if it has the scores of an earlier run."""
    own = list(own)
    endings = chain([""], (f"_{number}" for number in count(2)))
    ending = next(it for it in endings if not any(name + it in own for name in _SCORES))
    return [*own, *(name + ending for name in _SCORES)]


def _tabulate(words: Iterable[WordScore]) -> tuple[list[str] | None, Iterator[Sequence[Any]]]:
    """The columns of a table that was read with `join_by`, or None for the usual ones, and the rows."""
    words = iter(words)
    first = list(islice(words, 1))
    if not first or first[0].row is None:
        return None, map(_get_cells, chain(first, words))
    # In JSON, a column may first appear in the last row.
    held = [*first, *words]
    own = dict.fromkeys(name for word in held for name in word.row or ())

    def list_cells(word: WordScore) -> list[Any]:
        scores = (None, None) if math.isnan(word.logprob) else (word.logprob, word.bits)
        return [*map((word.row or {}).get, own), *scores, word.tokens]

    return _add_score_columns(own), map(list_cells, held)


def _print(words: Iterable[WordScore]) -> None:
    with open_standard_output() as console:
        _write_rows(console.file, "\t", words)


def _write_rows(file: IO[str], delimiter: str, words: Iterable[WordScore]) -> None:
    shown = make_printable if file.isatty() else str
    columns, rows = _tabulate(words)
    own = len(columns) - len(_SCORES) if columns else 0

    def format_cell(at: int, value: object) -> object:
        if at < own and isinstance(value, list | dict):
            value = _as_json(value)
        if isinstance(value, str):
            # A table's own negative numbers are no formulas.
            return shown(value if at < own and _NUMBER.fullmatch(value) else escape_formula(value))
        return f"{value:.7g}" if isinstance(value, float) and at >= own else value

    # Lines end in "\n". The writer keeps its own "\r\n", or it would not quote a cell that holds "\r".
    lines = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
    writer = csv.writer(lines, delimiter=delimiter)
    writer.writerows(starmap(format_cell, enumerate(row)) for row in chain([list(columns or _COLUMNS)], rows))


def _as_json(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)


def _write_delimited(delimiter: str, file: BinaryIO, words: Iterable[WordScore]) -> None:
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    try:
        _write_rows(text, delimiter, words)
    finally:
        text.detach()


def _write_parquet(file: BinaryIO, words: Iterable[WordScore]) -> None:
    # Imported late, since pyarrow would slow `ppl --help`.
    import pyarrow as pa
    import pyarrow.parquet as pq

    def make_array(values: Sequence[Any]) -> Any:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):
            # A column of JSON may mix types.
            return pa.array([it if isinstance(it, str | None) else _as_json(it) for it in values])

    columns, rows = _tabulate(words)
    if columns:
        pq.write_table(pa.table(list(map(make_array, zip(*rows, strict=True))), names=columns), file)
        return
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
    # An earlier release wrote fewer fields.
    return (
        isinstance(first, dict) and {"picked", "picked_per_byte", "logprobs"} <= first.keys() <= _ITEM_FIELDS
    )
