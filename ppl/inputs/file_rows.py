"""The rows of several files, as one source."""

from collections.abc import Iterator

from ppl.errors import (
    PplError,
)
from ppl.inputs.readers.opening import InputFile, OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.registry import read_file
from ppl.inputs.rows import Row, Source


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
                yield from read_file(opened, options)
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
