"""The work of an unfinished run: a folder for each unit, and a file for each second or so of scoring."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppl.errors import PplError
from ppl.inputs.corpus import Unit
from ppl.scoring.figures import Scores
from ppl.scoring.window_table import Facts
from ppl.storage.files import DOCUMENTS, PARTS, atomic


class Parts:
    def __init__(self, folder: Path, tracks: int) -> None:
        self._root = folder / PARTS
        self._tracks = tracks
        # The digests are cumulative, so the last unit that was begun vouches for all before it.
        begun = (int(path.parent.name) for path in self._root.glob(f"*/{DOCUMENTS}"))
        self._last_begun = max(begun, default=-1)

    def verified(self, units: Iterator[Unit]) -> Iterator[Unit]:
        """The same units. One that needs work waits until all that is saved has matched the input."""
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
        path = self._folder(unit.number) / DOCUMENTS
        if _read(path) is None:
            documents = {
                "index": pa.array([document.index for document in unit.documents], pa.int64()),
                "id": pa.array([document.id for document in unit.documents], pa.string()),
            }
            self._write(path, pa.table(documents, metadata={"digest": unit.digest}))

    def save(self, number: int, track: int, facts: Facts, scores: Scores) -> None:
        table = pa.table(scores.columns, metadata={"facts": json.dumps(asdict(facts))})
        self._write(self._folder(number) / f"{track}-{uuid.uuid4().hex}.parquet", table)

    def load(self, number: int, track: int) -> tuple[Facts | None, Scores]:
        """What is saved of a unit, with no window twice. Its facts are None if nothing is."""
        facts, parts = None, []
        seen: set[int] = set()
        for path in sorted(self._folder(number).glob(f"{track}-*.parquet")):
            if (table := _read(path)) is None:
                continue
            facts = Facts(**json.loads(table.schema.metadata[b"facts"]))
            scores = Scores({name: table[name].to_numpy() for name in table.column_names})
            # A process that outlived its run may have saved windows that the next run scored as well.
            windows = set(np.unique(scores["window"]).tolist())
            parts.append(scores.take(~np.isin(scores["window"], list(windows & seen))))
            seen |= windows
        return facts, Scores.concatenate(parts)

    def finished(self, number: int) -> tuple[pa.Table, list[Scores]]:
        """A unit's documents, and its rows on each track in the text's order."""
        documents = _read(self._folder(number) / DOCUMENTS)
        loaded = [self.load(number, track) for track in range(self._tracks)]
        if documents is None or not all(_is_whole(*saved) for saved in loaded):
            raise PplError(
                f'Part of the work is missing from "{self._folder(number)}". '
                "Run the same command again, which scores what is missing."
            )
        return documents, [scores.in_text_order() for _, scores in loaded]

    def _check(self, unit: Unit) -> None:
        documents = _read(self._folder(unit.number) / DOCUMENTS)
        if documents is not None and documents.schema.metadata[b"digest"].decode() != unit.digest:
            raise another_input(self._root.parent)

    def _is_finished(self, unit: Unit) -> bool:
        return all(_is_whole(*self.load(unit.number, track)) for track in range(self._tracks))

    def _folder(self, number: int) -> Path:
        return self._root / f"{number:08}"

    def _write(self, path: Path, table: pa.Table) -> None:
        with atomic(path, self._root) as file:
            pq.write_table(table, file, write_page_checksum=True, write_statistics=False)


def another_input(folder: Path) -> PplError:
    return PplError(
        f'"{folder}" holds a run on another text, or on the same one with other rows or ids. '
        "Give the same input and input flags to resume it, or choose another --out folder."
    )


def _is_whole(facts: Facts | None, scores: Scores) -> bool:
    return facts is not None and len(np.unique(scores["window"])) == facts.windows


def _read(path: Path) -> pa.Table | None:
    """A damaged part counts as missing, so its work is done again."""
    try:
        # Given a path, pyarrow would take one such as "llama3:8b/…" for a URL.
        with path.open("rb") as stream, pq.ParquetFile(stream, page_checksum_verification=True) as file:
            return file.read(use_threads=False)
    except (OSError, pa.ArrowException):
        return None
