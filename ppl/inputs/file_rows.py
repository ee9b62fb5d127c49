"""The rows of several files, as one source."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ppl.errors import PplError
from ppl.inputs.readers.opening import InputFile, OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.registry import read_file
from ppl.inputs.rows import Row, RowsByFile, Source


def file_source(files: list[InputFile], options: ReadOptions) -> Source:
    has_pipes = any(file.size is None for file in files)
    total = 0 if has_pipes else sum(file.size or 0 for file in files)
    opened_before: set[int] = set()
    # The bytes of this pass's finished files, and the open file. It is one value because another thread reads it.
    position: tuple[int, OpenFile | None] = (0, None)

    def rows(number: int) -> Iterator[Row]:
        nonlocal position
        file, finished = files[number], position[0]
        if number in opened_before:
            if file.size is None:
                raise PplError(f"{file.name} can be read only once. Save it to a file first.")
            opened_before.intersection_update(at for at, each in enumerate(files) if each.size is None)
            finished = 0
        opened_before.add(number)
        with file.open() as opened:
            position = (finished, opened)
            yield from read_file(opened, options)
        position = (finished + (file.size or 0), None)

    def fraction() -> float | None:
        finished, opened = position
        return min(1.0, (finished + (opened.bytes_read() if opened else 0)) / total) if total else None

    return Source(
        RowsByFile(rows, len(files)),
        fraction,
        can_repeat=not has_pipes,
        files=tuple((file.name, file.size) for file in files),
        local_files=tuple(file.local for file in files if file.local is not None),
    )


def select_files(source: Source, numbers: Sequence[int]) -> Source:
    """Some of a source's files, in this order, for a run that will be merged with that of the others."""
    rows, files = source.rows, tuple(source.files[number] for number in numbers)
    assert isinstance(rows, RowsByFile)
    chosen = RowsByFile(lambda at: rows.of_file(numbers[at]), len(numbers))
    return replace(source, rows=chosen, files=files, is_part=True, fraction=lambda: None)
