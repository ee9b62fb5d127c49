"""A run's loss by the length of each token's context."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.inputs.chunks import Chunk
from ppl.results.corpus import PositionBin
from ppl.scoring.token_table import TokenTable

# The longest context in each bin: 1 to 8, 10, 12, 14, 16, 20 and so on, four to each doubling.
_LAST_CONTEXTS = np.unique([1, 2, 3, *(step << power for power in range(40) for step in (4, 5, 6, 7))])


class Positions(Accumulator):
    """Each model's loss, by how many tokens it had read."""

    needs = frozenset({"context"})

    def __init__(self, models: int) -> None:
        # Tokens and their loss, by model and bin.
        self._sums = np.zeros((models, 2, len(_LAST_CONTEXTS)))
        self._longest = 0

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        bins = np.searchsorted(_LAST_CONTEXTS, tokens["context"])
        for sums, nll in zip(self._sums, tokens["nll"].T, strict=True):
            sums += [np.bincount(bins, values, len(_LAST_CONTEXTS)) for values in (tokens["tokens"], nll)]
        self._longest = max(self._longest, int(tokens["context"].max()))

    def merge(self, other: "Positions") -> None:
        self._sums += other._sums
        self._longest = max(self._longest, other._longest)

    def bins(self, model: int) -> tuple[PositionBin, ...]:
        firsts = np.concatenate([[0], _LAST_CONTEXTS[:-1]]) + 1
        return tuple(
            PositionBin(int(first), int(min(last, self._longest)), int(tokens), float(nll))
            for first, last, tokens, nll in zip(firsts, _LAST_CONTEXTS, *self._sums[model], strict=True)
            if tokens
        )


def add_bins(by_run: Sequence[Sequence[PositionBin]]) -> tuple[PositionBin, ...]:
    """The bins of several runs together."""
    total = Positions(1)
    for each in chain.from_iterable(by_run):
        total._sums[0, :, np.searchsorted(_LAST_CONTEXTS, each.context)] += each.tokens, each.nll
        total._longest = max(total._longest, each.last_context)
    return total.bins(0)
