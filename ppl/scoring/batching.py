"""Group windows of similar length under a budget of tokens."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MOST_PADDING = 0.06


@dataclass
class BatchBudget:
    """The limits on a batch. Running out of memory lowers them for the rest of the run."""

    tokens: int
    may_keep_prefixes: bool = True
    # A longer input is read by chunked prefill, this many tokens at a time.
    prefill_tokens: int = sys.maxsize

    def take(
        self,
        lengths: np.ndarray,
        free_padding: int,
        switches: Sequence[int] = (),
        most: int | None = None,
    ) -> int:
        """How many of these inputs, which are sorted longest first, make the next batch. At least one.

        Padding is free up to what another pass would cost.
        A model changes its RoPE past each of the lengths in `switches`, so no batch has inputs on both sides.
        """
        width = int(lengths[0])
        lengths = lengths[: most or max(1, self.tokens // width)]
        floor = max((switch for switch in switches if switch < width), default=-1)
        computed = width * np.arange(1, len(lengths) + 1)
        padding = computed - lengths.cumsum()
        fits = (lengths > floor) & (padding <= np.maximum(_MOST_PADDING * computed, free_padding))
        return len(fits) if fits.all() else int(fits.argmin())
