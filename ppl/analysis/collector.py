"""How an analysis sees a run: figures go past it, and it keeps what it needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from ppl.inputs.corpus import Chunk
from ppl.inputs.documents import Document
from ppl.scoring.processes import Processes
from ppl.scoring.token_table import TokenTable
from ppl.scoring.window_table import Counts


@dataclass(frozen=True)
class Scored:
    """The figures of some windows of one chunk, on one run. There is at least one row."""

    chunk: Chunk
    run: int
    # The numbers of the run's models among all the run's.
    models: range
    scores: TokenTable

    def by_model(self) -> Iterator[tuple[int, TokenTable]]:
        return ((model, self.scores.of_model(at)) for at, model in enumerate(self.models))


@dataclass(frozen=True)
class DocumentSums:
    """Neighbouring documents, with sums over all processes. Each array has the shape (documents, models)."""

    documents: list[Document]
    nll: np.ndarray
    tokens: np.ndarray
    # The scored tokens that were not the model's first choice. They are counted only with statistics.
    misses: np.ndarray


class Collector:
    """Sees every scored token once, in no set order. Each process has its own, and they are merged at the end."""

    def add(self, scored: Scored) -> None:
        pass

    def add_counts(self, models: range, by_group: Mapping[int, Counts]) -> None:
        """What the groups of one chunk hold, scored or not. It comes once for each run, on one process."""

    def add_documents(self, sums: DocumentSums) -> None:
        """Called on every process, and only in a run that sums by document."""

    def merge(self, other: Self) -> None:
        """Take in what another process has collected."""


class DocumentAdder(Collector):
    """Adds up the figures of one round's documents, which may come from several batches, runs and processes."""

    def __init__(self, chunks: list[Chunk], models: int) -> None:
        self._chunks = chunks
        self._indices = np.array([document.index for chunk in chunks for document in chunk.documents])
        self._sums = np.zeros((3, len(self._indices), models))

    def add(self, scored: Scored) -> None:
        owners = np.searchsorted(self._indices, scored.scores["document"])
        for model, scores in scored.by_model():
            misses = scores["argmax"] != scores["token"] if "argmax" in scores else np.zeros(len(scores))
            for sums, values in zip(self._sums, (scores["nll"], scores["tokens"], misses), strict=True):
                sums[:, model] += np.bincount(owners, values, len(self._indices))

    def of_all_processes(self, processes: Processes) -> DocumentSums:
        sums = np.sum(processes.gather(self._sums, about=self._chunks[-1].digest), axis=0)
        return DocumentSums([document for chunk in self._chunks for document in chunk.documents], *sums)
