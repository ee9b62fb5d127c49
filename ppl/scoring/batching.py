"""Group windows of similar length under a budget of tokens."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

GPU_BATCH_TOKENS = 16384
# Enough rows for the products to run at full speed. Larger activations are paged in afresh for each layer.
CPU_BATCH_TOKENS = 2048
_MOST_PADDING = 0.06
# On any device, a forward pass costs more than this many tokens of padding do.
_FREE_PADDING = 32
# What a forward pass costs, in tokens. A CPU must fetch all the weights, and a GPU's host launches every kernel.
CPU_PASS_TOKENS = 64
GPU_PASS_TOKENS = 512


def default_batch_tokens(device: torch.device) -> int:
    return CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS


def pass_tokens(device: torch.device) -> int:
    return CPU_PASS_TOKENS if device.type == "cpu" else GPU_PASS_TOKENS


@dataclass
class Batcher:
    """Holds the limits on a batch, which lack of memory lowers for good."""

    budget: int
    may_keep_prefixes: bool = True
    # A longer input goes through the body in pieces of this many tokens.
    piece: int = sys.maxsize

    def take(
        self,
        lengths: np.ndarray,
        switches: Sequence[int] = (),
        most: int | None = None,
        free_padding: int = _FREE_PADDING,
    ) -> int:
        """How many of these inputs, which are sorted longest first, make the next batch. At least one.

        A model changes its RoPE past each of the lengths in `switches`, so no batch has inputs on both sides.
        """
        width = int(lengths[0])
        lengths = lengths[: most or max(1, self.budget // width)]
        floor = max((switch for switch in switches if switch < width), default=-1)
        computed = width * np.arange(1, len(lengths) + 1)
        padding = computed - lengths.cumsum()
        fits = (lengths > floor) & (padding <= np.maximum(_MOST_PADDING * computed, free_padding))
        return len(fits) if fits.all() else int(fits.argmin())
