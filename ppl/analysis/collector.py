"""How an analysis sees a run: figures go past it, and it keeps what it needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ppl.inputs.corpus import Unit
from ppl.inputs.documents import Document
from ppl.scoring.figures import Figures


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

    def add_documents(self, sums: DocumentSums) -> None:
        """Called on every process, and only in a run that sums by document."""

    def merge(self, other: Self) -> None:
        """Take in what another process has collected."""
