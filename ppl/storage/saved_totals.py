"""totals.parquet, which holds all that is needed to merge a run with others, without its model or its text."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ppl.storage.files import TOTALS
from ppl.storage.integrity import open_table, reading_table
from ppl.storage.tables import NOTE, appending, read_batches


@dataclass(frozen=True)
class SavedTotals:
    """A record of the ledger, the counts and the sums, as JSON; and rows of sums by block and by document."""

    record: dict[str, Any]
    rows: Callable[[], Iterable[Mapping[str, np.ndarray]]]

    def write(self, folder: Path, scratch: Path, result: Mapping[str, Any]) -> None:
        with appending(folder / TOTALS, scratch, [result], json.dumps(self.record).encode()) as append:
            for columns in self.rows():
                append(columns)

    @classmethod
    def read(cls, folder: Path) -> "SavedTotals":
        """Read the record now, and the rows as they are asked for. Call `read_result` first, to check the file."""
        with reading_table(folder / TOTALS) as stream:
            record = json.loads(open_table(stream).metadata.metadata[NOTE])
        return cls(record, lambda: map(as_columns, read_batches(folder / TOTALS)))


def as_columns(table: pa.Table | pa.RecordBatch) -> dict[str, np.ndarray]:
    return {name: np.asarray(table[name]) for name in table.schema.names}
