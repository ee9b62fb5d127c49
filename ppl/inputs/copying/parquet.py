"""Copies rows of a Parquet file without converting any value.

Arrow has no exact type for some columns, such as INT96 timestamps, intervals and times with a zone, and it writes
nested columns in a layout of its own. So it is shown a footer with physical types alone, and copies plain numbers
and bytes. The file's own schema and metadata are then put into the footer of the copy.
"""

import io
import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from itertools import accumulate, count
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.inputs.copying import footer
from ppl.inputs.copying.fields import NewFields
from ppl.inputs.readers.opening import OpenFile
from ppl.inputs.readers.parquet import make_seekable, open_parquet, read_batches

_GROUP_BYTES = 64 << 20
# In parquet.thrift's numbers. Hadoop's LZ4, which is 5, is written as the LZ4 that replaced it.
_CODECS = {0: "none", 1: "snappy", 2: "gzip", 4: "brotli", 5: "lz4", 6: "zstd", 7: "lz4"}
_INT96, _FIXED_LEN_BYTE_ARRAY = 3, 7
_PHYSICAL_FIELDS = (footer.TYPE, footer.TYPE_LENGTH, footer.REPETITION, footer.CHILDREN)
_PANDAS, _ARROW_SCHEMA = b"pandas", b"ARROW:schema"


def has_row_labels(source: OpenFile) -> bool:
    """Whether pandas gives the rows labels of their own, which no column holds."""
    with open_parquet(source) as file:
        return RangeIndexes(file.schema_arrow, file.metadata.num_rows).are_labels


def copy_parquet(
    source: OpenFile, kept: np.ndarray, target: IO[bytes], store_labels: bool, added: NewFields | None
) -> None:
    """Write the kept rows to `target`. With `store_labels`, a RangeIndex of pandas becomes a column."""
    with make_seekable(source) as source, open_parquet(source) as file:
        original, _ = footer.read_footer(source.stream)
        chunks = next(iter(footer.list_column_chunks(original)), [])
        indexes = RangeIndexes(file.schema_arrow, file.metadata.num_rows)
        labels = indexes.columns() if store_labels else {}

        columns = added.columns if added else {}
        if added:
            added.check_names(file.schema_arrow.names)
        new = [pa.field(name, pa.from_numpy_dtype(column.dtype)) for name, column in columns.items()]
        new += [pa.field(name, pa.int64()) for name in labels]

        physical = _open_physical(source.stream, original, file.schema_arrow)
        schema = pa.schema([*physical.schema_arrow, *new])
        sink, tail = SimpleNamespace(write=target.write, closed=False), io.BytesIO()
        with pq.ParquetWriter(sink, schema, **_choose_writer_settings(schema, file.schema, chunks)) as writer:
            done = 0
            for rows, numbers in _filter_row_groups(physical, kept):
                more = [
                    pa.array(column[done : done + len(rows)], from_pandas=True) for column in columns.values()
                ]
                more += [pa.array(each.start + each.step * numbers) for each in labels.values()]
                writer.write_batch(pa.record_batch([*rows.columns, *more], schema=schema), len(rows))
                done += len(rows)
            # The footer is held back, since a compressed stream cannot be rewound.
            sink.write = tail.write

        written, start = footer.read_footer(tail)
        _restore_schema(written, original, len(new))
        if pairs := original.get(footer.METADATA):
            written[footer.METADATA] = _update_metadata(pairs, indexes.describe(store_labels), new)
        target.write(tail.getvalue()[:start] + footer.serialize_footer(written))


def _open_physical(stream: IO[bytes], original: footer.Struct, schema: pa.Schema) -> pq.ParquetFile:
    """Open a file with physical types alone. Lists and maps become structs and lists of the same nesting."""
    plain = footer.copy_without_statistics(original)
    plain.pop(footer.METADATA, None)
    plain.pop(footer.COLUMN_ORDERS, None)
    plain[footer.SCHEMA] = [
        # Columns are numbered, since their own names may repeat or hold dots.
        {field: element[field] for field in _PHYSICAL_FIELDS if field in element} | {footer.NAME: b"%d" % at}
        for at, element in enumerate(plain[footer.SCHEMA])
    ]
    # INT96 is encoded just as any other 12 bytes are.
    for element in plain[footer.SCHEMA]:
        if element.get(footer.TYPE) == _INT96:
            element |= {footer.TYPE: _FIXED_LEN_BYTE_ARRAY, footer.TYPE_LENGTH: 12}
    for chunks in footer.list_column_chunks(plain):
        for chunk in chunks:
            if chunk[footer.TYPE] == _INT96:
                chunk[footer.TYPE] = _FIXED_LEN_BYTE_ARRAY
    return pq.ParquetFile(
        stream,
        metadata=pq.read_metadata(pa.BufferReader(footer.MAGIC + footer.serialize_footer(plain))),
        read_dictionary=_find_categorical_leaves(schema),
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _find_categorical_leaves(schema: pa.Schema) -> list[int]:
    """List the categorical columns. Their dictionaries are copied whole, to keep order and unused categories."""
    # fastparquet marks them only in the metadata of pandas.
    described = (schema.pandas_metadata or {}).get("columns", [])
    names = [column["name"] for column in described if column["pandas_type"] == "categorical"]
    leaves = ((field.name, leaf) for field in schema for leaf in _list_leaf_types(field.type))
    return [at for at, (name, leaf) in enumerate(leaves) if name in names or pa.types.is_dictionary(leaf)]


def _list_leaf_types(type: pa.DataType) -> Iterator[pa.DataType]:
    type = getattr(type, "storage_type", type)
    if not type.num_fields:
        yield type
    for at in range(type.num_fields):
        yield from _list_leaf_types(type.field(at).type)


def _choose_writer_settings(
    schema: pa.Schema, columns: pq.ParquetSchema, chunks: list[footer.Struct]
) -> dict[str, Any]:
    empty = io.BytesIO()
    pq.ParquetWriter(empty, schema).close()
    paths = [column.path for column in pq.read_metadata(empty).schema]
    return {
        "compression": {
            path: _CODECS[chunk[footer.CODEC]] for path, chunk in zip(paths, chunks, strict=False)
        },
        # Readers skip row groups by their bounds, so bounds in another order than the column's would hide rows.
        "write_statistics": [
            path for path, column in zip(paths, columns, strict=False) if _sorts_as_physical(column)
        ],
        "write_page_checksum": True,
        "store_schema": False,
    }


def _sorts_as_physical(column: pq.ColumnSchema) -> bool:
    if column.converted_type.startswith("INT_"):
        return True
    is_plain = column.logical_type.type in ("NONE", "STRING", "DATE", "TIME", "TIMESTAMP")
    return is_plain and column.physical_type != "INT96"


def _filter_row_groups(file: pq.ParquetFile, kept: np.ndarray) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """The kept rows, and their numbers in the file.

    Row groups are never merged: together they may have more categories than the column's index type can count.
    """
    ends = set(accumulate(file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)))
    waiting: list[pa.RecordBatch] = []
    first = stop = size = 0
    for batch in read_batches(file):
        flags = kept[stop : stop + len(batch)]
        stop += len(batch)
        waiting.append(batch[: len(flags)].filter(flags))
        size += waiting[-1].nbytes
        is_last = stop in ends or stop >= len(kept)
        if is_last or size >= _GROUP_BYTES:
            # Each batch has its own copy of a dictionary, so the joined batch may be much smaller.
            waiting = [pa.concat_batches(waiting)]
            size = waiting[0].nbytes
            if is_last or size >= _GROUP_BYTES // 2:
                if len(waiting[0]):
                    yield waiting[0], first + np.flatnonzero(kept[first:stop])
                waiting, first, size = [], stop, 0
        if stop >= len(kept):
            return


