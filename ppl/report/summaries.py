"""What the page says of all the tokens, in fixed memory. Those of any split of the rows merge to the whole's."""

from dataclasses import dataclass

import numpy as np

from ppl.report.notation import LN2

# The last bin of the spread holds all that is above, infinity included.
MOST_BITS = 20
_DOUBLINGS = 40
_MOST_LEFT_OUT = 1000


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


class Heaviest:
    """The largest values, and the sum of the rest. Taking them from a total would fail on an infinite one."""

    def __init__(self) -> None:
        self._largest = np.zeros(0)
        self._rest = 0.0
        self._count = 0

    def add(self, values: np.ndarray) -> None:
        self._count += len(values)
        self._keep(values)

    def merge(self, other: "Heaviest") -> None:
        self._count += other._count
        self._rest += other._rest
        self._keep(other._largest)

    def means_without(self) -> dict[int, float]:
        """The mean without the largest 1, 10, 100 and 1000, as far as half of the values are left."""
        descending = np.sort(self._largest)[::-1].tolist()
        return {
            left_out: sum(descending[left_out:], self._rest) / (self._count - left_out)
            for left_out in (1, 10, 100, _MOST_LEFT_OUT)
            if 2 * left_out <= self._count
        }

    def _keep(self, values: np.ndarray) -> None:
        values = np.concatenate([self._largest, values])
        surplus = max(len(values) - _MOST_LEFT_OUT, 0)
        if surplus:
            values.partition(surplus)
        with np.errstate(invalid="ignore"):
            self._rest += float(values[:surplus].sum())
        self._largest = values[surplus:].copy()
