"""The work of an unfinished run: a folder for each unit, and a file for each second or so of scoring."""

import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.errors import PplError, option
from ppl.inputs.corpus import Unit
from ppl.scoring.figures import Figures
from ppl.scoring.track import Track
from ppl.scoring.window_table import Counts
from ppl.storage.files import DOCUMENTS, PARTS, atomic

# A part has a column for each of these and each model. The base model's names begin with "base_".
_BY_MODEL = ("nll", "squares", "entropy", "rank", "argmax", "kl")
_PREFIXES = ("base_", "")


@dataclass(frozen=True)
class SavedWork:
    """What is saved of one unit on one track. Its counts are None if nothing is."""

    counts: Counts | None
    figures: Figures

    @property
    def is_whole(self) -> bool:
        return self.counts is not None and len(self.figures.window_numbers()) == self.counts.windows


class Parts:
    """Reads and writes the `parts` folder of an unfinished run."""

    def __init__(self, folder: Path, tracks: Sequence[Track]) -> None:
        self._root = folder / PARTS
        self._tracks = tracks
        # Whether this process has saved any token's figures.
        self.has_saved = False
        # The digests are cumulative, so the last unit that was begun vouches for all before it.
        begun = (int(path.parent.name) for path in self._root.glob(f"*/{DOCUMENTS}"))
        self._last_begun = max(begun, default=-1)

    def verified(self, units: Iterator[Unit]) -> Iterator[Unit]:
        """The same units, checked against the saved digests. No new work starts until all of those have matched."""
        waiting: list[Unit] = []
        reached = -1
        for unit in units:
            reached = unit.number
            if reached <= self._last_begun:
                self._check(unit)
            if reached < self._last_begun and (waiting or not self._is_finished(unit)):
                waiting.append(unit)
                continue
            yield from waiting
            waiting.clear()
            yield unit
        if reached < self._last_begun:
            raise another_input(self._root.parent)

    def begin(self, unit: Unit) -> None:
        """Save the unit's digest and its documents' ids, before any of its figures."""
        path = self._folder(unit.number) / DOCUMENTS
        if _read(path) is None:
            documents = {
                "index": pa.array([document.index for document in unit.documents], pa.int64()),
                "id": pa.array([document.id for document in unit.documents], pa.string()),
            }
            self._write(path, pa.table(documents, metadata={"digest": unit.digest}))

    def save(self, unit: int, track: int, counts: Counts, figures: Figures) -> None:
        models = len(self._tracks[track].loaded)
        if len(figures) and models == 1 and not self._tracks[track].statistics:
            figures = figures.compacted()
        table = pa.table(_flat_columns(figures), metadata={"facts": json.dumps(asdict(counts))})
        self._write(self._folder(unit) / f"{track}-{uuid.uuid4().hex}.parquet", table)
        self.has_saved |= len(figures) > 0

    def load(self, unit: int, track: int) -> SavedWork:
        counts, tables = None, []
        seen: set[int] = set()
        for path in sorted(self._folder(unit).glob(f"{track}-*.parquet")):
            if (table := _read(path)) is None:
                continue
            counts = Counts(**json.loads(table.schema.metadata[b"facts"]))
            figures = _figures(table, len(self._tracks[track].loaded))
            # A process that outlived its run may have saved windows that the next run scored as well.
            windows = set(figures.window_numbers().tolist())
            tables.append(figures.take(~np.isin(figures["window"], list(windows & seen))))
            seen |= windows
        return SavedWork(counts, Figures.concatenate(tables))

    def finished(self, unit: int) -> tuple[pa.Table, list[Figures]]:
        """A unit's documents, and each model's figures in the text's order."""
        documents = _read(self._folder(unit) / DOCUMENTS)
        saved = [self.load(unit, track) for track in range(len(self._tracks))]
        if documents is None or not all(work.is_whole for work in saved):
            raise PplError(
                f'Part of the work is missing from "{self._folder(unit)}". '
                "Run the same command again, which scores what is missing."
            )
        ordered = zip(self._tracks, (work.figures.in_text_order() for work in saved), strict=True)
        return documents, [
            figures.of_model(at) for track, figures in ordered for at in range(len(track.loaded))
        ]

    def _check(self, unit: Unit) -> None:
        documents = _read(self._folder(unit.number) / DOCUMENTS)
        if documents is not None and documents.schema.metadata[b"digest"].decode() != unit.digest:
            raise another_input(self._root.parent)

    def _is_finished(self, unit: Unit) -> bool:
        return all(self.load(unit.number, track).is_whole for track in range(len(self._tracks)))

    def _folder(self, number: int) -> Path:
        return self._root / f"{number:08}"

    def _write(self, path: Path, table: pa.Table) -> None:
        with atomic(path, self._root) as file:
            pq.write_table(table, file, write_page_checksum=True, write_statistics=False)


def another_input(folder: Path) -> PplError:
    return PplError(
        f'"{folder}" holds a run on another text, or on the same one with other rows or ids. '
        f"Give the same input and input options to resume it, or choose another {option('out')} folder."
    )


def _flat_columns(figures: Figures) -> dict[str, np.ndarray]:
    columns = {name: column for name, column in figures.columns.items() if column.ndim == 1}
    for name, column in figures.columns.items():
        if column.ndim == 2:
            prefixes = _PREFIXES[-column.shape[1] :]
            columns |= {prefix + name: own for prefix, own in zip(prefixes, column.T, strict=True)}
    return columns


def _figures(table: pa.Table, models: int) -> Figures:
    columns = {name: table[name].to_numpy() for name in table.column_names if name != "misses"}
    if not len(table):
        return Figures(columns)
    if models > 1:
        # Format 1 lacks these two.
        columns = {
            "base_squares": np.square(columns["base_nll"]),
            "base_kl": np.zeros_like(columns["kl"]),
        } | columns
    for name in _BY_MODEL:
        if name in columns:
            columns[name] = np.stack([columns.pop(prefix + name) for prefix in _PREFIXES[-models:]], 1)
    return Figures(columns)


def _read(path: Path) -> pa.Table | None:
    """A damaged part counts as missing, so its work is done again."""
    try:
        # Given a path, pyarrow would take one such as "llama3:8b/…" for a URL.
        with path.open("rb") as stream, pq.ParquetFile(stream, page_checksum_verification=True) as file:
            return file.read(use_threads=False)
    except (OSError, pa.ArrowException):
        return None
