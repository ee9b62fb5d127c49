"""Sums over blocks of text, and the 95% intervals that rest on them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from ppl.results.values import Interval, exp

BLOCK_BYTES = 1024
# A token id counts as four bytes, so a block of ids holds 256.
BYTES_PER_ID = 4
LEAST_BLOCKS = 5
# A short document is a noisier sample than a block is, so an interval needs more of them.
LEAST_DOCUMENTS = 20
_MOST_GROUPS = 32
_SLOTS = 4096
# What two small arrays cost beside their rows.
_ROWS_PER_CALL = 8
# Until all files have been read, a block's key is its file's number shifted by this, plus its number in that file.
FILE_SHIFT = 36

Per = Literal["tokens", "bytes"]


class BlockSums:
    """NLL, tokens and bytes by block, in bounded memory for each file: neighbours merge as its text grows."""

    def __init__(self) -> None:
        # Pairs of keys and their sums. Only the first pair has been compacted.
        self._rows = [(np.zeros(0, np.int64), np.zeros((3, 0)))]
        self._waiting = 0
        # The rows of earlier files, which are not sorted again.
        self._set_aside: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, block: np.ndarray, nll: np.ndarray, tokens: np.ndarray, size: np.ndarray) -> None:
        # Neighbouring tokens mostly share a block, and adding those up first needs no sorting.
        starts = np.flatnonzero(np.diff(block, prepend=-1))
        sums = np.array([np.add.reduceat(values, starts, dtype=float) for values in (nll, tokens, size)])
        self._rows.append((block[starts].astype(np.int64), sums))
        self._waiting += len(starts) + _ROWS_PER_CALL
        if self._waiting > len(self._rows[0][0]) + _ROWS_PER_CALL:
            keys, sums = self._compact()
            if (last := np.searchsorted(keys, keys[-1:] >> FILE_SHIFT << FILE_SHIFT).sum()) > _SLOTS:
                self._set_aside.append((keys[:last].copy(), sums[:, :last].copy()))
                self._rows = [(keys[last:], sums[:, last:])]

    def list_rows(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pairs of keys and their sums. A key is the first block of a slot. Once placed, they are one pair."""
        return [*self._set_aside, self._compact()]

    def _compact(self) -> tuple[np.ndarray, np.ndarray]:
        if len(self._rows) > 1:
            keys, sums = (np.concatenate(each, axis=-1) for each in zip(*self._rows, strict=True))
            files, owners = np.unique(keys >> FILE_SHIFT, return_inverse=True)
            last_blocks = np.zeros(len(files), np.int64)
            np.maximum.at(last_blocks, owners, keys % (1 << FILE_SHIFT))
            halvings = _halvings(last_blocks)[owners]
            keys, slots = np.unique(keys >> halvings << halvings, return_inverse=True)
            self._rows, self._waiting = [(keys, _sum_by(slots, sums, len(keys)))], 0
        return self._rows[0]

    def __iadd__(self, other: "BlockSums") -> "BlockSums":
        for keys, sums in [*other._set_aside, *other._rows]:
            self.add(keys, *sums)
        return self

    def placed(self, first_of: Callable[[np.ndarray], np.ndarray]) -> "BlockSums":
        """The same sums with their blocks numbered through the corpus, given each file's first."""
        placed = BlockSums()
        for keys, sums in self.list_rows():
            placed.add(first_of(keys >> FILE_SHIFT) + keys % (1 << FILE_SHIFT), *sums)
        return placed

    def interval(self, least: int = LEAST_BLOCKS) -> Interval | None:
        """The 95% interval of the perplexity."""
        return _exp(mean_interval([self], [], "tokens", least))

    def ratio_interval(self, base: "BlockSums", per: Per) -> Interval | None:
        """The paired 95% interval of this perplexity over that of `base`, on the same text."""
        return _exp(mean_interval([self], [base], per))


def first_blocks(sizes: Iterable[int]) -> Iterator[int]:
    """The block in which each file begins. A large one begins a slot, so that its slots fit into the corpus's."""
    start = 0
    for size in sizes:
        if halvings := (size // BLOCK_BYTES // _SLOTS).bit_length():
            start += -start % (BLOCK_BYTES << halvings)
        yield start // BLOCK_BYTES
        start += size


def _halvings(last_blocks: np.ndarray) -> np.ndarray:
    """How often neighbouring blocks must merge, for those up to each of these to fit the slots."""
    return np.frexp(last_blocks // _SLOTS)[1].astype(np.int64)


def _sum_by(slots: np.ndarray, sums: np.ndarray, count: int) -> np.ndarray:
    return np.array([np.bincount(slots, values, count) for values in sums], float)


def mean_interval(
    added: Sequence[BlockSums], subtracted: Sequence[BlockSums], per: Per, least: int = LEAST_BLOCKS
) -> Interval | None:
    """The paired 95% interval of some means less some others, all on the same text."""
    sides = [each._compact() for each in (*added, *subtracted)]
    last = max(keys.max(initial=0) for keys, _ in sides)
    assert not last >> FILE_SHIFT, "the blocks have not been placed"
    halvings = _halvings(last)
    sums = [_sum_by(keys >> halvings, values, (last >> halvings) + 1) for keys, values in sides]
    groups = _groups(np.sum(sums, axis=0), least)
    if groups is None:
        return None
    signs = np.array([1.0] * len(added) + [-1.0] * len(subtracted))
    means, residuals = zip(*(_linearized(each, groups, per) for each in sums), strict=True)
    return _interval(float(signs @ np.array(means)), signs @ np.array(residuals))


def _exp(interval: Interval | None) -> Interval | None:
    return interval and (exp(interval[0]), exp(interval[1]))


def _linearized(sums: np.ndarray, groups: np.ndarray, per: Per) -> tuple[float, np.ndarray]:
    """The mean NLL, and what each group adds to its error."""
    nll, tokens, size = np.add.reduceat(sums, groups, axis=1)
    count = tokens if per == "tokens" else size
    mean = nll.sum() / count.sum()
    return float(mean), (nll - mean * count) / count.sum()


def _groups(sums: np.ndarray, least: int) -> np.ndarray | None:
    """Where each group of neighbouring blocks starts. Groups are long, so that they are nearly independent."""
    _, tokens, _ = sums
    blocks = np.flatnonzero(tokens)
    if len(blocks) < least or not np.isfinite(sums).all():
        return None
    count = min(max(math.isqrt(len(blocks)), LEAST_BLOCKS), _MOST_GROUPS)
    return blocks[np.arange(count) * len(blocks) // count]


def _interval(mean: float, residuals: np.ndarray) -> Interval:
    from scipy.special import stdtrit  # slow to import, and `ppl --help` has no use for it

    count = len(residuals)
    margin = float(stdtrit(count - 1, 0.975)) * math.sqrt(count / (count - 1) * np.square(residuals).sum())
    return mean - margin, mean + margin
