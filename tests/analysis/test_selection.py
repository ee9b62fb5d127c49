"""Which rows a range of percentiles keeps."""

import numpy as np
import pytest

import ppl
from ppl.analysis.selection import Range, selected


def test_a_row_that_lies_exactly_on_a_percentile_belongs_to_the_range():
    scores = np.random.default_rng(0).permutation(1001).astype(float)
    for row in range(1001):
        percentile = row / 10
        assert scores[Range.parse(f"{percentile}%:{percentile}%", None).holds(scores)].tolist() == [row]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ("20:80", [1, 2, 20, 300]),
        ("10:30", [1, 10, 300]),
        ("70:90", [2, 30, 300]),
        ("30:40", [1, 20, 300]),
        (":50", [1, 10, 20, 300]),
    ],
)
def test_a_group_too_small_for_the_range_keeps_its_nearest_rows(keep, expected):
    scores, groups = np.array([1, 2, 10, 20, 30, 300, np.nan]), np.array([0, 0, 1, 1, 1, 2, 3])
    assert scores[selected(scores, groups, Range.parse(keep, None))].tolist() == expected


@pytest.mark.parametrize(
    ("keep", "meant"), [("0.2:0.8", "20:80"), (":.5", ":50"), ("0.9:", "90:"), ("0:1", "0:100")]
)
def test_a_range_that_looks_like_fractions_is_refused_unless_it_has_a_percent_sign(keep, meant):
    with pytest.raises(ppl.PplError, match=f"looks like fractions. For those, write {meant}\\. "):
        Range.parse(keep, None)
    assert Range.parse(None, keep).high > 0


def test_small_percentiles_are_taken_where_they_cannot_be_fractions():
    ranges = [Range.parse(keep, None) for keep in ("0.2%:0.8%", ":1%", "0.5:99.5", "0:")]
    assert [(each.low, each.high) for each in ranges] == [(0.2, 0.8), (0, 1), (0.5, 99.5), (0, 100)]
