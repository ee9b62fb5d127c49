"""One model's final tables, written chunk by chunk and read back in batches."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.core.intervals import FILE_SHIFT, BlockSums
from ppl.inputs.chunks import Chunk
from ppl.inputs.ledger import Ledger
from ppl.scoring.token_table import TokenTable
from ppl.storage.files import BLOCKS, DOCUMENTS, TOKENS, TOTALS, atomic
from ppl.storage.integrity import open_table, reading_table, seal, seal_metadata

_WHOLE, _REAL, _TEXT = pa.int64(), pa.float64(), pa.string()
_SCHEMAS = {
    DOCUMENTS: pa.schema({"index": _WHOLE, "id": _TEXT, "nll": _REAL, "tokens": _WHOLE, "perplexity": _REAL}),
    BLOCKS: pa.schema(
        {"block": _WHOLE, "file": _WHOLE, "nll": _REAL, "tokens": _WHOLE, "bytes": _WHOLE, "kl": _REAL}
    ),
    TOTALS: pa.schema(
        {
            "group": _WHOLE,
            "by_document": pa.bool_(),
            "key": _WHOLE,
            "nll": _REAL,
            "tokens": _REAL,
            "bytes": _REAL,
        }
    ),
    TOKENS: pa.schema(
        {"index": _WHOLE, "position": _WHOLE, "token": _WHOLE, "text": _TEXT}
        | {"offset": _WHOLE, "bytes": _WHOLE, "context": _WHOLE}
        | {"logprob": _REAL, "entropy": pa.float32(), "rank": _WHOLE, "argmax": _WHOLE}
    ),
}
_GROUP_ROWS = 1 << 16
_READING, NOTE = b"reading", b"note"

# Appends a table to a file. Of a mapping, it takes the columns of the file's schema.
_Append = Callable[[pa.Table | Mapping[str, object]], None]


def listed_documents(chunk: Chunk) -> pa.Table:
    """The columns of a chunk's documents that are known before they are scored, counted from the start of its shard."""
    documents, origins = chunk.documents, [document.origin for document in chunk.documents]
    columns = {
        "index": pa.array(chunk.indices - chunk.shard.first_document),
        "id": pa.array([document.id for document in documents], _TEXT),
        "file": pa.array([document.file for document in documents], _TEXT),
        "line": pa.array([document.line for document in documents], _WHOLE),
        "row": pa.array([origin.row - chunk.shard.first_row for origin in origins], _WHOLE),
        "checksum": pa.array([origin.checksum for origin in origins], pa.uint32()),
    }
    if chunk.groupings:
        kind = pa.struct([(name, _TEXT) for name in chunk.groupings])
        columns["groups"] = pa.array([origin.groups for origin in origins], kind)
    return pa.table(columns, metadata={b"digest": chunk.digest, _READING: json.dumps(chunk.reading or {})})


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """The table with other values in some of its columns."""
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, [values])
    return table


def derive_columns(nll: np.ndarray, tokens: np.ndarray, size: np.ndarray) -> dict[str, Any]:
    """The columns of documents.parquet that follow from each document's sums."""
    with np.errstate(all="ignore"):
        perplexity = pa.array(np.exp(nll / tokens), mask=tokens == 0)
        mean_nll = pa.array(nll / tokens, mask=tokens == 0)
        bits_per_byte = pa.array(nll / size / np.log(2), mask=size == 0)
    return {
        "nll": nll,
        "tokens": tokens.astype(np.int64),
        "perplexity": perplexity,
        "bytes": size.astype(np.int64),
        "mean_nll": mean_nll,
        "bits_per_byte": bits_per_byte,
    }


class Tables:
    """Writes one model's final tables, a chunk at a time."""

    def __init__(
        self, append: dict[str, _Append], token_text: Callable[[int], str] | None, ledger: Ledger
    ) -> None:
        self._append, self._first_blocks = append, ledger.firsts("blocks")
        self._token_text = cache(token_text or (lambda _: None))
        # A block can reach into the next chunk, so the last block waits for the scores that follow.
        self._open_block = TokenTable.concatenate([])

    def add(
        self, documents: pa.Table, in_text_order: Iterable[TokenTable], metrics: Mapping[str, np.ndarray]
    ) -> None:
        sums = np.zeros((3, len(documents)))
        for scores in in_text_order:
            sums += list(scores.sum_by_document(documents["index"].to_numpy()).values())
            blocks = TokenTable.concatenate([self._open_block, scores]).compacted(by=["block"])
            self._add_blocks(blocks.take(slice(-1)))
            self._open_block = blocks.take(slice(-1, None))
            if TOKENS in self._append:
                self._add_tokens(scores)
        listed = dict(zip(documents.column_names, documents.columns, strict=True))
        columns = {"index": listed["index"], "id": listed["id"]} | derive_columns(*sums) | listed
        columns |= {name: pa.array(values, from_pandas=True) for name, values in metrics.items()}
        self._append[DOCUMENTS](pa.table(columns, metadata={_READING: documents.schema.metadata[_READING]}))

    def finish(self) -> None:
        self._add_blocks(self._open_block)

    def _add_blocks(self, blocks: TokenTable) -> None:
        files, within = np.divmod(blocks["block"], 1 << FILE_SHIFT)
        self._append[BLOCKS](blocks.columns | {"block": self._first_blocks(files) + within, "file": files})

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
    ledger: Ledger,
) -> Iterator[Tables]:
    """Open each model's final tables. `results` are the contents of the result.json of each."""
    names = (DOCUMENTS, BLOCKS, TOKENS) if save_tokens else (DOCUMENTS, BLOCKS)
    with ExitStack() as stack:
        append = {name: stack.enter_context(appending(folder / name, scratch, results)) for name in names}
        tables = Tables(append, token_text, ledger)
        yield tables
        tables.finish()


@contextmanager
def appending(
    path: Path, scratch: Path, results: Sequence[Mapping[str, Any]], note: bytes = b""
) -> Iterator[_Append]:
    """Writes a sealed table, and gathers small ones into row groups that read well. `note` goes into its footer."""
    waiting = [_SCHEMAS[path.name].empty_table()]
    writer = None

    def flush() -> None:
        nonlocal writer
        table = pa.concat_tables(waiting)
        if writer is None:
            writer = stack.enter_context(pq.ParquetWriter(file, table.schema))
            # The seal is looked for near the end, so it comes after a note of any length.
            writer.add_key_value_metadata(({NOTE: note} if note else {}) | seal_metadata(results))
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
    """Read a table, by default with all its columns. Call `read_result` first, to check it."""
    with reading_table(path) as stream, open_table(stream) as file:
        yield from file.iter_batches(columns=columns, use_threads=False)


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
