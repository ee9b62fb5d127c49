"""Which process scores which windows. Every process works this out alone, from the same chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ppl.inputs.corpus import Chunk
from ppl.scoring.processes import Processes

# Processes take whole chunks only if the largest is at most this much above the mean.
_MOST_IMBALANCE = 1.25


@dataclass(frozen=True)
class RankSlice:
    """The windows of a chunk that this rank scores: every `step`-th, from number `first`."""

    chunk: Chunk
    first: int
    step: int
    # The bytes of the corpus that all processes together get through while this slice is scored.
    size: int

    @property
    def is_owner(self) -> bool:
        """Whether this is the one process that counts the chunk's tokens and words."""
        return self.first == 0

    def own(self, windows: np.ndarray) -> np.ndarray:
        return windows[windows % self.step == self.first]


@dataclass(frozen=True)
class Step:
    """As many chunks as there are processes, and this rank's slices of them."""

    chunks: list[Chunk]
    slices: list[RankSlice]


def divide(chunks: Iterator[Chunk], processes: Processes) -> Iterator[Step]:
    """Group chunks into steps. Chunks of like size go whole to one process each, so each is tokenized once.

    Otherwise, as with one long text, every process tokenizes every chunk and takes some of its windows.
    """
    rank, count = processes.rank, processes.world_size
    while taken := list(islice(chunks, count)):
        size = sum(chunk.size for chunk in taken)
        if len(taken) == count and max(chunk.size for chunk in taken) * count <= _MOST_IMBALANCE * size:
            slices = [RankSlice(taken[rank], 0, 1, size)]
        else:
            # Rotate by the chunk's number, or the leftover windows would all fall to the first process.
            slices = [RankSlice(chunk, (rank + chunk.number) % count, count, chunk.size) for chunk in taken]
        yield Step(taken, slices)
