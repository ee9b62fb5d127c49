"""Write some of a file's rows to another file, in the same format, encoding and compression."""

import codecs
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress, islice
from typing import IO, Any

import numpy as np

from ppl.inputs.documents import Place
from ppl.inputs.readers.decoding import BYTE_ORDER_MARK, decoded, is_wide
from ppl.inputs.readers.first_bytes import marked_codec
from ppl.inputs.readers.json_values import item_texts, table_with_rows
from ppl.inputs.readers.opening import InputFile, OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.readers.parquet import batches_of, opened_parquet

_GROUP_BYTES = 64 << 20


@dataclass(frozen=True)
class FileRows:
    """Where the reader found each row of one file."""

    file: InputFile
    # The place of any one row, which shows how the file is laid out. None if it has no rows.
    sample: Place | None
    # The line on which each row begins, and how many lines it takes.
    lines: np.ndarray
    heights: np.ndarray


def copy_rows(
    source: OpenFile, rows: FileRows, kept: np.ndarray, options: ReadOptions, target: IO[bytes]
) -> None:
    """`kept` has a flag for each of `rows`. Any later rows of the file are left out."""
    sample, format = rows.sample, rows.file.format
    with ExitStack() as stack:
        if source.compression:
            target = stack.enter_context(source.compression(target, "wb"))
        if format == "parquet":
            _copy_parquet(source, kept, target)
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
            errors = "surrogatepass" if codec.startswith("utf") else "strict"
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
        table = json.load(text)
    yield json.dumps(table_with_rows(table, kept.tolist(), options)) + "\n"


def _copy_parquet(source: OpenFile, kept: np.ndarray, target: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with opened_parquet(source) as table:
        group = table.metadata.row_group(0) if table.num_row_groups else None
        columns = [group.column(at) for at in range(group.num_columns)] if group else []
        compression = columns[0].compression.replace("UNCOMPRESSED", "NONE") if columns else "NONE"
        settings: dict[str, Any] = {
            "compression": compression.removesuffix("_RAW"),
            "use_deprecated_int96_timestamps": any(column.physical_type == "INT96" for column in columns),
            "write_page_checksum": True,
        }
        with pq.ParquetWriter(target, table.schema_arrow, **settings) as writer:
            waiting: list[Any] = []
            start = size = 0
            for batch in batches_of(table):
                # Arrow can slice every type, but cannot filter some, such as the string views of Polars.
                edges = np.flatnonzero(np.diff(kept[start : start + len(batch)], prepend=0, append=0))
                if pieces := [batch[first:stop] for first, stop in edges.reshape(-1, 2).tolist()]:
                    waiting.append(pa.concat_batches(pieces))
                    size += waiting[-1].nbytes
                start += len(batch)
                if size >= _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(waiting))
                    waiting, size = [], 0
            if waiting:
                writer.write_table(pa.Table.from_batches(waiting))
