"""The bounded collection of best items, against sorting."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl.analysis.top import Top


@given(st.integers(0, 2**32), st.integers(1, 4000), st.sampled_from([50.0, 3e38, math.inf]))
def test_the_mean_without_the_largest_survives_huge_values(seed, count, huge):
    random = np.random.default_rng(seed)
    values = np.append(random.exponential(3, count), [huge] * 3)
    halves = Top(1000), Top(1000)
    for at, part in enumerate(np.array_split(random.permutation(values), 5)):
        halves[at % 2].offer(part, np.full(len(part), at), np.arange(len(part)), int)
    halves[0].merge(halves[1])
    descending = np.sort(values)[::-1]
    expected = {k: descending[k:].mean() for k in (1, 10, 100, 1000) if k <= len(values) / 2}
    assert halves[0].means_without_best((1, 10, 100, 1000)) == pytest.approx(expected)


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, math.inf, math.nan])), st.randoms(use_true_random=False))
def test_a_top_keeps_the_best_and_of_equals_the_earliest(merits, random):
    order, top = np.array(random.sample(range(len(merits)), len(merits)), int), Top(3)
    for places in np.array_split(order, 4):
        top.offer(np.array(merits)[places], 0 * places, places, places.item)
    ranked = sorted(
        (at for at, merit in enumerate(merits) if not math.isnan(merit)), key=lambda at: -merits[at]
    )
    assert list(top.best_first().values()) == ranked[:3]
