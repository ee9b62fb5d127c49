"""The work of an unfinished run: a folder for each chunk, and a file for each second or so of scoring."""

import hashlib
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.errors import PplError, option
from ppl.inputs.corpus import Chunk
from ppl.scoring.run import Run
from ppl.scoring.token_table import TokenTable
from ppl.scoring.window_table import Counts
from ppl.storage.files import PARTS, atomic
from ppl.storage.integrity import check_footer
from ppl.storage.states import StatesWriter
from ppl.storage.tables import listed_documents

# A part has a column for each of these and each model. The base model's names begin with "base_".
_BY_MODEL = ("nll", "squares", "entropy", "rank", "argmax", "kl")
_PREFIXES = ("base_", "")
_DOCUMENTS = "documents"
_CHECKSUM = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class SavedWork:
    """What is saved of one chunk on one run. Its counts are None if no part has them."""

    counts: Counts | None
    models: int
    # Each sound part, with the windows that are taken from it. No window is taken twice.
    parts: dict[Path, np.ndarray]

    @property
    def windows(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *self.parts.values()])

    @property
    def is_whole(self) -> bool:
        return self.counts is not None and len(self.windows) == self.counts.windows

    def scores(self, windows: np.ndarray) -> Iterator[TokenTable]:
        """Those of these windows, in the text's order. Only a few parts are in memory at once."""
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
        if (table := _read(path)) is None:
            raise _work_missing(path.parent)
        scores = _figures(table, self.models)
        return scores.take(np.isin(scores["window"], windows))


