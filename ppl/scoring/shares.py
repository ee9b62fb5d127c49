"""Which process scores which windows. Every process works this out alone, from the same units."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ppl.inputs.corpus import Unit

# Processes take whole units only if the largest is at most this much above the mean.
_MOST_IMBALANCE = 1.25


@dataclass(frozen=True)
class Share:
    """Every `ways`-th window of a unit, from number `first`."""

    unit: Unit
    first: int
    ways: int
    # The bytes of the corpus that all processes together get through while this share is scored.
    size: int

    @property
    def leads(self) -> bool:
        """True on exactly one process, which counts the unit's tokens and words."""
        return self.first == 0

    def own(self, windows: np.ndarray) -> np.ndarray:
        return windows[windows % self.ways == self.first]


@dataclass(frozen=True)
class Round:
    """As many units as there are processes, and this process's shares of them."""

    units: list[Unit]
    shares: list[Share]


def rounds(units: Iterator[Unit], rank: int, processes: int) -> Iterator[Round]:
    """Each process takes a whole unit if the units are of like size, so that each is tokenized once.

    Otherwise, as with one long text, every process tokenizes every unit and takes a share of its windows.
    """
    while taken := list(islice(units, processes)):
        size = sum(unit.size for unit in taken)
        if len(taken) == processes and max(unit.size for unit in taken) * processes <= _MOST_IMBALANCE * size:
            shares = [Share(taken[rank], 0, 1, size)]
        else:
            # Rotate by the unit's number, or the leftover windows would all fall to the first process.
            shares = [Share(unit, (rank + unit.number) % processes, processes, unit.size) for unit in taken]
        yield Round(taken, shares)
