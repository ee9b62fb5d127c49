"""One model's final tables, written unit by unit and read back in batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.core.intervals import BlockSums
from ppl.scoring.figures import Figures, run_starts
from ppl.storage.files import BLOCKS, DOCUMENTS, TOKENS, atomic, reading

_WHOLE, _REAL, _TEXT = pa.int64(), pa.float64(), pa.string()
_SCHEMAS = {
    DOCUMENTS: pa.schema({"index": _WHOLE, "id": _TEXT, "nll": _REAL, "tokens": _WHOLE, "perplexity": _REAL}),
    BLOCKS: pa.schema({"block": _WHOLE, "nll": _REAL, "tokens": _WHOLE, "bytes": _WHOLE}),
    TOKENS: pa.schema(
        {
            "index": _WHOLE,
            "position": _WHOLE,
            "token": _WHOLE,
            "text": _TEXT,
            "offset": _WHOLE,
            "bytes": _WHOLE,
        }
        | {"context": _WHOLE, "logprob": _REAL, "entropy": pa.float32(), "rank": _WHOLE, "argmax": _WHOLE}
    ),
}
_GROUP_ROWS = 1 << 16


class _RowGroups:
    """Gathers small tables into row groups of a size that reads well."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self._waiting: list[pa.Table] = []

    def add(self, columns: dict[str, object]) -> None:
        self._waiting.append(pa.table(columns, schema=self._writer.schema))
        if sum(map(len, self._waiting)) >= _GROUP_ROWS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting))
        self._waiting = []


class Tables:
    """Writes one model's final tables, a unit at a time."""

    def __init__(self, tables: dict[str, _RowGroups], token_text: Callable[[int], str] | None) -> None:
        self._tables = tables
        self._token_text = cache(token_text or (lambda _: None))
        # A block can reach into the next unit, so a unit's last block is written with the next.
        self._open_block = Figures({name: np.zeros(0, int) for name in _SCHEMAS[BLOCKS].names})

    def add(self, documents: pa.Table, in_text_order: Iterable[Figures]) -> None:
        nll, tokens = sums = np.zeros((2, len(documents)))
        for figures in in_text_order:
            owners = np.searchsorted(documents["index"].to_numpy(), figures["document"])
            sums += [np.bincount(owners, figures[name], len(documents)) for name in ("nll", "tokens")]
            self._add_blocks(figures)
            if TOKENS in self._tables:
                self._add_tokens(figures)
        self._add_documents(documents, nll, tokens)

    def finish(self) -> None:
        self._tables[BLOCKS].add(dict(self._open_block.columns))
        for table in self._tables.values():
            table.flush()

    def _add_documents(self, documents: pa.Table, nll: np.ndarray, tokens: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            perplexity = pa.array(np.exp(nll / tokens), mask=tokens == 0)
        sums = {"nll": nll, "tokens": tokens.astype(np.int64), "perplexity": perplexity}
        self._tables[DOCUMENTS].add({"index": documents["index"], "id": documents["id"]} | sums)

    def _add_blocks(self, figures: Figures) -> None:
        rows = {
            name: np.concatenate([last, figures[name]]) for name, last in self._open_block.columns.items()
        }
        starts = run_starts(rows["block"])
        sums = {name: np.add.reduceat(column, starts) for name, column in rows.items()}
        blocks = Figures(sums | {"block": rows["block"][starts]})
        self._tables[BLOCKS].add(dict(blocks.take(slice(-1)).columns))
        self._open_block = blocks.take(slice(-1, None))

    def _add_tokens(self, figures: Figures) -> None:
        ids, places = np.unique(figures["token"], return_inverse=True)
        texts = pa.array(map(self._token_text, ids.tolist()), _TEXT).take(places)
        columns = figures.columns | {
            "index": figures["document"],
            "logprob": 0.0 - figures["nll"],
            "text": texts,
        }
        self._tables[TOKENS].add({name: columns[name] for name in _SCHEMAS[TOKENS].names})


@contextmanager
def writing_tables(
    folder: Path, scratch: Path, save_tokens: bool, token_text: Callable[[int], str] | None
) -> Iterator[Tables]:
    with ExitStack() as stack:
        opened = {}
        for name in (DOCUMENTS, BLOCKS, TOKENS) if save_tokens else (DOCUMENTS, BLOCKS):
            file = stack.enter_context(atomic(folder / name, scratch))
            opened[name] = _RowGroups(stack.enter_context(pq.ParquetWriter(file, _SCHEMAS[name])))
        tables = Tables(opened, token_text)
        yield tables
        tables.finish()


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with reading(path), path.open("rb") as stream, pq.ParquetFile(stream) as file:
        yield from file.iter_batches(columns=_SCHEMAS[path.name].names, use_threads=False)


def read_blocks(folder: Path) -> BlockSums:
    sums = BlockSums()
    for batch in read_batches(folder / BLOCKS):
        sums.add(*(batch[name].to_numpy() for name in ("block", "nll", "tokens", "bytes")))
    return sums
