"""Group windows of similar length under a budget of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

GPU_BATCH_TOKENS = 16384
# Enough rows for the products to run at full speed. Larger activations are paged in afresh for each layer.
CPU_BATCH_TOKENS = 2048
_MOST_PADDING = 0.06
# A forward pass costs more than this many tokens of padding do.
_FREE_PADDING = 32


def default_batch_tokens(device: torch.device) -> int:
    return CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS


@dataclass
class Batcher:
    """Holds the budget of tokens in a batch, which lack of memory lowers for good."""

    budget: int

    def take(self, lengths: np.ndarray, switches: Sequence[int] = ()) -> int:
        """How many of these inputs, which are sorted longest first, make the next batch. At least one.

        A model changes its RoPE past each of the lengths in `switches`, so no batch has inputs on both sides.
        """
        width = int(lengths[0])
        lengths = lengths[: max(1, self.budget // width)]
        floor = max((switch for switch in switches if switch < width), default=0)
        computed = width * np.arange(1, len(lengths) + 1)
        padding = computed - lengths.cumsum()
        fits = (lengths > floor) & (padding <= np.maximum(_MOST_PADDING * computed, _FREE_PADDING))
        return len(fits) if fits.all() else int(fits.argmin())
