"""Reads files one after another, each with the reader of its format."""

from collections.abc import Iterator

from ppl.errors import PplError
from ppl.inputs.documents import Place
from ppl.inputs.readers.delimited import delimited_rows
from ppl.inputs.readers.first_bytes import not_text
from ppl.inputs.readers.json_values import json_rows
from ppl.inputs.readers.opening import InputFile, OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.parquet import parquet_rows
from ppl.inputs.readers.sniffing import check_start
from ppl.inputs.readers.text import text_rows
from ppl.inputs.readers.written_chats import with_chats_refused
from ppl.inputs.rows import Row, Source

READERS = {
    "text": text_rows,
    "jsonl": json_rows,
    "json": json_rows,
    "csv": delimited_rows,
    "tsv": delimited_rows,
    "parquet": parquet_rows,
}


def file_source(files: list[InputFile], options: ReadOptions) -> Source:
    pipes = [file for file in files if file.size is None]
    total = 0 if pipes else sum(file.size or 0 for file in files)
    started = False
    # The bytes of the finished files, and the open file. It is one value because another thread reads it.
    position: tuple[int, OpenFile | None] = (0, None)

    def rows() -> Iterator[Row]:
        nonlocal started, position
        if started and pipes:
            raise PplError(f"{pipes[0].name} can be read only once. Save it to a file first.")
        started, finished = True, 0
        for file in files:
            with file.open() as opened:
                position = (finished, opened)
                yield from _file_rows(opened, options)
            finished += file.size or 0
            position = (finished, None)

    def fraction() -> float | None:
        finished, opened = position
        return min(1.0, (finished + (opened.bytes_read() if opened else 0)) / total) if total else None

    return Source(
        rows,
        fraction,
        files=tuple((file.name, file.size) for file in files),
        local_files=tuple(file.local for file in files if file.local is not None),
    )


def _file_rows(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    if error := not_text(file.start(), options.encoding):
        if file.format != "text" or options.lines:
            raise PplError(f"{file.name}, line 1: {error}")
        # The whole file is one row, which can be skipped like any other.
        return iter([Row(error, Place(file.name, 1), file.name)])
    if options.strict:
        check_start(file, options)
    rows = READERS[file.format](file, options)
    return rows if file.format == "text" else with_chats_refused(rows, options)
