"""Group windows of similar length under a budget of tokens."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

GPU_BATCH_TOKENS = 16384
# Enough rows for the matmuls to run at full speed. Larger activations are paged in afresh for each layer.
CPU_BATCH_TOKENS = 2048
_MOST_PADDING = 0.06
# What a forward pass costs, in tokens, since all the weights must be fetched.
CPU_PASS_TOKENS = 64
_LEAST_GPU_PASS_TOKENS = 512
# A GPU's host takes about 0.1 ms to launch the kernels that go with one weight matrix. Meanwhile a data-centre card
# could do this many multiplications in 16 bits, and an eighth as many in float32.
_MULTIPLICATIONS_PER_LAUNCH = 2e10
_FLOAT32_SLOWDOWN = 8


def default_batch_tokens(device: torch.device) -> int:
    return CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS


def pass_tokens(device: torch.device, dtype: str, matrix_size: float) -> int:
    """How many tokens cost as much as one more forward pass, given the mean size of the model's weight matrices."""
    if device.type != "cuda":
        return CPU_PASS_TOKENS if device.type == "cpu" else _LEAST_GPU_PASS_TOKENS
    launching = _MULTIPLICATIONS_PER_LAUNCH / matrix_size / (1 if "16" in dtype else _FLOAT32_SLOWDOWN)
    return int(min(max(launching, _LEAST_GPU_PASS_TOKENS), GPU_BATCH_TOKENS))


@dataclass
class BatchBudget:
    """Holds the limits on a batch, which lack of memory lowers for good."""

    tokens: int
    may_keep_prefixes: bool = True
    # A longer input goes through the body in pieces of this many tokens.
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
