"""Add up each document's figures, which may come from several batches, tracks and processes."""

import numpy as np

from ppl.analysis.collector import Collector, DocumentSums, Scored
from ppl.inputs.corpus import Unit
from ppl.scoring.team import Team


class DocumentAdder(Collector):
    """Sums by document for the units of one round."""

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
