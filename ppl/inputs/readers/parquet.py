"""Parquet, in batches, and only the columns that are needed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ppl.errors import BadRowError, PplError, first_line
from ppl.inputs.readers.fields import Fields, quoted
from ppl.inputs.readers.files import OpenFile
from ppl.inputs.rows import Row

_BATCH_ROWS = 256
_BATCH_BYTES = 4 << 20
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())


def parquet_rows(file: OpenFile, fields: Fields) -> Iterator[Row]:
    with ExitStack() as stack:
        stream = file.stream
        if not file.random_access:
            # A Parquet file's index is at its end.
            stream = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file.stream, stream)
        try:
            yield from _rows(file, stream, fields)
        except (pa.ArrowException, UnicodeError) as error:
            raise PplError(
                f"{file.name} cannot be read as Parquet: {first_line(error).rstrip('.')}. "
                "Check that it is whole, or name its format with --format."
            ) from error


def _rows(file: OpenFile, stream: IO[bytes], fields: Fields) -> Iterator[Row]:
    # Unbuffered, pyarrow holds a whole row group, and many files have only one.
    table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    try:
        columns = fields.columns(table.schema_arrow.names)
    except BadRowError as error:
        raise PplError(f"{file.name}: {error}") from None
    number, total, names = 0, table.metadata.num_rows, columns.names
    file.share_read = lambda: number / max(total, 1)
    for batch in _batches(table, names):
        for values in zip(*(_values(batch[name]) for name in names), strict=True):
            number += 1
            where = f"{file.name}, row {number}"
            try:
                record = {name: _decoded(value, name) for name, value in zip(names, values, strict=True)}
            except BadRowError as error:
                yield Row(error, where)
            else:
                yield columns.row(record, where)


def _batches(table: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from table.iter_batches(max(1, min(rows, _BATCH_ROWS)), [index], names, use_threads=False)


def _values(column: pa.Array) -> list[Any]:
    """Strings as bytes, so that one that does not decode spoils its own row and not the batch."""
    return (column.cast(pa.large_binary()) if column.type in _STRINGS else column).to_pylist()


def _decoded(value: Any, name: str) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise BadRowError(f"the field {quoted(name)} is not UTF-8, as text in Parquet must be.") from None
