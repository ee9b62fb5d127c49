"""Plan the forward passes that read a tree of prefixes and the windows that go on from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ppl.model.cache import CacheSize
from ppl.scoring.batching import Batcher
from ppl.scoring.prefixes import CACHED_PER_TOKEN, Prefix

# Each level of prefixes keeps its cache while those below it are read.
_MOST_LEVELS = 6
# A prefix, with the row of the parent pass from which it goes on.
Branch = tuple[int, Prefix]


@dataclass(frozen=True)
class Pass:
    """The model reads tokens [start, stop) of each window in `sources`.

    At a `level` above 0, each row goes on from the row `parents` of the latest prefix pass one level lower.
    """

    sources: np.ndarray
    parents: np.ndarray
    level: int
    start: int
    stop: int
    # Whether it reads prefixes, whose cache is kept. If not, it takes its windows to their ends.
    is_prefix: bool = False


@dataclass(frozen=True)
class Planner:
    """Makes passes that keep to the batch's budget, of which the caches take their part."""

    # How many tokens the model reads in each window of the table.
    lengths: np.ndarray
    batcher: Batcher
    # A forward pass costs as much as this many tokens do.
    pass_tokens: int
    # No batch has inputs on both sides of a length in `switches`, nor two that are above `longest_batched`.
    switches: Sequence[int]
    longest_batched: int
    cache: CacheSize = field(default_factory=CacheSize)

    def passes(
        self, prefixes: Sequence[Prefix], level: int = 0, start: int = 0, held: float = 0
    ) -> Iterator[Pass]:
        """Read all that goes on from these prefixes, which are the rows of one pass that stopped at `start`."""
        room = max(self.batcher.budget - held, self.batcher.budget / 4)
        branches: list[Branch] = []
        windows: list[tuple[int, Sequence[int]]] = []

        def open_up(row: int, prefix: Prefix) -> None:
            branches.extend((row, longer) for longer in prefix.longer)
            windows.append((row, prefix.windows))

        for row, prefix in enumerate(prefixes):
            if prefix.length > start:
                branches.append((row, prefix))
            else:
                open_up(row, prefix)
        while branches:
            groups = list(self._groups(branches, start, room))
            branches.clear()
            for group in groups:
                rows, members = zip(*group, strict=True)
                stop = members[-1].length
                saving = sum(member.saving(start, stop) for member in members)
                # One pass more reads the prefixes, and another their branches.
                if level < _MOST_LEVELS and saving > 2 * self.pass_tokens:
                    sources = np.array([member.source for member in members])
                    yield Pass(sources, np.array(rows), level, start, stop, is_prefix=True)
                    kept = len(group) * self.cache.kept(start, stop)
                    yield from self.passes(members, level + 1, stop, held + kept)
                else:
                    for row, member in group:
                        open_up(row, member)
        if windows:
            parents = np.concatenate([np.full(len(own), row) for row, own in windows])
            sources = np.concatenate([np.asarray(own, int) for _, own in windows])
            yield from self._to_the_end(sources, parents, level, start, room)

    def cost(self, tree: Prefix) -> float:
        """About how long it takes to read all of it, in tokens."""
        return sum(
            self.pass_tokens + len(each.sources) * (each.stop - each.start + each.start / CACHED_PER_TOKEN)
            for each in self.passes([tree])
            if each.stop > each.start
        )

    def _groups(self, branches: list[Branch], start: int, room: float) -> Iterator[list[Branch]]:
        """Prefixes of similar length, longest first.

        A cache takes no padding, so each group is cut to its shortest, and the branches read the rest.
        """
        group: list[Branch] = []
        repeats = lost = 0
        for branch in sorted(branches, key=lambda branch: -branch[1].length):
            stop = branch[1].length
            if group:
                lost += repeats * (group[-1][1].length - stop)
                size = (len(group) + 1) * (stop - start + self.cache.taken(start, stop))
                if lost > self.pass_tokens or size > room:
                    yield group
                    group, repeats, lost = [], 0, 0
            group.append(branch)
            repeats += branch[1].branches - 1
        yield group

    def _to_the_end(
        self, sources: np.ndarray, parents: np.ndarray, level: int, start: int, room: float
    ) -> Iterator[Pass]:
        # Longest first: there is little padding, and a batch that is too large fails at once.
        order = np.lexsort((sources, -self.lengths[sources]))
        sources, parents, widths = sources[order], parents[order], self.lengths[sources[order]] - start
        done = 0
        while done < len(sources):
            width = int(widths[done])
            if level:
                most = room // max(width + self.cache.taken(start, start + width), 1)
                # A window that ends with its prefix needs no pass, so it must not pad one.
                count = self.batcher.take(widths[done:], [0], max(int(most), 1), self.pass_tokens)
            else:
                count = (
                    self.batcher.take(widths[done:], self.switches) if width <= self.longest_batched else 1
                )
            batch = slice(done, done + count)
            yield Pass(sources[batch], parents[batch], level, start, start + width)
            done += count
