"""The work of an unfinished run: a folder for each chunk, and a file for each second or so of scoring."""

import hashlib
import io
import json
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.errors import PplError, option
from ppl.inputs.chunks import CHUNKS_PER_SHARD, Chunk
from ppl.scoring.counts import Counts
from ppl.scoring.token_table import TARGETS, TokenTable
from ppl.storage.files import PARTS, atomic
from ppl.storage.saved_totals import as_columns
from ppl.storage.tables import listed_documents

# With two models, the names of the first one's columns begin with this.
_BASE = "base_"
_DOCUMENTS = "documents"


@dataclass(frozen=True)
class SavedWork:
    """What one run has saved of one chunk. Its counts are None if no part has them."""

    # What is added to the saved indices, which count from the start of the shard.
    first_document: int
    counts: Counts | None
    # Each sound part, with the windows that are taken from it. No window is taken twice.
    parts: dict[Path, np.ndarray]

    @property
    def windows(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *self.parts.values()])

    @property
    def is_whole(self) -> bool:
        return self.counts is not None and len(self.windows) == self.counts.windows

    def tokens(self, windows: np.ndarray) -> Iterator[TokenTable]:
        """The saved tokens of these windows, in the text's order. Only a few parts are in memory at once."""
        windows = np.sort(windows)
        step = max(map(len, self.parts.values()), default=1) or 1
        bounds = {path: (own.min(), own.max()) for path, own in self.parts.items() if len(own)}
        for wanted in (windows[start : start + step] for start in range(0, len(windows), step)):
            near = (path for path, (low, high) in bounds.items() if low <= wanted[-1] and wanted[0] <= high)
            tables = [self._take(path, np.intersect1d(self.parts[path], wanted)) for path in near]
            if not all("context" in table for table in tables):
                # The run may have begun with a breakdown, and gone on without.
                tables = [table.compacted() for table in tables if len(table)]
            yield TokenTable.concatenate(tables).in_text_order()

    def _take(self, path: Path, windows: np.ndarray) -> TokenTable:
        if (table := read_part(path)) is None:
            raise _work_missing(path.parent)
        tokens = _shifted(TokenTable(_by_model(table)), self.first_document)
        return tokens.take(np.isin(tokens["window"], windows))


class Parts:
    """Reads and writes the `parts` folder of an unfinished run."""

    def __init__(self, folder: Path, mark: str) -> None:
        self._root, self._mark = folder / PARTS, mark
        # Whether this process has saved any token's scores.
        self.has_saved = False
        # A sync tool may have left a copy of a folder, under a name such as "00000001 (1)".
        names = {path.parent.name for path in self._root.glob(f"*/{self._pattern(_DOCUMENTS)}")}
        self.begun = sorted(int(name) for name in names if name.isdecimal())

    def verify(self, chunks: Iterator[Chunk], shard: int) -> Iterator[tuple[Chunk, bool]]:
        """Check a shard's chunks against the saved digests. Each comes with whether it is known to be right.

        A digest covers its shard up to there, so a chunk that has none is proved only by a later one's.
        """
        low, high = (bisect_left(self.begun, at * CHUNKS_PER_SHARD) for at in (shard, shard + 1))
        ahead = self.begun[low:high][::-1]
        for chunk in chunks:
            if ahead and ahead[-1] < chunk.number:
                break
            saved = self._read(ahead.pop(), _DOCUMENTS) if ahead and ahead[-1] == chunk.number else None
            if saved is not None and saved.schema.metadata[b"digest"].decode() != chunk.digest:
                raise another_input(self._root.parent, _changed_file(saved, listed_documents(chunk)))
            yield chunk, saved is not None or not ahead
        if ahead:
            saved = self._read(ahead[-1], _DOCUMENTS)
            raise another_input(self._root.parent, saved and _changed_file(saved, saved[:0]))

    def begin(self, chunk: Chunk) -> None:
        """Save the chunk's digest and its documents, before any of its scores."""
        self._replace(chunk.number, _DOCUMENTS, listed_documents(chunk))

    def save(self, chunk: Chunk, run: int, counts: Counts | None, tokens: TokenTable) -> None:
        """Save scored tokens as a part. A long text has no counts until all of it is tokenized."""
        columns = _flat(_shifted(tokens, -chunk.shard.first_document).columns)
        table = pa.table(columns, metadata={"facts": json.dumps(counts and asdict(counts))})
        write_part(self._folder(chunk.number), f"{run}-{self._mark}", table)
        self.has_saved |= len(tokens) > 0

    def save_metrics(self, chunk: Chunk, run: int, metrics: Mapping[str, np.ndarray]) -> None:
        """Save the metrics of these documents, which may be only some of their chunk's."""
        table = pa.table({"document": chunk.indices - chunk.shard.first_document} | _flat(metrics))
        write_part(self._folder(chunk.number), f"metrics{run}-{self._mark}", table)

    def load(self, chunk: int, first_document: int, run: int, needs: Collection[str]) -> SavedWork:
        """Find a chunk's saved work. A part that lacks a column in `needs` does not count, and is scored again."""
        counts, parts = None, {}
        seen: set[int] = set()
        for path in sorted(self._folder(chunk).glob(self._pattern(str(run)))):
            table = read_part(path, ["window", *needs])
            if table is not None and (not len(table) or {*needs} <= {*table.column_names}):
                if facts := json.loads(table.schema.metadata[b"facts"]):
                    counts = Counts(**facts)
                # A process that outlived its run may have saved windows that the next run scored as well.
                windows = set(np.unique(table["window"]).tolist()) - seen
                parts[path] = np.array(sorted(windows), int)
                seen |= windows
        return SavedWork(first_document, counts, parts)

    def read_documents(self, chunk: int) -> pa.Table:
        if (documents := self._read(chunk, _DOCUMENTS)) is None:
            raise self.missing_error(chunk)
        return documents

    def read_metrics(self, chunk: int, run: int, documents: pa.Table) -> dict[str, np.ndarray]:
        """One run's metrics of all the documents of a chunk, whichever processes and attempts saved them."""
        parts = list(filter(None, map(read_part, self._folder(chunk).glob(self._pattern(f"metrics{run}")))))
        saved = _by_model(pa.concat_tables(parts)) if parts else {"document": np.zeros(0)}
        indices, rows = np.unique(saved.pop("document"), return_index=True)
        if not np.array_equal(indices, documents["index"]):
            raise self.missing_error(chunk)
        return {name: column[rows] for name, column in saved.items()}

    def save_totals(self, rows: Iterable[Mapping[str, np.ndarray]]) -> str:
        """Save this process's rows of totals.parquet, and return the part's name. Machines may mount it elsewhere."""
        table = pa.concat_tables([pa.table(dict(columns)) for columns in rows])
        return write_part(self._folder(0), f"totals-{self._mark}", table).name

    def read_totals(self, names: Iterable[str]) -> Iterator[dict[str, np.ndarray]]:
        for name in names:
            if (table := read_part(self._folder(0) / name)) is None:
                raise self.missing_error(0)
            yield as_columns(table)

    def missing_error(self, chunk: int) -> PplError:
        return _work_missing(self._folder(chunk))

    def _replace(self, chunk: int, stem: str, table: pa.Table) -> None:
        """Save a chunk's documents anew, since an earlier attempt may have had other groups or paths."""
        saved = self._read(chunk, stem)
        if saved is None or not saved.equals(table, check_metadata=True):
            earlier = set(self._folder(chunk).glob(self._pattern(stem)))
            for path in earlier - {write_part(self._folder(chunk), f"{stem}-{self._mark}", table)}:
                path.unlink(missing_ok=True)

    def _read(self, chunk: int, stem: str) -> pa.Table | None:
        tables = map(read_part, self._folder(chunk).glob(self._pattern(stem)))
        return next((table for table in tables if table is not None), None)

    def _pattern(self, stem: str) -> str:
        return f"{stem}-{self._mark}-*.parquet"

    def _folder(self, number: int) -> Path:
        return self._root / f"{number:08}"


