"""Which process scores which windows. Every process works this out alone, from the same units."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ppl.inputs.corpus import Unit

# A round goes out as whole units only if its largest is at most this much above their mean.
_MOST_IMBALANCE = 1.25


@dataclass(frozen=True)
class Share:
    """Every `ways`-th window of a unit, from number `first`."""

    unit: Unit
    first: int
    ways: int
    # The stretch of the corpus that all processes get through meanwhile.
    start: int
    size: int

    @property
    def leads(self) -> bool:
        """True on one process, which counts what is counted once for the unit."""
        return self.first == 0

    def owns(self, windows: np.ndarray) -> np.ndarray:
        return windows % self.ways == self.first


def rounds(units: Iterator[Unit], rank: int, processes: int) -> Iterator[tuple[list[Unit], list[Share]]]:
    """Each round's units, and this process's shares of them.

    Units of like size go one to a process, so that each is tokenized once. Otherwise, as with
    one long text, every process tokenizes every unit and takes a share of its windows.
    """
    while taken := list(islice(units, processes)):
        size = sum(unit.size for unit in taken)
        if len(taken) == processes and max(unit.size for unit in taken) * processes <= _MOST_IMBALANCE * size:
            yield taken, [Share(taken[rank], 0, 1, taken[0].start, size)]
        else:
            # Turning by the unit's number keeps the odd windows from all falling to the first process.
            yield (
                taken,
                [
                    Share(unit, (rank + unit.number) % processes, processes, unit.start, unit.size)
                    for unit in taken
                ],
            )
