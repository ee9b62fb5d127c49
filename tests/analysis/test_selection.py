"""Which rows a range of percentiles keeps."""

import numpy as np

from ppl.analysis.selection import Range


def test_a_row_that_lies_exactly_on_a_percentile_belongs_to_the_range():
    scores = np.random.default_rng(0).permutation(1001).astype(float)
    for row in range(1001):
        percentile = row / 10
        assert scores[Range.parse(f"{percentile}:{percentile}", None).holds(scores)].tolist() == [row]
