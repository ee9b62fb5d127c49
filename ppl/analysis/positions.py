"""A run's loss by the length of each token's context."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby

import numpy as np

from ppl.analysis.accumulators import Accumulator
from ppl.inputs.chunks import Chunk
from ppl.results.corpus import PositionBin
from ppl.scoring.token_table import TokenTable

# The longest context in each bin: 1 to 8, 10, 12, 14, 16, 20 and so on, four to each doubling.
_LAST_CONTEXTS = np.unique([1, 2, 3, *(step << power for power in range(40) for step in (4, 5, 6, 7))])

# A bin's first and last context, its count of tokens, and their sum or their mean.
Bin = tuple[int, int, int, float]


def merge_bins(bins: Sequence[Bin], most: int) -> Iterator[Bin]:
    """Bins of means, merged if there are too many: one to each doubling, with the shortest contexts together."""
    first_power = (bins[-1][1] - 1).bit_length() - most + 1
    for _, merged in groupby(
        bins, lambda it: it if len(bins) <= most else max((it[1] - 1).bit_length(), first_power)
    ):
        firsts, lasts, tokens, means = zip(*merged, strict=True)
        yield firsts[0], lasts[-1], sum(tokens), float(np.average(means, weights=tokens))


class ContextSums:
    """The count of tokens and the sum of a value, by how many tokens the model had read."""

    def __init__(self) -> None:
        self._sums = np.zeros((2, len(_LAST_CONTEXTS)))
        self._longest = 0

    def add(self, contexts: np.ndarray, values: np.ndarray, tokens: np.ndarray | None = None) -> None:
        bins = np.searchsorted(_LAST_CONTEXTS, contexts)
        self._sums += [np.bincount(bins, weights, len(_LAST_CONTEXTS)) for weights in (tokens, values)]
        self._longest = max(self._longest, int(contexts.max()))

    def merge(self, other: "ContextSums") -> None:
        self._sums += other._sums
        self._longest = max(self._longest, other._longest)

    def list_bins(self) -> list[Bin]:
        """The sums of the bins that hold a token."""
        firsts = np.concatenate([[0], _LAST_CONTEXTS[:-1]]) + 1
        return [
            (int(first), int(min(last, self._longest)), int(tokens), float(total))
            for first, last, tokens, total in zip(firsts, _LAST_CONTEXTS, *self._sums, strict=True)
            if tokens
        ]


class Positions(Accumulator):
    """Each model's loss, by how many tokens it had read."""

    needs = frozenset({"context"})

    def __init__(self, models: int) -> None:
        self._models = [ContextSums() for _ in range(models)]

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        for sums, nll in zip(self._models, tokens["nll"].T, strict=True):
            sums.add(tokens["context"], nll)

    def merge(self, other: "Positions") -> None:
        for mine, theirs in zip(self._models, other._models, strict=True):
            mine.merge(theirs)

    def bins(self, model: int) -> tuple[PositionBin, ...]:
        return tuple(PositionBin(*each) for each in self._models[model].list_bins())


def add_bins(by_run: Sequence[Sequence[PositionBin]]) -> tuple[PositionBin, ...]:
    """The bins of several runs together."""
    total = ContextSums()
    for each in chain.from_iterable(by_run):
        total.add(np.array([each.last_context]), np.array([each.nll]), np.array([each.tokens]))
    return tuple(PositionBin(*each) for each in total.list_bins())
