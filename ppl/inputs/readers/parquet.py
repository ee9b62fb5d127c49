"""Reads Parquet in batches, and only the columns that are needed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ppl.errors import BadRowError, PplError, first_line, option
from ppl.inputs.documents import Place
from ppl.inputs.fields import quote_name
from ppl.inputs.matching import find_layout
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.options import ReadOptions
from ppl.inputs.rows import Row

_BATCH_ROWS, _BATCH_BYTES = 256, 4 << 20
_STRINGS = ("string", "large_string", "string_view")


def read_parquet(file: OpenFile, options: ReadOptions) -> Iterator[Row]:
    with open_parquet(file) as table:
        layout, number = find_layout(table.schema_arrow.names, options), 0
        if size := file.seekable_size:
            file.bytes_read = lambda: size * number / max(table.metadata.num_rows, 1)
        for number, record in enumerate(_read_records(table, layout.names), 1):
            yield layout.read_row(partial(_decode_value, record), Place(file.name, number, "row"))


@contextmanager
def make_seekable(file: OpenFile) -> Iterator[OpenFile]:
    """Copy a stream that cannot seek to a temporary file, since a Parquet file's index is at its end."""
    if file.seekable_size is not None:
        yield file
        return
    copy: Any
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file.stream, copy)
        yield replace(file, stream=copy, seekable_size=copy.tell())


@contextmanager
def open_parquet(file: OpenFile) -> Iterator[Any]:
    # pyarrow is slow to import, and the other formats do without it.
    import pyarrow.parquet

    with make_seekable(file) as file:
        try:
            # Without a buffer size, pyarrow holds a whole row group, and many files have only one.
            yield pyarrow.parquet.ParquetFile(
                file.stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        except MemoryError:
            raise
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise PplError(
                f"{file.name} cannot be read as Parquet: {first_line(error).rstrip('.')}. "
                f"Check that it is whole. If it is not Parquet, name its format with {option('format')}."
            ) from None


def read_batches(table: Any, names: list[str] | None = None) -> Iterator[Any]:
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from table.iter_batches(max(1, min(rows, _BATCH_ROWS)), [index], names, use_threads=False)


def _read_records(table: Any, names: list[str]) -> Iterator[dict[str, Any]]:
    for batch in read_batches(table, names):
        # Strings are taken as bytes, so that one that does not decode spoils its row and not the batch.
        columns = [batch[name] for name in names]
        columns = [c.cast("large_binary") if str(c.type) in _STRINGS else c for c in columns]
        for values in zip(*(column.to_pylist() for column in columns), strict=True):
            yield dict(zip(names, values, strict=True))


def _decode_value(record: dict[str, Any], name: str) -> Any:
    try:
        return record[name].decode() if isinstance(record[name], bytes) else record[name]
    except UnicodeDecodeError:
        raise BadRowError(f"the field {quote_name(name)} is not UTF-8, as text in Parquet must be.") from None
