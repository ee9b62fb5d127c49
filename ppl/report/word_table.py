"""Words and their figures as a table, written as they come."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import IO, BinaryIO

from ppl.errors import PplError
from ppl.report.characters import printable, spreadsheet_text
from ppl.report.outputs import OutputFile, is_stream
from ppl.report.standard_output import standard_output
from ppl.storage.overwriting import Inputs
from ppl.tokens import WordScore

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
_row = attrgetter(*_COLUMNS)
_GROUP_ROWS = 1 << 16
_HEADER_BYTES = 1 << 10

Writer = Callable[[Iterable[WordScore]], None]


def word_table(path: Path | None, inputs: Inputs) -> Writer:
    """What writes words to this file, or to standard output. A bad path is refused at once."""
    if path is None:
        return _print
    write = _FORMATS.get(path.suffix.lower(), _FORMATS[".tsv"] if is_stream(path) else None)
    if write is None:
        raise PplError(
            f'"{path}" is not the name of a table. Name a file that ends in .tsv, .csv or .parquet.'
        )
    output = OutputFile(path, "the words", "-o", _holds_words, inputs)

    def save(words: Iterable[WordScore]) -> None:
        words = iter(words)
        first = list(islice(words, 1))
        with output.opened(is_empty=not first) as file:
            write(file, chain(first, words))

    return save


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
    with standard_output() as console:
        _write_rows(console.file, "\t", words)


def _write_rows(file: IO[str], delimiter: str, words: Iterable[WordScore]) -> None:
    shown = printable if file.isatty() else str

    def cell(value: object) -> object:
        if isinstance(value, str):
            return shown(spreadsheet_text(value))
        return f"{value:.7g}" if isinstance(value, float) else value

    # Lines end in "\n". The writer keeps its own "\r\n", or it would not quote a cell that holds "\r".
    lines = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
    writer = csv.writer(lines, delimiter=delimiter)
    writer.writerow(_COLUMNS)
    writer.writerows(map(cell, _row(word)) for word in words)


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

    rows = map(_row, words)
    with pq.ParquetWriter(file, pa.schema(_COLUMNS)) as writer:
        while group := list(islice(rows, _GROUP_ROWS)):
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=writer.schema))


_FORMATS: dict[str, Callable[[BinaryIO, Iterable[WordScore]], None]] = {
    ".tsv": partial(_write_delimited, "\t"),
    ".csv": partial(_write_delimited, ","),
    ".parquet": _write_parquet,
}
