"""One model's final tables, written chunk by chunk and read back in batches."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.core.intervals import BlockSums
from ppl.inputs.corpus import Chunk
from ppl.scoring.token_table import TokenTable
from ppl.storage.files import BLOCKS, DOCUMENTS, TOKENS, atomic
from ppl.storage.integrity import reading_table, seal, seal_metadata

_WHOLE, _REAL, _TEXT = pa.int64(), pa.float64(), pa.string()
_SCHEMAS = {
    DOCUMENTS: pa.schema({"index": _WHOLE, "id": _TEXT, "nll": _REAL, "tokens": _WHOLE, "perplexity": _REAL}),
    BLOCKS: pa.schema({"block": _WHOLE, "nll": _REAL, "tokens": _WHOLE, "bytes": _WHOLE, "kl": _REAL}),
    TOKENS: pa.schema(
        {"index": _WHOLE, "position": _WHOLE, "token": _WHOLE, "text": _TEXT}
        | {"offset": _WHOLE, "bytes": _WHOLE, "context": _WHOLE}
        | {"logprob": _REAL, "entropy": pa.float32(), "rank": _WHOLE, "argmax": _WHOLE}
    ),
}
_GROUP_ROWS = 1 << 16
_READING = b"reading"

# Appends a table to a file. Of a mapping, it takes the columns of the file's schema.
_Append = Callable[[pa.Table | Mapping[str, object]], None]


def listed_documents(chunk: Chunk) -> pa.Table:
    """The columns of a chunk's documents that are known before they are scored."""
    documents, origins = chunk.documents, [document.origin for document in chunk.documents]
    columns = {
        "index": pa.array([document.index for document in documents], _WHOLE),
        "id": pa.array([document.id for document in documents], _TEXT),
        "file": pa.array([document.file for document in documents], _TEXT),
        "line": pa.array([document.line for document in documents], _WHOLE),
        "row": pa.array([origin.row for origin in origins], _WHOLE),
        "checksum": pa.array([origin.checksum for origin in origins], pa.uint32()),
    }
    if chunk.groupings:
        kind = pa.struct([(grouping.field, _TEXT) for grouping in chunk.groupings])
        columns["groups"] = pa.array([origin.groups for origin in origins], kind)
    facts = {b"shard": json.dumps(astuple(chunk.shard)), _READING: json.dumps(chunk.reading or {})}
    return pa.table(columns, metadata={b"digest": chunk.digest} | facts)


class Tables:
    """Writes one model's final tables, a chunk at a time."""

    def __init__(self, append: dict[str, _Append], token_text: Callable[[int], str] | None) -> None:
        self._append = append
        self._token_text = cache(token_text or (lambda _: None))
        # A block can reach into the next chunk, so the last block waits for the scores that follow.
        self.open_block = TokenTable.concatenate([])

    def add(
        self, documents: pa.Table, in_text_order: Iterable[TokenTable], metrics: Mapping[str, np.ndarray]
    ) -> None:
        nll, tokens, size = sums = np.zeros((3, len(documents)))
        for scores in in_text_order:
            sums += list(scores.sum_by_document(documents["index"].to_numpy()).values())
            blocks = TokenTable.concatenate([self.open_block, scores]).compacted(by=["block"])
            self._append[BLOCKS](blocks.take(slice(-1)).columns)
            self.open_block = blocks.take(slice(-1, None))
            if TOKENS in self._append:
                self._add_tokens(scores)
        with np.errstate(all="ignore"):
            perplexity = pa.array(np.exp(nll / tokens), mask=tokens == 0)
            mean_nll = pa.array(nll / tokens, mask=tokens == 0)
            bits_per_byte = pa.array(nll / size / np.log(2), mask=size == 0)
        listed = dict(zip(documents.column_names, documents.columns, strict=True))
        columns = {
            "index": listed["index"],
            "id": listed["id"],
            "nll": nll,
            "tokens": tokens.astype(np.int64),
        }
        columns |= {"perplexity": perplexity, "bytes": size.astype(np.int64)} | listed
        columns |= {"mean_nll": mean_nll, "bits_per_byte": bits_per_byte}
        columns |= {name: pa.array(values, from_pandas=True) for name, values in metrics.items()}
        self._append[DOCUMENTS](pa.table(columns, metadata={_READING: documents.schema.metadata[_READING]}))

    def _add_tokens(self, scores: TokenTable) -> None:
        ids, places = np.unique(scores["token"], return_inverse=True)
        texts = pa.array(map(self._token_text, ids.tolist()), _TEXT).take(places)
        columns = {"index": scores["document"], "logprob": 0.0 - scores["nll"], "text": texts}
        self._append[TOKENS](scores.columns | columns)


@contextmanager
def writing_tables(
    folder: Path,
    scratch: Path,
    save_tokens: bool,
    token_text: Callable[[int], str] | None,
    results: Sequence[Mapping[str, Any]],
) -> Iterator[Tables]:
    """Open each model's final tables. `results` are the contents of the result.json of each."""
    names = (DOCUMENTS, BLOCKS, TOKENS) if save_tokens else (DOCUMENTS, BLOCKS)
    with ExitStack() as stack:
        append = {name: stack.enter_context(_appending(folder / name, scratch, results)) for name in names}
        tables = Tables(append, token_text)
        yield tables
        append[BLOCKS](tables.open_block.columns)


@contextmanager
def _appending(path: Path, scratch: Path, results: Sequence[Mapping[str, Any]]) -> Iterator[_Append]:
    """Gathers small tables into row groups of a size that reads well."""
    waiting: list[pa.Table] = []
    writer = None

    def flush() -> None:
        nonlocal writer
        table = pa.concat_tables(waiting)
        if writer is None:
            writer = stack.enter_context(pq.ParquetWriter(file, table.schema))
            writer.add_key_value_metadata(seal_metadata(results))
        if len(table):
            writer.write_table(table)
        waiting.clear()

    def append(columns: pa.Table | Mapping[str, object]) -> None:
        if not isinstance(columns, pa.Table):
            schema = pa.schema(each for each in _SCHEMAS[path.name] if each.name in columns)
            columns = pa.table(columns, schema=schema)
        # An empty table may lack a column that the others have.
        waiting[:] = [*filter(len, [*waiting, columns])] or [columns]
        if sum(map(len, waiting)) >= _GROUP_ROWS:
            flush()

    with atomic(path, scratch) as file:
        with ExitStack() as stack:
            yield append
            if waiting:
                flush()
        file.flush()
        seal(Path(file.name))


def read_batches(path: Path, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Read a table, by default the columns that all such tables have. Call `read_result` first, to check it."""
    with reading_table(path) as stream, pq.ParquetFile(stream, pre_buffer=False) as file:
        yield from file.iter_batches(columns=columns or _SCHEMAS[path.name].names, use_threads=False)


def read_reading(folder: Path) -> dict[str, Any]:
    """How the run's input was read. It is empty if that is not recorded, as for Python objects."""
    with reading_table(folder / DOCUMENTS) as stream:
        return dict(json.loads((pq.read_schema(stream).metadata or {}).get(_READING, "{}")))


def read_blocks(folder: Path, column: str = "nll") -> BlockSums:
    """The sums of a column by block. They are empty if the table lacks it, as most lack `kl`."""
    sums, names = BlockSums(), ("block", column, "tokens", "bytes")
    for batch in read_batches(folder / BLOCKS, names):
        if column in batch.schema.names:
            sums.add(*(batch[name].to_numpy() for name in names))
    return sums
