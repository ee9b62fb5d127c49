"""Find the windows that begin alike, as a tree of the prefixes that are worth reading once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from ppl.core.utf8 import shared_bytes
from ppl.scoring.window_table import WindowTable

# A prefix must save this share of the work that follows it. Attention over a cache is slower than without one.
_LEAST_SAVING = 0.2
# A forked cache is gathered again for each branch. That takes as long as reading one token for this many in it.
CACHED_PER_TOKEN = 32
_ID_BYTES = 4
_LEAST_PREFIX = 3
_KEY_FACTORS = 1 << 20 * np.arange(_LEAST_PREFIX)


@dataclass
class Prefix:
    """A node of the tree: the first `length` tokens of the window `source`, and their continuations."""

    length: int
    source: int
    longer: list["Prefix"] = field(default_factory=list)
    # The windows that go on by themselves.
    windows: list[int] = field(default_factory=list)
    # The tokens that are left to read after this prefix.
    work: int = 0

    @property
    def branches(self) -> int:
        return len(self.longer) + len(self.windows)

    def all_windows(self) -> Iterator[int]:
        yield from self.windows
        for longer in self.longer:
            yield from longer.all_windows()

    def saving(self, start: int, stop: int) -> float:
        """The tokens saved by reading the stretch [start, stop) once, and not once for each branch."""
        gathering = (start + self.branches * (stop - start)) / CACHED_PER_TOKEN
        return (stop - start) * (self.branches - 1) - gathering

    def take_in(self, child: "Prefix") -> None:
        """Keep a longer prefix if it saves enough. If not, its branches become this one's."""
        stretch, saving = child.length - self.length, child.saving(self.length, child.length)
        if saving > max(_LEAST_SAVING * child.work, 0):
            self.longer.append(child)
            self.work += stretch + child.work
        else:
            self.longer += child.longer
            self.windows += child.windows
            self.work += stretch * child.branches + child.work


def same_inputs(table: WindowTable, windows: np.ndarray) -> dict[bytes, list[int]]:
    """Each document's first window among these, by what the model reads. Later ones seldom begin alike."""
    firsts = windows[np.unique(table.owner[windows], return_index=True)[1]]
    # Most documents begin like no other, and arrays show that sooner than a loop does.
    keys = table.inputs(firsts, _LEAST_PREFIX) @ _KEY_FACTORS
    _, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
    firsts = firsts[counts[kinds] >= min(len(firsts), 2)]
    found: dict[bytes, list[int]] = {}
    for window, input in zip(firsts.tolist(), table.inputs_as_bytes(firsts), strict=True):
        found.setdefault(input, []).append(window)
    return found


@dataclass(frozen=True)
class SortedInputs:
    """Windows with distinct inputs, sorted so that those that begin alike are neighbours."""

    windows: np.ndarray
    # How many tokens each has in common with the one before.
    shared: np.ndarray

    @classmethod
    def of(cls, sources: dict[bytes, int]) -> "SortedInputs":
        inputs = sorted(sources)
        shared = [shared_bytes(*pair) // _ID_BYTES for pair in pairwise([b"", *inputs])]
        return cls(np.array([sources[input] for input in inputs], int), np.array(shared, int))

    @cached_property
    def _places(self) -> np.ndarray:
        places = np.zeros(self.windows.max() + 1, int)
        places[self.windows] = np.arange(len(self.windows))
        return places

    def among(self, windows: Sequence[int]) -> "SortedInputs":
        places = np.sort(self._places[windows])
        shared = np.minimum.reduceat(self.shared[: places[-1] + 1], np.append(0, places[:-1] + 1))
        return SortedInputs(self.windows[places], shared)

    def tree(self, lengths: np.ndarray) -> Prefix:
        """The empty prefix, over all these windows. `lengths` are those of the whole table."""
        path = [Prefix(0, -1)]
        columns = (column.tolist() for column in (self.windows, self.shared, lengths[self.windows]))
        for window, shared, length in zip(*columns, strict=True):
            _back_to(path, shared)
            path.append(Prefix(length, window, windows=[window]))
        _back_to(path, 0)
        return path[0]


def _back_to(path: list[Prefix], length: int) -> None:
    """Close the prefixes that are longer than `length`, so that the path ends at that length."""
    while path[-1].length > length:
        closed = path.pop()
        if path[-1].length < length:
            path.append(Prefix(length, closed.source))
        path[-1].take_in(closed)
