"""Which process scores which windows. Every process works this out alone, from the same chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ppl.inputs.corpus import Chunk

# Processes take whole chunks only if the largest is at most this much above the mean.
_MOST_IMBALANCE = 1.25


@dataclass(frozen=True)
class RankSlice:
    """Every `world_size`-th window of a chunk, from number `first`."""

    chunk: Chunk
    first: int
    world_size: int
    # The bytes of the corpus that all processes together get through while this share is scored.
    size: int

    @property
    def is_owner(self) -> bool:
        """True on exactly one process, which counts the chunk's tokens and words."""
        return self.first == 0

    def own(self, windows: np.ndarray) -> np.ndarray:
        return windows[windows % self.world_size == self.first]


@dataclass(frozen=True)
class Round:
    """As many chunks as there are processes, and this process's shares of them."""

    chunks: list[Chunk]
    rank_slices: list[RankSlice]


def rounds(chunks: Iterator[Chunk], rank: int, processes: int) -> Iterator[Round]:
    """Each process takes a whole chunk if the chunks are of like size, so that each is tokenized once.

    Otherwise, as with one long text, every process tokenizes every chunk and takes a share of its windows.
    """
    while taken := list(islice(chunks, processes)):
        size = sum(chunk.size for chunk in taken)
        if (
            len(taken) == processes
            and max(chunk.size for chunk in taken) * processes <= _MOST_IMBALANCE * size
        ):
            rank_slices = [RankSlice(taken[rank], 0, 1, size)]
        else:
            # Rotate by the chunk's number, or the leftover windows would all fall to the first process.
            rank_slices = [
                RankSlice(chunk, (rank + chunk.number) % processes, processes, chunk.size) for chunk in taken
            ]
        yield Round(taken, rank_slices)