def write_part(folder: Path, stem: str, table: pa.Table) -> Path:
    """Save a part, under a name that ends with its checksum."""
    content = io.BytesIO()
    pq.write_table(table, content, write_statistics=False)
    path = folder / f"{stem}-{hashlib.sha256(content.getbuffer()).hexdigest()}.parquet"
    with atomic(path, folder.parent) as file:
        file.write(content.getbuffer())
    return path


def read_part(path: Path, columns: list[str] | None = None) -> pa.Table | None:
    """Read a part. A damaged part counts as missing, so its work is done again."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if not path.stem.endswith(hashlib.sha256(content).hexdigest()):
        return None
    with pq.ParquetFile(pa.BufferReader(content)) as file:
        return file.read(columns and list(dict.fromkeys(columns)), use_threads=False)


def _work_missing(folder: Path) -> PplError:
    return PplError(
        f'Part of the work is missing from "{folder}". Run the same command again, which scores what is missing.'
    )


def another_input(folder: Path, file: str | None = None) -> PplError:
    where = "" if file is None else f" {file} is not as it was."
    return PplError(
        f'"{folder}" holds a run on another text, or on the same one with other rows or ids.{where} '
        f"Give the same input and input options to resume it, or choose another {option('out')} folder."
    )


def _changed_file(saved: pa.Table, present: pa.Table) -> str | None:
    """The file of the first document that differs. If that begins a file on one side only, it is the file before."""
    if "checksum" not in saved.column_names:
        return None
    names = ["file", "index", "id", "checksum"]
    last_file = None
    for rows in zip_longest(*(table.select(names).to_pylist() for table in (saved, present))):
        files = [row.pop("file") for row in rows if row]
        if rows[0] != rows[1]:
            return last_file if last_file in files else files[0]
        last_file = files[-1]
    return last_file


def _shifted(tokens: TokenTable, by: int) -> TokenTable:
    return TokenTable(tokens.columns | {"document": tokens["document"] + by})


def _flat(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    flat = {name: column for name, column in columns.items() if column.ndim == 1}
    for name in (name for name in columns if name not in flat):
        flat |= dict(zip((_BASE + name, name)[-columns[name].shape[1] :], columns[name].T, strict=True))
    return flat


def _by_model(table: pa.Table) -> dict[str, np.ndarray]:
    flat = {name: table[name].to_numpy() for name in table.column_names}
    return {
        name: column
        if name in TARGETS
        else np.stack([flat[it] for it in (_BASE + name, name) if it in flat], 1)
        for name, column in flat.items()
        if not name.startswith(_BASE)
    }
