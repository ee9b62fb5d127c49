"""Merge the tables of several complete runs, in flat memory and with one file open at a time."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ppl.core.intervals import FILE_SHIFT
from ppl.inputs.ledger import Ledger
from ppl.scoring.token_table import run_starts
from ppl.storage import files
from ppl.storage.tables import appending, derive_columns, read_batches, with_columns

# Of each run whose rows interleave with the others', about this many are in memory.
_PIECE_ROWS = 1 << 10
_SORTED_ROWS = 1 << 16
_POSITION_BITS = 31


@dataclass(frozen=True)
class RunTables:
    """One run's folder, its ledger, and for each number of a file in that, the file's number in the merged run."""

    folder: Path
    ledger: Ledger
    numbers: np.ndarray


def merge_table(
    name: str, runs: Sequence[RunTables], ledger: Ledger, folder: Path, result: Mapping[str, Any]
) -> None:
    """Write one table of the merged run, whose ledger and result are known already."""
    with appending(folder / name, folder, [result]) as append, files.writing_in(folder):
        for table in _sort(_renumber(name, runs, ledger), folder):
            append(_add_up_twins(name, table).drop_columns("key"))


def _renumber(name: str, runs: Sequence[RunTables], ledger: Ledger) -> Iterator[pa.Table]:
    """The runs' rows as the merged run numbers them, with a column `key` that rises through each run."""
    merged = {each: ledger.firsts(each) for each in ("indices", "rows", "blocks")}
    for run in runs:
        own = {each: run.ledger.firsts(each) for each in merged}
        for batch in read_batches(run.folder / name):
            table = pa.Table.from_batches([batch])
            if name == files.BLOCKS:
                file = batch["file"].to_numpy()
                within, file = batch["block"].to_numpy() - own["blocks"](file), run.numbers[file]
                columns, key = (
                    {"file": file, "block": within + merged["blocks"](file)},
                    (file << FILE_SHIFT) + within,
                )
            else:
                file = own["indices"].find_files(batch["index"].to_numpy())
                columns = {
                    column: batch[column].to_numpy() - own[each](file) + merged[each](run.numbers[file])
                    for column, each in (("index", "indices"), ("row", "rows"))
                    if column in table.column_names
                }
                key = columns["index"]
                if name == files.TOKENS:
                    key = (key << _POSITION_BITS) + batch["position"].to_numpy()
            yield with_columns(table, **columns).append_column("key", [key])


def _sort(tables: Iterable[pa.Table], scratch: Path) -> Iterator[pa.Table]:
    """Sort rows by `key` on disk. Pieces come back in the order of their least keys. Equal keys stay together."""
    pieces = []
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for table in tables:
            schema = table.schema
            for piece in table.to_batches(_PIECE_ROWS):
                pieces.append((piece["key"].to_numpy().min(), spool.tell(), spool.write(piece.serialize())))
        pieces.sort()
        waiting, unsorted, left_over = [], 0, 0
        for (_, start, size), following in zip(pieces, [*pieces[1:], None], strict=False):
            spool.seek(start)
            waiting.append(pa.ipc.read_record_batch(spool.read(size), schema))
            unsorted += len(waiting[-1])
            if following is None or unsorted >= max(_SORTED_ROWS, left_over):
                table = pa.Table.from_batches(waiting).sort_by("key")
                done = len(table) if following is None else np.searchsorted(table["key"], following[0])
                yield table[:done]
                waiting, unsorted, left_over = table[done:].to_batches(), 0, len(table) - done


def _add_up_twins(name: str, table: pa.Table) -> pa.Table:
    """Make one row of those that several runs have of one document or block."""
    starts = run_starts(table["key"].to_numpy())
    if len(starts) == len(table):
        return table
    sums = {each: np.add.reduceat(table[each].to_numpy(), starts) for each in ("nll", "tokens", "bytes")}
    return with_columns(
        table.take(starts), **(derive_columns(*sums.values()) if name == files.DOCUMENTS else sums)
    )
