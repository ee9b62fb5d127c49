"""pandas saves a RangeIndex as three numbers in a Parquet file's metadata. They cannot describe some of its rows."""

import json
from base64 import b64decode, b64encode
from itertools import count
from typing import Any

import pyarrow as pa

from ppl.inputs.copying.footer import KEY, VALUE, Struct

_PANDAS, _ARROW_SCHEMA = b"pandas", b"ARROW:schema"


class RangeIndexes:
    """The levels of one file's index that are saved as ranges."""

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
        self._ranges = {at: level for at, level in ranges.items() if len(_labels(level)) == rows}
        self.are_labels = bool(self._ranges) and not self._only_count
        # Such a name is never taken for the text's column, even if the index has a name of its own.
        free = (name for at in count() if (name := f"__index_level_{at}__") not in schema.names)
        self._names = dict(zip(self._ranges, free, strict=False))

    def columns(self) -> dict[str, range]:
        """The labels of all rows, by the name of the column that is to hold them."""
        return {self._names[at]: _labels(level) for at, level in self._ranges.items()}

    def update_metadata(self, pairs: list[Struct], store_labels: bool) -> list[Struct]:
        """The footer's keys and values, for a copy that has fewer rows and perhaps `columns`."""
        names = self._names if store_labels else {}
        if self._only_count and not names:
            return pairs
        levels = (names.get(at, level) for at, level in enumerate(self._levels))
        types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        added = [{"name": self._levels[at]["name"], "field_name": name} | types for at, name in names.items()]
        changes = {
            # A range that was ignored goes, since it might fit the kept rows by chance.
            "index_columns": [level for level in levels if isinstance(level, str)],
            "columns": self._metadata["columns"] + added,
        }
        values = {_PANDAS: json.dumps(self._metadata | changes).encode()}
        for pair in pairs:
            if pair[KEY] == _ARROW_SCHEMA:
                # pyarrow takes the types and the metadata from this second copy.
                stored = pa.ipc.read_schema(pa.py_buffer(b64decode(pair[VALUE])))
                fields = [*stored, *(pa.field(name, pa.int64()) for name in names.values())]
                schema = pa.schema(fields, (stored.metadata or {}) | {_PANDAS: values[_PANDAS]})
                values[_ARROW_SCHEMA] = b64encode(schema.serialize())
        return [pair | {VALUE: values[pair[KEY]]} if pair[KEY] in values else pair for pair in pairs]


def _labels(level: dict[str, Any]) -> range:
    return range(level["start"], level["stop"], level["step"])
