"""The histograms behind the page's charts. They cover every token, in fixed memory."""

from dataclasses import dataclass

import numpy as np

from ppl.report.notation import LN2

# The last bin of the spread holds all that is above, infinity included.
MOST_BITS = 20
_DOUBLINGS = 40


class Spread:
    """How many tokens cost 0 to 1 bit, 1 to 2, and so on."""

    def __init__(self) -> None:
        self.counts = np.zeros(MOST_BITS + 1, np.int64)

    def add(self, nll: np.ndarray) -> None:
        self.counts += np.bincount((nll / LN2).clip(0, MOST_BITS).astype(np.int64), minlength=MOST_BITS + 1)

    def merge(self, other: "Spread") -> None:
        self.counts += other.counts


@dataclass(frozen=True)
class ContextBin:
    """Sums over the tokens that had from `least` to `most` tokens of context."""

    least: int
    most: int
    tokens: int
    bytes: int
    nll: float
    mean_context: float


class LossByContext:
    """Sums over contexts of 1 token, 2, 3 to 4, 5 to 8, and so on. Infinite losses are only counted."""

    def __init__(self) -> None:
        self._sums = np.zeros((4, _DOUBLINGS))
        self._longest = 0
        self.infinite = 0

    def add(self, context: np.ndarray, nll: np.ndarray, size: np.ndarray) -> None:
        finite = np.isfinite(nll)
        self.infinite += int(np.count_nonzero(~finite))
        self._longest = max(self._longest, int(context.max()))
        _, doublings = np.frexp(context[finite] - 1.0)
        for sums, weights in zip(self._sums, (None, size[finite], nll[finite], context[finite]), strict=True):
            sums += np.bincount(doublings, weights, _DOUBLINGS)

    def merge(self, other: "LossByContext") -> None:
        self._sums += other._sums
        self._longest = max(self._longest, other._longest)
        self.infinite += other.infinite

    def bins(self) -> list[ContextBin]:
        return [
            ContextBin(
                2**at // 2 + 1, min(2**at, self._longest), int(tokens), int(size), nll, context / tokens
            )
            for at, (tokens, size, nll, context) in enumerate(self._sums.T.tolist())
            if tokens
        ]
