"""Reads and writes a Parquet file's footer, which pyarrow cannot edit. Unknown fields pass through unchanged."""

import os
from typing import IO, Any, NamedTuple

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer

MAGIC = b"PAR1"


class Field(NamedTuple):
    """A field of a Thrift struct."""

    number: int
    type: int
    # The type of a list's items.
    item_type: int | None = None


Struct = dict[Field, Any]

# The numbers are those of the format's parquet.thrift. In FileMetaData:
SCHEMA = Field(2, TType.LIST, TType.STRUCT)
ROW_GROUPS = Field(4, TType.LIST, TType.STRUCT)
METADATA = Field(5, TType.LIST, TType.STRUCT)
COLUMN_ORDERS = Field(7, TType.LIST, TType.STRUCT)
# In KeyValue:
KEY, VALUE = Field(1, TType.STRING), Field(2, TType.STRING)
# In SchemaElement. ColumnMetaData has TYPE too.
TYPE, TYPE_LENGTH, REPETITION = Field(1, TType.I32), Field(2, TType.I32), Field(3, TType.I32)
NAME, CHILDREN = Field(4, TType.STRING), Field(5, TType.I32)
# In ColumnMetaData:
PATH, CODEC = Field(3, TType.LIST, TType.STRING), Field(4, TType.I32)
# In RowGroup, and in ColumnChunk:
_COLUMNS, _COLUMN_METADATA = Field(1, TType.LIST, TType.STRUCT), Field(3, TType.STRUCT)

_SCALARS = {
    TType.BOOL: "Bool",
    TType.BYTE: "Byte",
    TType.I16: "I16",
    TType.I32: "I32",
    TType.I64: "I64",
    TType.DOUBLE: "Double",
    TType.STRING: "Binary",
}


def read_footer(file: IO[bytes]) -> tuple[Struct, int]:
    """The footer, and the position at which it starts."""
    end = file.seek(-4 - len(MAGIC), os.SEEK_END)
    start = file.seek(end - int.from_bytes(file.read(4), "little"))
    return _read(TCompactProtocol(TMemoryBuffer(file.read(end - start))), TType.STRUCT), start


def serialize_footer(footer: Struct) -> bytes:
    """The bytes with which a file ends."""
    buffer = TMemoryBuffer()
    _write(TCompactProtocol(buffer), TType.STRUCT, footer)
    content = buffer.getvalue()
    return content + len(content).to_bytes(4, "little") + MAGIC


def list_column_chunks(footer: Struct) -> list[list[Struct]]:
    """For each row group, the ColumnMetaData of each leaf column."""
    return [[chunk[_COLUMN_METADATA] for chunk in group[_COLUMNS]] for group in footer.get(ROW_GROUPS, [])]


def copy_without_statistics(footer: Struct) -> Struct:
    """Copy a footer without its statistics, which are over half of it and come after field 11 of a chunk."""

    def shorten(chunk: Struct) -> Struct:
        fields = chunk[_COLUMN_METADATA].items()
        return chunk | {_COLUMN_METADATA: {field: value for field, value in fields if field.number <= 11}}

    groups = footer.get(ROW_GROUPS, [])
    return footer | {
        ROW_GROUPS: [group | {_COLUMNS: list(map(shorten, group[_COLUMNS]))} for group in groups]
    }


def _read(protocol: Any, type: int) -> Any:
    if type != TType.STRUCT:
        return getattr(protocol, f"read{_SCALARS[type]}")()
    struct: Struct = {}
    protocol.readStructBegin()
    while (header := protocol.readFieldBegin())[1] != TType.STOP:
        _, type, number = header
        if type == TType.LIST:
            item_type, count = protocol.readListBegin()
            struct[Field(number, type, item_type)] = [_read(protocol, item_type) for _ in range(count)]
            protocol.readListEnd()
        else:
            struct[Field(number, type)] = _read(protocol, type)
        protocol.readFieldEnd()
    protocol.readStructEnd()
    return struct


def _write(protocol: Any, type: int, value: Any) -> None:
    if type != TType.STRUCT:
        getattr(protocol, f"write{_SCALARS[type]}")(value)
        return
    protocol.writeStructBegin("")
    for field in sorted(value):
        protocol.writeFieldBegin("", field.type, field.number)
        if field.type == TType.LIST:
            protocol.writeListBegin(field.item_type, len(value[field]))
            for item in value[field]:
                _write(protocol, field.item_type, item)
            protocol.writeListEnd()
        else:
            _write(protocol, field.type, value[field])
        protocol.writeFieldEnd()
    protocol.writeFieldStop()
    protocol.writeStructEnd()
