"""Sums over blocks of text, and the 95% intervals that rest on them."""

import math
from copy import copy
from typing import Literal

import numpy as np

from ppl.results import Interval, exp

BLOCK_BYTES = 1024
# A token id counts as four bytes, so a block of ids holds 256.
BYTES_PER_ID = 4
LEAST_BLOCKS = 5
# A short document is a noisier sample than a block is, so an interval needs more of them.
LEAST_DOCUMENTS = 20
_MOST_GROUPS = 32
_SLOTS = 4096
_ROWS = {"nll": 0, "tokens": 1, "bytes": 2}

Per = Literal["tokens", "bytes"]


class BlockSums:
    """NLL, tokens and bytes by block, in fixed memory: neighbours merge as the text grows."""

    def __init__(self) -> None:
        self._halvings = 0
        self._sums = np.zeros((len(_ROWS), _SLOTS))

    def add(self, block: np.ndarray, nll: np.ndarray, tokens: np.ndarray, size: np.ndarray) -> None:
        if not len(block):
            return
        self._coarsen((int(block.max()) // _SLOTS).bit_length())
        slots = block >> self._halvings
        for sums, values in zip(self._sums, (nll, tokens, size), strict=True):
            sums += np.bincount(slots, weights=values, minlength=_SLOTS)

    def __add__(self, other: "BlockSums") -> "BlockSums":
        total, other = self._aligned(other)
        total._sums = total._sums + other._sums
        return total

    def interval(self, least: int = LEAST_BLOCKS) -> Interval | None:
        """The 95% interval of the perplexity."""
        groups = _groups(self._row("tokens") > 0, least)
        if groups is None or not np.isfinite(self._sums).all():
            return None
        return _interval(*self._linearized(groups, "tokens"))

    def ratio_interval(self, base: "BlockSums", per: Per) -> Interval | None:
        """The paired 95% interval of this perplexity over that of `base`, on the same text."""
        other, base = self._aligned(base)
        groups = _groups((other._row("tokens") > 0) | (base._row("tokens") > 0))
        if groups is None or not np.isfinite(other._sums + base._sums).all():
            return None
        mean, residuals = other._linearized(groups, per)
        base_mean, base_residuals = base._linearized(groups, per)
        return _interval(mean - base_mean, residuals - base_residuals)

    def _row(self, name: str) -> np.ndarray:
        return self._sums[_ROWS[name]]

    def _linearized(self, groups: np.ndarray, per: Per) -> tuple[float, np.ndarray]:
        """The mean NLL, and what each group adds to its error."""
        nll, count = (np.add.reduceat(self._row(name), groups) for name in ("nll", per))
        mean = nll.sum() / count.sum()
        return float(mean), (nll - mean * count) / count.sum()

    def _aligned(self, other: "BlockSums") -> tuple["BlockSums", "BlockSums"]:
        """Copies of both whose blocks are of one size."""
        first, second = copy(self), copy(other)
        first._coarsen(second._halvings)
        second._coarsen(first._halvings)
        return first, second

    def _coarsen(self, halvings: int) -> None:
        while self._halvings < halvings:
            pairs = self._sums.reshape(len(_ROWS), -1, 2).sum(axis=2)
            self._sums = np.concatenate([pairs, np.zeros_like(pairs)], axis=1)
            self._halvings += 1


def _groups(used: np.ndarray, least: int = LEAST_BLOCKS) -> np.ndarray | None:
    """Where each group of neighbouring blocks starts. Groups are long, so that they are nearly independent."""
    blocks = np.flatnonzero(used)
    if len(blocks) < least:
        return None
    count = min(max(math.isqrt(len(blocks)), LEAST_BLOCKS), _MOST_GROUPS)
    return blocks[np.arange(count) * len(blocks) // count]


def _interval(mean: float, residuals: np.ndarray) -> Interval:
    from scipy.special import stdtrit  # slow to import, and `ppl --help` has no use for it

    count = len(residuals)
    margin = float(stdtrit(count - 1, 0.975)) * math.sqrt(count / (count - 1) * np.square(residuals).sum())
    return exp(mean - margin), exp(mean + margin)
