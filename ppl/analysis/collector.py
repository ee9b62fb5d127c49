"""How an analysis sees a run: figures go past it, and it keeps what it needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from ppl.inputs.corpus import Unit
from ppl.inputs.documents import Document
from ppl.scoring.figures import Figures
from ppl.scoring.team import Team
from ppl.scoring.window_table import Counts


@dataclass(frozen=True)
class Scored:
    """The figures of some windows of one unit, on one track. There is at least one row."""

    unit: Unit
    track: int
    # The numbers of the track's models among all the run's.
    models: range
    figures: Figures

    def by_model(self) -> Iterator[tuple[int, Figures]]:
        return ((model, self.figures.of_model(at)) for at, model in enumerate(self.models))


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
        """What the groups of one unit hold, scored or not. It comes once for each track, on one process."""

    def add_documents(self, sums: DocumentSums) -> None:
        """Called on every process, and only in a run that sums by document."""

    def merge(self, other: Self) -> None:
        """Take in what another process has collected."""


class DocumentAdder(Collector):
    """Adds up the figures of one round's documents, which may come from several batches, tracks and processes."""

    def __init__(self, units: list[Unit], models: int) -> None:
        self._units = units
        self._indices = np.array([document.index for unit in units for document in unit.documents])
        self._sums = np.zeros((3, len(self._indices), models))

    def add(self, scored: Scored) -> None:
        owners = np.searchsorted(self._indices, scored.figures["document"])
        for model, figures in scored.by_model():
            misses = figures["argmax"] != figures["token"] if "argmax" in figures else np.zeros(len(figures))
            for sums, values in zip(self._sums, (figures["nll"], figures["tokens"], misses), strict=True):
                sums[:, model] += np.bincount(owners, values, len(self._indices))

    def of_whole_team(self, team: Team) -> DocumentSums:
        sums = np.sum(team.gather(self._sums, about=self._units[-1].digest), axis=0)
        return DocumentSums([document for unit in self._units for document in unit.documents], *sums)