def _restore_schema(written: footer.Struct, original: footer.Struct, added_columns: int) -> None:
    """Put the original schema into `written`. The added columns come last, and stay as they were written."""
    root, *elements = original[footer.SCHEMA]
    added = written[footer.SCHEMA][len(written[footer.SCHEMA]) - added_columns :]
    written[footer.SCHEMA] = [
        root | {footer.CHILDREN: root[footer.CHILDREN] + added_columns},
        *elements,
        *added,
    ]
    sources = footer.list_column_chunks(original)
    for chunks in footer.list_column_chunks(written):
        for chunk, source in zip(chunks, sources[0], strict=False):
            chunk |= {footer.TYPE: source[footer.TYPE], footer.PATH: source[footer.PATH]}


def _update_metadata(
    pairs: list[footer.Struct], changes: dict[bytes, bytes], new: list[pa.Field]
) -> list[footer.Struct]:
    """The footer's keys and values, with these changes, for a copy that has these new columns."""
    values = dict(changes)
    for pair in pairs if changes or new else ():
        if pair[footer.KEY] == _ARROW_SCHEMA:
            # pyarrow takes the types and the metadata from this second copy.
            stored = pa.ipc.read_schema(pa.py_buffer(b64decode(pair[footer.VALUE])))
            schema = pa.schema([*stored, *new], (stored.metadata or {}) | changes)
            values[_ARROW_SCHEMA] = b64encode(schema.serialize())
    return [
        pair | {footer.VALUE: values[pair[footer.KEY]]} if pair[footer.KEY] in values else pair
        for pair in pairs
    ]


class RangeIndexes:
    """The index levels that pandas saved as three numbers in the metadata, which cannot describe only some rows."""

    def __init__(self, schema: pa.Schema, rows: int) -> None:
        self._metadata: dict[str, Any] = schema.pandas_metadata or {}
        self._levels = self._metadata.get("index_columns", [])
        ranges = {at: level for at, level in enumerate(self._levels) if isinstance(level, dict)}
        # An unnamed index of 0, 1, 2, … only counts the rows, however many there are.
        self._only_count = all(
            (level["name"], level["start"], level["step"], len(self._levels)) == (None, 0, 1, 1)
            for level in ranges.values()
        )
        # pandas ignores a range of another length, as a file that was written in chunks has.
        self._ranges = {at: level for at, level in ranges.items() if len(_make_labels(level)) == rows}
        self.are_labels = bool(self._ranges) and not self._only_count
        # Such a name is never taken for the text's column, even if the index has a name of its own.
        free = (name for at in count() if (name := f"__index_level_{at}__") not in schema.names)
        self._names = dict(zip(self._ranges, free, strict=False))

    def columns(self) -> dict[str, range]:
        """The labels of all rows, by the name of the column that is to hold them."""
        return {self._names[at]: _make_labels(level) for at, level in self._ranges.items()}

    def describe(self, store_labels: bool) -> dict[bytes, bytes]:
        """The metadata of pandas, if it changes, for a copy that has fewer rows and perhaps `columns`."""
        names = self._names if store_labels else {}
        if self._only_count and not names:
            return {}
        levels = (names.get(at, level) for at, level in enumerate(self._levels))
        types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        added = [{"name": self._levels[at]["name"], "field_name": name} | types for at, name in names.items()]
        changes = {
            # A range that was ignored goes, since it might fit the kept rows by chance.
            "index_columns": [level for level in levels if isinstance(level, str)],
            "columns": self._metadata["columns"] + added,
        }
        return {_PANDAS: json.dumps(self._metadata | changes).encode()}


def _make_labels(level: dict[str, Any]) -> range:
    return range(level["start"], level["stop"], level["step"])
