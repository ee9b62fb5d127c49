"""Read on from a model's cache, as far as that is seen to give the logits of the whole input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ppl.errors import PplError, first_line, is_out_of_memory
from ppl.model import live
from ppl.model.cache import CacheSize, forked
from ppl.model.checks import distance, random_tokens
from ppl.model.forward import Forward
from ppl.model.paths import Path

# A real input is checked again once it, or its cached part, is this much longer than any before.
_RECHECK_GROWTH = 1.25
_CHECKED_POSITIONS = 8
_FLOAT32_NOISE = 3e-5
# These go wrong when they read on from a cache, by so little that rounding to 16 bits could hide it from the check.
WRONG_FROM_CACHE = ("bamba", "dory", "ergo", "falcon_mamba", "jamba", "mamba", "moshi", "zamba")
# Wrong only once its cache is past its sliding window, which may happen between two checks.
_NEVER_FROM_CACHE = ("moshi",)
# The first check's passes: which earlier pass each goes on from, from which of its rows, and by how many tokens.
# The last repeats a fork, which must have left its parent as it was. Many models have other code for one token.
_FORKS = ((0, [1], 4), (1, [0, 0, 0], 2), (2, [2, 0], 1), (3, [1, 0, 1], 2), (0, [1, 0], 3))
_FIRST_LENGTH = 3


class CacheFault(Exception):
    """The model cannot read on from its cache. It is scored on whole inputs instead."""


class Continuer:
    """Runs a model's body on the rest of an input, given the cache of its beginning."""

    def __init__(self, forward: Forward, path: Path, name: str, eps: float, longest: int) -> None:
        self._forward, self._path, self._name = forward, path, name
        self._tolerance = max(8 * eps, _FLOAT32_NOISE)
        # The longest input that may be read from a cache. It falls to 0 at the first fault.
        self.longest = longest
        self.fault: str | None = None
        self._size: CacheSize | None = None
        self._checked_start = self._checked_stop = self._checked_in_pieces = 0

    def size(self) -> CacheSize:
        """The first call checks the cache on random tokens, so a job that never uses it pays nothing."""
        if self._size is None:
            with self._faults():
                self._size = self._check_forks()
        return self._size

    def is_checked(self, stop: int) -> bool:
        return stop <= _RECHECK_GROWTH * self._checked_stop

    def read(self, inputs: Tensor, start: int, cache: Any, parents: Tensor) -> tuple[Tensor, Any]:
        """The head's inputs from token `start` on, and the new cache. The first row must have no padding."""
        with self._faults():
            own = None if cache is None else forked(cache, parents)
            states, own = self._forward.continued(inputs[:, start:], own)
            if start > _RECHECK_GROWTH * self._checked_start or (
                start and not self.is_checked(inputs.shape[1])
            ):
                self._check(inputs[:1], states[:1])
                self._checked_start = max(self._checked_start, start)
                self._checked_stop = max(self._checked_stop, inputs.shape[1])
        return states, own

    def in_pieces(self, inputs: Tensor, piece: int) -> Tensor:
        """The head's inputs for one long row. As much as fits is checked whole, and the rest by other cuts."""
        self.size()
        with self._faults():
            shorter = piece - piece // 4 - 1
            if not self.is_checked(piece):
                self._check(inputs[:, :piece], self._pieces(inputs[:, :piece], shorter))
                self._checked_stop = piece
            states = self._pieces(inputs, piece)
            if inputs.shape[1] > _RECHECK_GROWTH * self._checked_in_pieces:
                self._compare(states, self._pieces(inputs, shorter))
                self._checked_in_pieces = inputs.shape[1]
            return states

    def _pieces(self, inputs: Tensor, piece: int) -> Tensor:
        cache, parts = None, []
        for ids in inputs.split(piece, 1):
            states, cache = self._forward.continued(ids, cache)
            parts.append(states)
        return torch.cat(parts, 1)

    def _check_forks(self) -> CacheSize:
        forward = self._forward
        kind = getattr(live.text_config(forward.model), "model_type", None)
        if kind in (WRONG_FROM_CACHE if self._tolerance > _FLOAT32_NOISE else _NEVER_FROM_CACHE):
            raise ValueError("its logits would differ from those of the whole input")
        tokens = random_tokens(forward.model, (len(_FORKS) + 1, 3, 4))
        inputs = [tokens[0, :2, :_FIRST_LENGTH]]
        states, cache = forward.continued(inputs[0], None)
        caches = [cache]
        for (parent, rows, width), choices in zip(_FORKS, tokens[1:], strict=True):
            new = choices[: len(rows), :width]
            states, cache = forward.continued(new, forked(caches[parent], torch.tensor(rows)))
            inputs.append(torch.cat([inputs[parent][rows], new], 1))
            caches.append(cache)
            # These two rest on all the passes before them.
            if len(inputs) >= len(_FORKS):
                self._check(inputs[-1], states)
        lengths = _FIRST_LENGTH, inputs[1].shape[1]
        return CacheSize.of(forked(caches[0], torch.tensor([0])), caches[1], lengths, states)

    def _check(self, inputs: Tensor, states: Tensor) -> None:
        """Hold the last positions of these inputs, as read from the cache, against a pass over the whole."""
        self._compare(states, self._forward.head_inputs(inputs)[:, -states.shape[1] :])

    def _compare(self, states: Tensor, others: Tensor) -> None:
        positions = torch.linspace(0, states.shape[1] - 1, _CHECKED_POSITIONS).long().unique()
        actual, expected = (self._path.logits(it[:, positions].flatten(0, 1)) for it in (states, others))
        if not (actual.isnan() == expected.isnan()).all() or distance(actual, expected) > self._tolerance:
            raise ValueError("its logits differ from those of the whole input")

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, PplError) or is_out_of_memory(error):
                raise
            self.longest, self.fault = 0, f"{self._name} cannot read on from its cache: {first_line(error)}"
            raise CacheFault(self.fault) from error
