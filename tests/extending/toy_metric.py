"""A metric that depends on the order of a document's tokens, and on a column that runs do not compute by default."""

import numpy as np

from ppl.analysis.accumulators import Metric


class WeightedEntropy(Metric):
    name, needs = "weighted_entropy", frozenset({"entropy"})

    def __call__(self, document, tokens):
        return np.average(tokens["entropy"], weights=np.arange(1, len(tokens) + 1))
