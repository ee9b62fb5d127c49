"""A batch of windows as an engine gets it, and what one forward pass costs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

# Enough rows for the matmuls to run at full speed. Larger activations are paged in afresh for each layer.
CPU_BATCH_TOKENS = 2048
GPU_BATCH_TOKENS = 16384
# What a forward pass costs, in tokens, since all the weights must be fetched.
CPU_PASS_TOKENS = 64
_LEAST_GPU_PASS_TOKENS = 512
# A GPU's host takes about 0.1 ms to launch the kernels that go with one weight matrix. Meanwhile a data-centre card
# could do this many multiplications in 16 bits, and an eighth as many in float32.
_MULTIPLICATIONS_PER_LAUNCH = 2e10
_FLOAT32_SLOWDOWN = 8


class ScheduleFault(Exception):
    """A self-check has narrowed the engine's limits, so the remaining windows need a new schedule."""


def default_batch_tokens(device: torch.device) -> int:
    return CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS


def pass_tokens(device: torch.device, dtype: str, matrix_size: float) -> int:
    """How many tokens cost as much as one more forward pass, given the mean size of the model's weight matrices."""
    if device.type != "cuda":
        return CPU_PASS_TOKENS if device.type == "cpu" else _LEAST_GPU_PASS_TOKENS
    launching = _MULTIPLICATIONS_PER_LAUNCH / matrix_size / (1 if "16" in dtype else _FLOAT32_SLOWDOWN)
    return int(min(max(launching, _LEAST_GPU_PASS_TOKENS), GPU_BATCH_TOKENS))


@dataclass(frozen=True)
class ForwardPass:
    """One forward pass, over tokens [start, stop) of each window in `sources`.

    At a `level` above 0, each window continues row `parents` of the latest prefix pass one level lower.
    """

    sources: np.ndarray
    parents: np.ndarray
    level: int
    start: int
    stop: int
    # Whether it reads prefixes, whose cache is kept. If not, it takes its windows to their ends.
    is_prefix: bool = False
    # In a packed pass, each window's row. `stop - start` is then the widest row's width.
    rows: np.ndarray | None = None

    @property
    def height(self) -> int:
        return len(self.sources) if self.rows is None else int(self.rows[-1]) + 1


@dataclass(frozen=True)
class Packed:
    """Rows that each hold a tree of tokens in depth-first order. The first three arrays are (rows, width)."""

    ids: np.ndarray
    # Each token's distance from the start of its windows.
    depths: np.ndarray
    # The place after the last token that descends from it. Those in between attend to it.
    ends: np.ndarray
    # (windows, longest): the place of each window's tokens in its row.
    places: np.ndarray


def pack(inputs: np.ndarray, lengths: np.ndarray, rows: np.ndarray) -> Packed:
    """Pack (windows, longest) inputs into trees. `rows` gives each window's row, in rising order."""
    depth = np.arange(inputs.shape[1])
    is_real = depth < lengths[:, None]
    is_repeat = np.zeros_like(is_real)
    is_repeat[1:] = (inputs[1:] == inputs[:-1]) & is_real[:-1] & (rows[1:] == rows[:-1])[:, None]
    is_new = is_real & ~np.logical_and.accumulate(is_repeat, 1)
    # Number the new tokens through all rows. A repeat takes the number of the latest new token above it.
    numbers = np.maximum.accumulate(is_new.cumsum().reshape(is_new.shape) * is_new) - 1
    counts = is_new.sum(1)
    row_starts = (counts.cumsum() - counts)[np.searchsorted(rows, rows)]
    places, stops = numbers - row_starts[:, None], counts.cumsum() - row_starts

    shape = rows[-1] + 1, stops.max()
    # Padding repeats a real token, and no other token attends to it.
    ids, depths = np.full(shape, inputs[0, 0]), np.zeros(shape, np.int64)
    ends = np.tile(np.arange(1, shape[1] + 1), (shape[0], 1))
    window, depth = is_real.nonzero()
    at = rows[window], places[is_real]
    ids[at], depths[at] = inputs[is_real], depth
    np.maximum.at(ends, at, stops[window])
    return Packed(ids, depths, ends, places)


@dataclass(frozen=True)
class Batch:
    """The token ids of one forward pass, and the places whose hidden states are wanted.

    With no KV cache and no packed rows, an engine's answer is `hidden_states(inputs)[rows, positions]`.
    """

    forward_pass: ForwardPass
    # (windows, longest), from the windows' first tokens on, and padded on the right.
    inputs: np.ndarray
    lengths: np.ndarray
    # For each scored token: its row of `inputs`, the position that predicts it, and its window's number in the chunk.
    rows: np.ndarray
    positions: np.ndarray
    windows: np.ndarray
    chunk: int
    # An engine with a KV cache reads a longer input by chunked prefill.
    prefill_tokens: int

    @cached_property
    def packed(self) -> Packed | None:
        start, rows = self.forward_pass.start, self.forward_pass.rows
        return None if rows is None else pack(self.inputs[:, start:], self.lengths - start, rows)

    def locate(self, window: np.ndarray, position: np.ndarray) -> np.ndarray:
        """The row and the place in it, (2, tokens), at which the forward pass has these positions of these inputs."""
        depth = position - self.forward_pass.start
        if self.packed is None or self.forward_pass.rows is None:
            return np.stack([window, depth])
        return np.stack([self.forward_pass.rows[window], self.packed.places[window, depth]])
