"""Words and their figures as a table, written as they come."""

import csv
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO, TextIO

from ppl.errors import PplError
from ppl.report.characters import printable, spreadsheet_text
from ppl.storage.files import replacing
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

Writer = Callable[[Iterable[WordScore]], None]


@contextmanager
def word_table(path: Path | None) -> Iterator[Writer]:
    """Fails at once if the file cannot be made. It appears whole or not at all. None is standard output."""
    if path is None:
        with _writing("standard output"):
            try:
                yield partial(_write_rows, sys.stdout, "\t")
                sys.stdout.flush()
            except OSError:
                # Or Python would try to write what is left as it exits, and fail again.
                sys.stdout = io.StringIO()
                raise
        return
    write = _FORMATS.get(path.suffix.lower())
    if write is None or path.is_dir():
        raise PplError(
            f'"{path}" is not the name of a table. Name a file that ends in .tsv, .csv or .parquet.'
        )
    with _writing(f'"{path}"'), replacing(path.resolve(), path.resolve().parent) as file:
        yield partial(write, file)


@contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        pass
    except OSError as error:
        raise PplError(
            f"The words cannot be written to {name}: {error.strerror or error}. "
            "Give -o a file in a folder that exists, has room, and that you may write to."
        ) from error


def _write_rows(file: TextIO, delimiter: str, words: Iterable[WordScore]) -> None:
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
