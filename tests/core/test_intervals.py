"""The intervals, on simulated losses whose true mean is known."""

import math

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import t

from ppl.core.intervals import BlockSums

TRIALS = 600
BLOCK = 256


def drifting(generator, tokens, correlation):
    """A stationary autoregressive series of mean 0 and variance 1."""
    shocks = generator.standard_normal(tokens) * math.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], shocks, zi=[correlation * generator.standard_normal()])[0]


def losses(generator, tokens, correlation):
    """Skewed, as real ones are, around a difficulty that drifts. Their mean is 3."""
    return generator.gamma(2, 1.5, tokens) + drifting(generator, tokens, correlation)


def sums_of(nll, block=BLOCK):
    sums = BlockSums()
    sums.add(np.arange(len(nll)) // block, nll, np.ones_like(nll), np.full_like(nll, 4))
    return sums


@pytest.mark.parametrize(("blocks", "correlation"), [(5, 0.9), (20, 0.99), (100, 0.995), (400, 0.998)])
def test_both_intervals_cover_the_truth_about_95_times_in_100(blocks, correlation):
    generator, tokens = np.random.default_rng(blocks), blocks * BLOCK
    covered = np.zeros(2)
    for _ in range(TRIALS):
        base = losses(generator, tokens, correlation)
        other = base + 0.05 + 0.3 * drifting(generator, tokens, correlation)
        low, high = sums_of(base).interval()
        least, most = sums_of(other).ratio_interval(sums_of(base), "tokens")
        covered += low < math.exp(3) < high, least < math.exp(0.05) < most
    assert all(0.92 <= share <= 0.98 for share in covered / TRIALS)


def test_five_equal_blocks_give_students_interval_and_four_give_none():
    nll = np.random.default_rng(0).gamma(2, 1.5, 5 * BLOCK)
    means = nll.reshape(5, -1).mean(1)
    expected = np.exp(t.interval(0.95, 4, means.mean(), means.std(ddof=1) / math.sqrt(5)))
    assert sums_of(nll).interval() == pytest.approx(tuple(expected))
    assert sums_of(nll[: 4 * BLOCK]).interval() is None


def test_the_interval_does_not_depend_on_how_the_rows_are_split_or_ordered():
    generator = np.random.default_rng(1)
    nll = losses(generator, 50_000, 0.9)
    merged = BlockSums()
    for rows in [np.arange(100), *np.array_split(100 + generator.permutation(len(nll) - 100), 3)]:
        part = BlockSums()
        part.add(rows // 2, nll[rows], np.ones(len(rows)), np.ones(len(rows)))
        merged += part
    assert merged.interval() == pytest.approx(sums_of(nll, block=2).interval())