class Parts:
    """Reads and writes the `parts` folder of an unfinished run."""

    def __init__(self, folder: Path, mark: str | None, runs: Sequence[Run]) -> None:
        self._root = folder / PARTS
        self._runs = runs
        self._mark = "" if mark is None else f"-{mark}"
        self._lists = f"{_DOCUMENTS}{self._mark}*.parquet"
        # Whether this process has saved any token's figures.
        self.has_saved = False
        # Saves the run's hidden states too, if it is to be a reference.
        self.states: StatesWriter | None = None
        # A breakdown needs a row for each token. Parts that hold only sums are then scored again.
        self.by_token = False
        # The digests are cumulative, so a chunk's vouches for all before it.
        begun = (int(path.parent.name) for path in self._root.glob(f"{'[0-9]' * 8}/{self._lists}"))
        self.last_begun = max(begun, default=-1)

    def verified(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """The same chunks, checked against the saved digests. One that has none waits for a later one's."""
        waiting: list[Chunk] = []
        reached = -1
        for chunk in chunks:
            reached = chunk.number
            waiting.append(chunk)
            documents = self._documents(reached) if reached <= self.last_begun else None
            if documents is not None and documents.schema.metadata[b"digest"].decode() != chunk.digest:
                raise another_input(self._root.parent)
            if documents is not None or reached >= self.last_begun:
                yield from waiting
                waiting.clear()
        if reached < self.last_begun:
            raise another_input(self._root.parent)

    def begin(self, chunk: Chunk) -> None:
        """Save the chunk's digest and its documents, before any of its figures.

        An earlier attempt may have had other groups or paths. Its list is then replaced.
        """
        table = listed_documents(chunk)
        saved = self._documents(chunk.number)
        if saved is None or not saved.equals(table, check_metadata=True):
            earlier = set(self._folder(chunk.number).glob(self._lists))
            for path in earlier - {self._write(chunk.number, _DOCUMENTS, table)}:
                path.unlink(missing_ok=True)

    def save(self, chunk: int, run: int, counts: Counts | None, scores: TokenTable) -> None:
        """A long text has no counts until all of it is tokenized."""
        models = len(self._runs[run].loaded)
        if len(scores) and models == 1 and not (self._runs[run].statistics or self.by_token):
            scores = scores.compacted()
        table = pa.table(_flat_columns(scores), metadata={"facts": json.dumps(counts and asdict(counts))})
        self._write(chunk, str(run), table)
        self.has_saved |= len(scores) > 0

    def load(self, chunk: int, run: int) -> SavedWork:
        counts, parts = None, {}
        seen: set[int] = set()
        for path in sorted(self._folder(chunk).glob(f"{run}{self._mark}-*.parquet")):
            if (table := _read(path, ["window", "context"])) is not None:
                if self.by_token and len(table) and "context" not in table.column_names:
                    continue
                if facts := json.loads(table.schema.metadata[b"facts"]):
                    counts = Counts(**facts)
                # A process that outlived its run may have saved windows that the next run scored as well.
                windows = set(np.unique(table["window"]).tolist()) - seen
                parts[path] = np.array(sorted(windows), int)
                seen |= windows
        return SavedWork(counts, len(self._runs[run].loaded), parts)

    def finished(self, chunk: int) -> tuple[pa.Table, list[SavedWork]]:
        """A chunk's documents, and its work on each run."""
        documents = self._documents(chunk)
        saved = [self.load(chunk, run) for run in range(len(self._runs))]
        if documents is None or not all(work.is_whole for work in saved):
            raise _work_missing(self._folder(chunk))
        return documents, saved

    def _documents(self, chunk: int) -> pa.Table | None:
        tables = map(_read, self._folder(chunk).glob(self._lists))
        return next((table for table in tables if table is not None), None)

    def _folder(self, number: int) -> Path:
        return self._root / f"{number:08}"

    def _write(self, chunk: int, stem: str, table: pa.Table) -> Path:
        """The file's name holds its checksum, which covers the footer too."""
        content = io.BytesIO()
        pq.write_table(table, content, write_page_checksum=True, write_statistics=False)
        checksum = hashlib.sha256(content.getbuffer()).hexdigest()
        path = self._folder(chunk) / f"{stem}{self._mark}-{checksum}.parquet"
        with atomic(path, self._root) as file:
            file.write(content.getbuffer())
        return path


def _work_missing(folder: Path) -> PplError:
    return PplError(
        f'Part of the work is missing from "{folder}". Run the same command again, which scores what is missing.'
    )


def another_input(folder: Path) -> PplError:
    return PplError(
        f'"{folder}" holds a run on another text, or on the same one with other rows or ids. '
        f"Give the same input and input options to resume it, or choose another {option('out')} folder."
    )


def _flat_columns(scores: TokenTable) -> dict[str, np.ndarray]:
    columns = {name: column for name, column in scores.columns.items() if column.ndim == 1}
    for name, column in scores.columns.items():
        if column.ndim == 2:
            prefixes = _PREFIXES[-column.shape[1] :]
            columns |= {prefix + name: own for prefix, own in zip(prefixes, column.T, strict=True)}
    return columns


def _figures(table: pa.Table, models: int) -> TokenTable:
    columns = {name: table[name].to_numpy() for name in table.column_names if name != "misses"}
    if not len(table):
        return TokenTable(columns)
    if models > 1:
        # Format 1 lacks these two.
        columns = {
            "base_squares": np.square(columns["base_nll"]),
            "base_kl": np.zeros_like(columns["kl"]),
        } | columns
    for name in _BY_MODEL:
        if name in columns:
            columns[name] = np.stack([columns.pop(prefix + name) for prefix in _PREFIXES[-models:]], 1)
    return TokenTable(columns)


def _read(path: Path, columns: list[str] | None = None) -> pa.Table | None:
    """A damaged part counts as missing, so its work is done again."""
    try:
        content, checksum = path.read_bytes(), _CHECKSUM.search(path.name)
        if checksum and checksum[0] != hashlib.sha256(content).hexdigest():
            return None
        # Format 1 has checksums for its pages alone, and those are verified only as they are read.
        with pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True) as file:
            table = file.read(columns if checksum else None, use_threads=False)
            if not checksum:
                check_footer(file)
                if len(table) != file.metadata.num_rows:
                    return None
    except (OSError, ValueError, pa.ArrowException):
        return None
    return table if {b"facts", b"digest"} & set(table.schema.metadata or ()) else None
