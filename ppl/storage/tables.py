"""One model's final tables, written unit by unit and read back in batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.core.intervals import BlockSums
from ppl.scoring.figures import Figures
from ppl.storage.files import BLOCKS, DOCUMENTS, TOKENS, atomic, reading

_WHOLE, _REAL, _TEXT = pa.int64(), pa.float64(), pa.string()
_SCHEMAS = {
    DOCUMENTS: pa.schema({"index": _WHOLE, "id": _TEXT, "nll": _REAL, "tokens": _WHOLE, "perplexity": _REAL}),
    BLOCKS: pa.schema({"block": _WHOLE, "nll": _REAL, "tokens": _WHOLE, "bytes": _WHOLE}),
    TOKENS: pa.schema(
        {"index": _WHOLE, "position": _WHOLE, "token": _WHOLE, "text": _TEXT}
        | {"offset": _WHOLE, "bytes": _WHOLE, "context": _WHOLE}
        | {"logprob": _REAL, "entropy": pa.float32(), "rank": _WHOLE, "argmax": _WHOLE}
    ),
}
_GROUP_ROWS = 1 << 16

# Appends rows to a file. It takes the columns of the file's schema, and ignores any others.
_Append = Callable[[Mapping[str, object]], None]


class Tables:
    """Writes one model's final tables, a unit at a time."""

    def __init__(self, append: dict[str, _Append], token_text: Callable[[int], str] | None) -> None:
        self._append = append
        self._token_text = cache(token_text or (lambda _: None))
        # A block can reach into the next unit, so the last block waits for the figures that follow.
        self.open_block = Figures.concatenate([])

    def add(self, documents: pa.Table, in_text_order: Iterable[Figures]) -> None:
        nll, tokens = sums = np.zeros((2, len(documents)))
        for figures in in_text_order:
            owners = np.searchsorted(documents["index"].to_numpy(), figures["document"])
            sums += [np.bincount(owners, figures[name], len(documents)) for name in ("nll", "tokens")]
            blocks = Figures.concatenate([self.open_block, figures]).compacted(by=["block"])
            self._append[BLOCKS](blocks.take(slice(-1)).columns)
            self.open_block = blocks.take(slice(-1, None))
            if TOKENS in self._append:
                self._add_tokens(figures)
        with np.errstate(all="ignore"):
            perplexity = pa.array(np.exp(nll / tokens), mask=tokens == 0)
        columns = {"nll": nll, "tokens": tokens.astype(np.int64), "perplexity": perplexity}
        self._append[DOCUMENTS]({"index": documents["index"], "id": documents["id"]} | columns)

    def _add_tokens(self, figures: Figures) -> None:
        ids, places = np.unique(figures["token"], return_inverse=True)
        texts = pa.array(map(self._token_text, ids.tolist()), _TEXT).take(places)
        columns = {"index": figures["document"], "logprob": 0.0 - figures["nll"], "text": texts}
        self._append[TOKENS](figures.columns | columns)


@contextmanager
def writing_tables(
    folder: Path, scratch: Path, save_tokens: bool, token_text: Callable[[int], str] | None
) -> Iterator[Tables]:
    names = (DOCUMENTS, BLOCKS, TOKENS) if save_tokens else (DOCUMENTS, BLOCKS)
    with ExitStack() as stack:
        append = {name: stack.enter_context(_appending(folder / name, scratch)) for name in names}
        tables = Tables(append, token_text)
        yield tables
        append[BLOCKS](tables.open_block.columns)


@contextmanager
def _appending(path: Path, scratch: Path) -> Iterator[_Append]:
    """Gathers small tables into row groups of a size that reads well."""
    waiting: list[pa.Table] = []
    with atomic(path, scratch) as file, pq.ParquetWriter(file, _SCHEMAS[path.name]) as writer:

        def append(columns: Mapping[str, object]) -> None:
            waiting.append(pa.table(columns, schema=writer.schema))
            if sum(map(len, waiting)) >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(waiting))
                waiting.clear()

        yield append
        if waiting:
            writer.write_table(pa.concat_tables(waiting))


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with reading(path), path.open("rb") as stream, pq.ParquetFile(stream) as file:
        yield from file.iter_batches(columns=_SCHEMAS[path.name].names, use_threads=False)


def read_blocks(folder: Path) -> BlockSums:
    sums = BlockSums()
    for batch in read_batches(folder / BLOCKS):
        sums.add(*(batch[name].to_numpy() for name in ("block", "nll", "tokens", "bytes")))
    return sums
