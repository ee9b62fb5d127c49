"""Find the windows that begin alike, as a tree of the prefixes that are worth reading once."""

from dataclasses import dataclass, field

import numpy as np

from ppl.scoring.window_table import WindowTable

# A prefix must save this share of the work that follows it. Attention over a cache is slower than without one.
_LEAST_SAVING = 0.2
# A forked cache is gathered again for each branch. That takes as long as reading one token for this many in it.
CACHED_PER_TOKEN = 32


@dataclass
class Prefix:
    """The first `length` tokens of the window `source`, and what goes on from them."""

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

    def saving(self, start: int, stop: int) -> float:
        """What it saves, in tokens, to read the stretch [start, stop) once and not for each branch."""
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
    found: dict[bytes, list[int]] = {}
    for window in firsts.tolist():
        found.setdefault(table.input_of(window).tobytes(), []).append(window)
    return found


def prefix_tree(sources: dict[bytes, int]) -> Prefix:
    """The empty prefix, over windows with distinct inputs. In sorted order, those that begin alike are neighbours."""
    path, previous = [Prefix(0, -1)], np.zeros(0, np.int32)
    for input, window in sorted(sources.items()):
        ids = np.frombuffer(input, np.int32)
        _back_to(path, _shared_length(previous, ids))
        path.append(Prefix(len(ids), window, windows=[window]))
        previous = ids
    _back_to(path, 0)
    return path[0]


def _back_to(path: list[Prefix], length: int) -> None:
    """Close the prefixes that are longer than `length`, so that the path ends at that length."""
    while path[-1].length > length:
        closed = path.pop()
        if path[-1].length < length:
            path.append(Prefix(length, closed.source))
        path[-1].take_in(closed)


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    shortest = min(len(first), len(second))
    differing = np.flatnonzero(first[:shortest] != second[:shortest])
    return int(differing[0]) if len(differing) else shortest
