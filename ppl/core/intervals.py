"""Sums over blocks of text, and the 95% intervals that rest on them."""

import math
from collections.abc import Sequence
from functools import reduce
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
_EMPTY = np.zeros((3, 0))

Per = Literal["tokens", "bytes"]


class BlockSums:
    """NLL, tokens and bytes by block, in bounded memory: neighbours merge as the text grows."""

    def __init__(self) -> None:
        # Each slot holds 2 ** halvings blocks.
        self._halvings = 0
        # Slots after the last one that is used take no memory, since a run may have thousands of these.
        self._sums = _EMPTY

    def add(self, block: np.ndarray, nll: np.ndarray, tokens: np.ndarray, size: np.ndarray) -> None:
        halvings = max(self._halvings, (int(block.max(initial=0)) // _SLOTS).bit_length())
        added = np.array([np.bincount(block >> halvings, values) for values in (nll, tokens, size)], float)
        self._sums, self._halvings = _sum(self._halved(halvings), added), halvings

    def __add__(self, other: "BlockSums") -> "BlockSums":
        total = BlockSums()
        total._halvings = max(self._halvings, other._halvings)
        total._sums = _sum(self._halved(total._halvings), other._halved(total._halvings))
        return total

    def interval(self, least: int = LEAST_BLOCKS) -> Interval | None:
        """The 95% interval of the perplexity."""
        return _exp(mean_interval([self], [], "tokens", least))

    def ratio_interval(self, base: "BlockSums", per: Per) -> Interval | None:
        """The paired 95% interval of this perplexity over that of `base`, on the same text."""
        return _exp(mean_interval([self], [base], per))

    def _halved(self, halvings: int) -> np.ndarray:
        """The sums, with neighbouring slots merged until they have been halved at least this often."""
        sums = self._sums
        for _ in range(self._halvings, halvings):
            sums = _sum(sums[:, ::2], sums[:, 1::2])
        return sums


def _sum(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sum of two arrays of slots, which may differ in length. Neither is changed."""
    shorter, longer = (first, second) if first.size < second.size else (second, first)
    if shorter.size:
        longer = longer.copy()
        longer[:, : shorter.shape[1]] += shorter
    return longer


def mean_interval(
    added: Sequence[BlockSums], subtracted: Sequence[BlockSums], per: Per, least: int = LEAST_BLOCKS
) -> Interval | None:
    """The paired 95% interval of some means less some others, all on the same text."""
    halvings = max(each._halvings for each in (*added, *subtracted))
    sums = [each._halved(halvings) for each in (*added, *subtracted)]
    together = reduce(_sum, sums)
    groups = _groups(together, least)
    if groups is None:
        return None
    sums = [_sum(each, np.zeros_like(together)) for each in sums]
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
