"""Write some of a file's rows to another file, in the same format, encoding and compression."""

import codecs
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress, islice
from typing import IO

import numpy as np

from ppl.inputs.copying.json_table import kept_table
from ppl.inputs.copying.parquet import copy_parquet, has_row_labels
from ppl.inputs.documents import Place
from ppl.inputs.readers.decoding import BYTE_ORDER_MARK, decoded, is_wide
from ppl.inputs.readers.first_bytes import marked_codec
from ppl.inputs.readers.json_values import item_texts
from ppl.inputs.readers.opening import InputFile, OpenFile
from ppl.inputs.readers.options import ReadOptions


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
    """Then all store theirs. Of shards that were cut from one DataFrame, the first has the plain 0, 1, 2, …"""
    for file in files:
        if file.format == "parquet":
            with file.open() as source:
                if has_row_labels(source):
                    return True
    return False


def copy_rows(
    rows: FileRows, kept: np.ndarray, options: ReadOptions, target: IO[bytes], store_labels: bool
) -> None:
    """`kept` has a flag for each of `rows`. Any later rows of the file are left out."""
    sample, format = rows.sample, rows.file.format
    with rows.file.open() as source, ExitStack() as stack:
        if source.compression:
            target = stack.enter_context(source.compression(target, "wb"))
            # zstd writes no frame until it is given something, and a file without one cannot be read.
            target.write(b"")
        if format == "parquet":
            copy_parquet(source, kept, target, store_labels)
        elif sample is None or sample.line is None:
            shutil.copyfileobj(source.stream, target)
        else:
            codec = _copy_mark(source, options.encoding, target)
            if sample.item is not None:
                pieces = _kept_items(source, kept, codec)
            elif sample.counts == "row":
                pieces = _kept_table(source, kept, codec, options)
            else:
                # Each byte is a character in Latin-1, so every byte comes back as it was.
                codec = codec if is_wide(codec) else "latin-1"
                pieces = _kept_lines(source, rows, kept, codec)
            if format == "text":
                pieces = _keep_empty_lines(pieces)
            errors = "surrogatepass" if is_wide(codec) else "surrogateescape"
            while some := list(islice(pieces, 256)):
                target.write("".join(some).encode(codec, errors))


def _copy_mark(source: OpenFile, encoding: str, target: IO[bytes]) -> str:
    """Moves past a byte-order mark, and gives the codec of what follows."""
    if codec := marked_codec(source.stream.peek(4)):
        target.write(source.stream.read(len(BYTE_ORDER_MARK.encode(codec))))
        return codec
    return codecs.lookup(encoding).name.removesuffix("-sig")


def _kept_lines(source: OpenFile, rows: FileRows, kept: np.ndarray, codec: str) -> Iterator[str]:
    with decoded(source, codec, newline="") as text:
        # A table keeps its header, and any title above that.
        read = int(rows.lines[0]) - 1 if source.format in ("csv", "tsv") else 0
        yield from islice(text, read)
        for line, height in zip(rows.lines[kept].data, rows.heights[kept].data, strict=True):
            yield from islice(text, line - 1 - read, line - 1 - read + height)
            read = line - 1 + height


def _keep_empty_lines(lines: Iterator[str]) -> Iterator[str]:
    """A line feed that came to follow a lone carriage return would be read as part of that line's end."""
    previous = ""
    for line in lines:
        yield "\r\n" if line == "\n" and previous.endswith("\r") else line
        previous = line


def _kept_items(source: OpenFile, kept: np.ndarray, codec: str) -> Iterator[str]:
    """Of a JSON array, or of a series of values. Each item is written as it was."""
    with decoded(source, codec, newline="") as text:
        is_array, items = item_texts(text, source.name, codec)
        yield "[" * is_array
        for number, item in enumerate(compress(items, kept)):
            yield ("," * (number > 0) + "\n" + item) if is_array else item + "\n"
        yield "\n]\n" * is_array


def _kept_table(source: OpenFile, kept: np.ndarray, codec: str, options: ReadOptions) -> Iterator[str]:
    """Of a JSON object that holds a whole table."""
    with decoded(source, codec) as text:
        yield kept_table(text.read(), kept.tolist(), options)
