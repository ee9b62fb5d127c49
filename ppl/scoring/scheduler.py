"""The scheduler, which makes the forward passes that read a tree of prefixes and the windows that go on from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ppl.model.batches import ForwardPass
from ppl.model.cache import ACTIVATIONS, CacheSize
from ppl.scoring.batching import BatchBudget
from ppl.scoring.packing import PAIRS_PER_TOKEN, WIDEST_ROW, cut_into_rows
from ppl.scoring.prefixes import CACHED_PER_TOKEN, Prefix, SortedInputs

# Each level of prefixes keeps its cache while those below it are read.
_MOST_LEVELS = 6
# This many token ids on the host count as much as one hidden state.
_IDS_PER_STATE = 64
# A prefix, with the row of the parent pass from which it goes on.
Branch = tuple[int, Prefix]


@dataclass(frozen=True)
class Scheduler:
    """Makes passes that keep to the batch's budget, of which the caches take their part."""

    # How many tokens the model reads in each window of the table.
    lengths: np.ndarray
    budget: BatchBudget
    # A forward pass costs as much as this many tokens do.
    pass_tokens: int
    # No batch has inputs on both sides of a length in `switches`, nor two that are above `longest_batched`.
    switches: Sequence[int]
    longest_batched: int
    cache: CacheSize = field(default_factory=CacheSize)
    # Windows of at most this length may be packed.
    longest_packed: int = 0
    inputs: SortedInputs = field(default_factory=lambda: SortedInputs.of({}))
    # For each window, the hidden states that it takes to the head. Those of a shared token are copied for each.
    scored: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def cost(self, passes: Sequence[ForwardPass]) -> float:
        """About how long these passes take, counted in tokens."""

        def of_pass(each: ForwardPass) -> float:
            width = each.stop - each.start
            masked = 0 if each.rows is None else width * width / PAIRS_PER_TOKEN
            return self.pass_tokens + each.height * (width + masked + each.start / CACHED_PER_TOKEN)

        return sum(of_pass(each) for each in passes if each.stop > each.start)

    def passes(
        self, prefixes: Sequence[Prefix], level: int = 0, start: int = 0, held: float = 0
    ) -> Iterator[ForwardPass]:
        """Read all that goes on from these prefixes, which are the rows of one pass that stopped at `start`."""
        room = max(self.budget.tokens - held, self.budget.tokens / 4)
        branches: list[Branch] = []
        # By the row that they go on from: the windows that take a row each, and those that are packed.
        alone: dict[int, list[int]] = defaultdict(list)
        packed: dict[int, list[int]] = defaultdict(list)
        widest = int(min(WIDEST_ROW, room))

        def add(row: int, prefix: Prefix) -> None:
            """Schedule one tree. A small tree is packed, and the prefix of a large one may be worth a KV cache."""
            if prefix.length <= start:
                open_up(row, prefix)
                return
            if self.longest_packed and prefix.length - start + prefix.work <= widest:
                members = list(prefix.all_windows())
                if self.lengths[members].max() <= self.longest_packed:
                    packed[row] += members
                    return
            branches.append((row, prefix))

        def open_up(row: int, prefix: Prefix) -> None:
            for longer in prefix.longer:
                add(row, longer)
            # Those that share no token stay out of packed rows, whose mask slows attention.
            longest = min(self.longest_packed, start + widest) if prefix.length or start else 0
            for window in prefix.windows:
                (packed if longest and start < self.lengths[window] <= longest else alone)[row].append(window)

        for row, prefix in enumerate(prefixes):
            add(row, prefix)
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
                    yield ForwardPass(sources, np.array(rows), level, start, stop, is_prefix=True)
                    kept = len(group) * self.cache.kept(start, stop)
                    yield from self.passes(members, level + 1, stop, held + kept)
                else:
                    for row, member in group:
                        open_up(row, member)
        if packed:
            yield from self._packed(packed, level, start, room, widest)
        if alone:
            parents = np.repeat(list(alone), [len(windows) for windows in alone.values()])
            yield from self._to_the_end(np.concatenate(list(alone.values())), parents, level, start, room)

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
    ) -> Iterator[ForwardPass]:
        # Longest first: there is little padding, and a batch that is too large fails at once.
        order = np.lexsort((sources, -self.lengths[sources]))
        sources, parents, widths = sources[order], parents[order], self.lengths[sources[order]] - start
        done = 0
        while done < len(sources):
            width = int(widths[done])
            if level:
                count = self._rows_that_fit(widths[done:], start, room)
            elif width <= self.longest_batched:
                count = self.budget.take(widths[done:], self.pass_tokens, self.switches)
            else:
                count = 1
            batch = slice(done, done + count)
            yield ForwardPass(sources[batch], parents[batch], level, start, start + width)
            done += count

    def _packed(
        self, windows: dict[int, list[int]], level: int, start: int, room: float, widest: int
    ) -> Iterator[ForwardPass]:
        # Many windows can stand in few tokens, so their states and their ids must fit the budget too.
        loads = np.maximum(self.scored, self.lengths / _IDS_PER_STATE) / (ACTIVATIONS * room)
        rows: list[tuple[int, int, np.ndarray]] = []
        for parent, own in windows.items():
            inputs = self.inputs.among(own)
            lengths, shared = self.lengths[inputs.windows] - start, np.maximum(inputs.shared - start, 0)
            for first, stop, width in cut_into_rows(
                lengths, shared, loads[inputs.windows], widest, start / CACHED_PER_TOKEN
            ):
                rows.append((width, parent, inputs.windows[first:stop]))
        rows.sort(key=lambda row: -row[0])
        widths, done = np.array([width for width, _, _ in rows]), 0
        loaded = np.cumsum([0, *(loads[members].sum() for _, _, members in rows)])
        while done < len(rows):
            light_enough = max(int(loaded.searchsorted(loaded[done] + 1, side="right")) - 1, done + 1)
            count = self._rows_that_fit(widths[done:light_enough], start, room)
            _, parents, members = zip(*rows[done : done + count], strict=True)
            numbers = np.repeat(np.arange(len(members)), [len(each) for each in members])
            stop = start + int(widths[done])
            yield ForwardPass(
                np.concatenate(members), np.array(parents)[numbers], level, start, stop, rows=numbers
            )
            done += len(members)

    def _rows_that_fit(self, widths: np.ndarray, start: int, room: float) -> int:
        width = int(widths[0])
        most = room // max(width + (self.cache.taken(start, start + width) if start else 0), 1)
        # A window that ends with its prefix needs no pass, so it must not pad one.
        return self.budget.take(widths, self.pass_tokens, [0], max(int(most), 1))
