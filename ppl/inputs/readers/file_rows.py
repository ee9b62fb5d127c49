"""The rows of many files in order, each by its format's reader."""

from collections.abc import Generator, Iterator

from ppl.errors import PplError
from ppl.inputs.readers.delimited import delimited_rows
from ppl.inputs.readers.fields import Fields
from ppl.inputs.readers.files import InputFile, OpenFile
from ppl.inputs.readers.json_file import json_rows
from ppl.inputs.readers.plain import line_rows, text_rows
from ppl.inputs.rows import Row


class FileRows:
    def __init__(self, files: list[InputFile], fields: Fields, lines: bool, encoding: str) -> None:
        self._files, self._fields, self._lines, self._encoding = files, fields, lines, encoding
        self._pipes = [file for file in files if file.size is None]
        self._size = sum(file.size or 0 for file in files)
        self._started = False
        # The bytes of the finished files, then the open file and its size. One value, as another thread asks.
        self._position: tuple[int, OpenFile | None, int] = (0, None, 0)

    def rows(self) -> Generator[Row, None, None]:
        if self._started and self._pipes:
            raise PplError(f"{self._pipes[0].name} can be read only once. Save it to a file first.")
        self._started = True
        finished = 0
        for file in self._files:
            with file.open() as opened:
                self._position = (finished, opened, file.size or 0)
                yield from self._read(opened, file.format)
            finished += file.size or 0
            self._position = (finished, None, 0)

    def fraction(self) -> float | None:
        if self._pipes or not self._size:
            return None
        finished, opened, size = self._position
        return min(1.0, (finished + (size * opened.share_read() if opened else 0)) / self._size)

    def _read(self, file: OpenFile, format: str) -> Iterator[Row]:
        encoding, fields = self._encoding, self._fields
        match format:
            case "text":
                return line_rows(file, encoding) if self._lines else text_rows(file, encoding)
            case "jsonl" | "json":
                return json_rows(file, encoding, fields, format)
            case "csv" | "tsv":
                return delimited_rows(file, encoding, fields, "," if format == "csv" else "\t")
            case _:
                # pyarrow is slow to import, and the other formats do without it.
                from ppl.inputs.readers.parquet import parquet_rows

                return parquet_rows(file, fields)
