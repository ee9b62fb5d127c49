"""The intervals, on simulated losses whose true mean is known."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter
from scipy.stats import t

import ppl
from ppl.core.intervals import FILE_SHIFT, LEAST_DOCUMENTS, BlockSums, first_blocks
from tests import tiny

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


def test_an_interval_from_short_documents_covers_the_truth_about_95_times_in_100():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(600):
        tokens, sums = generator.integers(1, 15, LEAST_DOCUMENTS), BlockSums()
        # Each document has a difficulty of its own, around 3 nats a token.
        nll = generator.gamma(tokens, generator.uniform(1.5, 4.5, len(tokens)))
        sums.add(np.arange(len(tokens)), nll, tokens, tokens)
        low, high = sums.interval(LEAST_DOCUMENTS)
        covered += low < np.exp(3) < high
    assert 0.92 <= covered / 600 <= 0.98


def test_twenty_short_documents_give_the_interval_of_five_groups_of_them():
    model, rows = tiny.model(), np.random.default_rng(0).integers(320, size=(20, 4)).tolist()
    means = np.array([float(tiny.plain_nll(model, ids).mean()) for ids in rows]).reshape(5, 4).mean(1)
    expected = stats.t.interval(0.95, 4, means.mean(), stats.sem(means))
    assert np.log(ppl.perplexity(model, rows).interval) == pytest.approx(expected, rel=1e-5)
    assert ppl.perplexity(model, rows[1:]).interval is None


def test_blocks_that_are_counted_by_file_give_the_interval_of_their_places_in_the_corpus():
    generator, sizes = np.random.default_rng(0), [3000, 9000, 1, 4097, 20_000, 700]
    firsts = np.array(list(first_blocks(1024 * size - 5 for size in sizes)))
    by_file, placed = BlockSums(), BlockSums()
    for file, size in enumerate(sizes):
        for blocks in np.array_split(np.arange(size), 7):
            sums = generator.gamma(2, 400, len(blocks)), np.full(len(blocks), 256), np.full(len(blocks), 1024)
            by_file.add((file << FILE_SHIFT) + blocks, *sums)
            placed.add(firsts[file] + blocks, *sums)
    assert len(by_file.list_rows()) > 1
    assert by_file.placed(firsts.take).interval() == pytest.approx(placed.interval(), rel=1e-9)
