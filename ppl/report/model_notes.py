"""What the page says of all of one model's tokens, in fixed memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ppl.analysis.top import Top
from ppl.report.excerpts import Excerpt
from ppl.report.notation import LN2
from ppl.results import exp
from ppl.scoring.token_table import TokenTable

# The page gives each figure again without this many of its worst tokens.
LEFT_OUT = (1, 10, 100, 1000)
MOST_BITS = 20
_SURPRISES = 10
_DOUBLINGS = 40


@dataclass(frozen=True)
class ContextBin:
    """The tokens that had from `least` to `most` tokens of context, and their mean loss in bits."""

    least: int
    most: int
    tokens: int
    mean_context: float
    bits: float


class ModelNotes:
    """One model's histograms, and the tokens that cost it most."""

    def __init__(self) -> None:
        self.first_choices = self.infinite_losses = self._longest_context = 0
        # How many tokens cost 0 to 1 bit, 1 to 2, and so on. The last bin holds all above, infinity included.
        self.spread = np.zeros(MOST_BITS + 1, np.int64)
        # Sums over contexts of 1 token, 2, 3 to 4, 5 to 8, and so on. They leave out infinite losses.
        self._by_context = np.zeros((4, _DOUBLINGS))
        self.losses: Top[int] = Top(max(LEFT_OUT))
        self.surprises: Top[Excerpt] = Top(_SURPRISES)

    def add(self, scores: TokenTable, cut: Callable[[int, int], Excerpt]) -> None:
        """`cut` makes an excerpt of a range of the rows."""
        nll, context, finite = scores["nll"], scores["context"], np.isfinite(scores["nll"])
        self.first_choices += int(np.count_nonzero(scores["argmax"] == scores["token"]))
        self.infinite_losses += int(np.count_nonzero(~finite))
        self._longest_context = max(self._longest_context, int(context.max()))
        self.spread += np.bincount((nll / LN2).clip(0, MOST_BITS).astype(np.int64), minlength=MOST_BITS + 1)
        _, doublings = np.frexp(context[finite] - 1.0)
        summed = np.ones_like(nll), scores["bytes"], nll, context
        self._by_context += [np.bincount(doublings, column[finite], _DOUBLINGS) for column in summed]
        self.losses.offer(nll, scores["document"], scores["position"], int)
        self.surprises.offer(nll, scores["document"], scores["position"], lambda row: cut(row, row + 1))

    def merge(self, other: "ModelNotes") -> None:
        self.first_choices += other.first_choices
        self.infinite_losses += other.infinite_losses
        self._longest_context = max(self._longest_context, other._longest_context)
        self.spread += other.spread
        self._by_context += other._by_context
        self.losses.merge(other.losses)
        self.surprises.merge(other.surprises)

    def perplexities_without(self) -> dict[int, float]:
        return {count: exp(mean) for count, mean in self.losses.means_without_best(LEFT_OUT).items()}

    def by_context(self, per: str) -> list[ContextBin]:
        """The bins that hold a token. Their loss is `per` "token" or "byte"."""
        bins = []
        for at, (tokens, size, nll, context) in enumerate(self._by_context.T.tolist()):
            if tokens:
                least, most = 2**at // 2 + 1, min(2**at, self._longest_context)
                bits = nll / LN2 / (max(size, 1) if per == "byte" else tokens)
                bins.append(ContextBin(least, most, int(tokens), context / tokens, bits))
        return bins
