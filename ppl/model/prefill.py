"""Prefill a shared prefix once, with a KV cache or a packed row, as far as that gives the whole input's logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ppl.errors import PplError, first_line, is_out_of_memory
from ppl.model import live
from ppl.model.batches import ScheduleFault
from ppl.model.cache import SHARED_KINDS, CacheSize, fork_cache
from ppl.model.checks import Tolerance, random_tokens
from ppl.model.forward import Forward
from ppl.model.heads import HeadImpl

# A real input is checked again once it, or its cached part, is this much longer than any before.
_RECHECK_GROWTH = 1.25
_CHECKED_POSITIONS = 8
# These go wrong when they prefill from a KV cache, by so little that rounding to 16 bits could hide it from the check.
WRONG_FROM_CACHE = ("bamba", "dory", "ergo", "falcon_mamba", "jamba", "mamba", "moshi", "zamba")
# Wrong only once its cache is past its sliding window, which may happen between two checks.
_NEVER_FROM_CACHE = ("moshi",)
# The first check's passes: the earlier pass whose cache each forks, the rows of that cache, and the new tokens.
# The last repeats a fork, which must have left its parent as it was. Many models have other code for one token.
_FORKS = ((0, [1], 4), (1, [0, 0, 0], 2), (2, [2, 0], 1), (3, [1, 0, 1], 2), (0, [1, 0], 3))
_FIRST_LENGTH = 3
# From 8,192 on, Llama 4 scales attention by a token's place in its row, which packing moves by up to 1,024.
_LONGEST_PACKED = 7168


class CacheFault(Exception):
    """The model cannot prefill from its KV cache. It is scored on whole inputs instead."""


class Prefiller:
    """Prefills the rest of an input from the KV cache of its prefix, and checks that against whole inputs."""

    def __init__(self, forward: Forward, head: HeadImpl, name: str, eps: float, longest: int) -> None:
        self._forward, self._name = forward, name
        self._tolerance = Tolerance(forward, head, eps, roundings=8)
        # The longest input that may be prefilled from a cache. It falls to 0 at the first fault.
        self.longest = longest
        self.fault: str | None = None
        self._size: CacheSize | None = None
        self._may_pack, self._packing_is_checked = True, False
        # For forks and for packed rows: the longest cached part and the longest input that a check has covered.
        self._checked = {False: (0, 0), True: (0, 0)}
        self._checked_in_chunks = 0

    @property
    def longest_packed(self) -> int:
        return min(self.longest, longest_packed(self._forward.model)) if self._may_pack else 0

    def size(self) -> CacheSize:
        """The KV cache's size. The first call checks the cache, so a job that never uses it pays nothing."""
        if self._size is None:
            with self._faults():
                self._size = self._check_forks()
        return self._size

    @property
    def longest_checked(self) -> float:
        return _RECHECK_GROWTH * max(longest for _, longest in self._checked.values())

    def prefill(self, inputs: Tensor, cache: Any, parents: Tensor) -> tuple[Tensor, Any]:
        """The head's inputs for tokens that follow these rows of the cache, and the new cache."""
        with self._faults():
            return self._forward.run_with_cache(inputs, None if cache is None else fork_cache(cache, parents))

    def prefill_packed(self, trees: Tensor, start: int, cache: Any, parents: Tensor) -> Tensor:
        """The head's inputs for rows as `_run_trees` takes them. The first call checks that on random tokens."""
        with self._faults(is_packed=True):
            if not self._packing_is_checked:
                self._check_packing()
            return _run_trees(
                self._forward, trees, start, None if cache is None else fork_cache(cache, parents)
            )

    def check_branch(
        self,
        ids: np.ndarray,
        cached: int,
        first: int,
        is_packed: bool,
        states_at: Callable[[np.ndarray], Tensor],
    ) -> None:
        """Check a real input from position `first` on, unless one of about its size has been checked."""
        sizes, checked = (cached, len(ids)), self._checked[is_packed]
        if any(size > _RECHECK_GROWTH * known for size, known in zip(sizes, checked, strict=True)):
            positions = _pick_positions(first, len(ids))
            with self._faults(is_packed):
                self._check(torch.from_numpy(ids)[None], positions, states_at(positions))
            self._checked[is_packed] = max(cached, checked[0]), max(len(ids), checked[1])

    def chunked_prefill(self, inputs: Tensor, prefill_tokens: int) -> Tensor:
        """The head's inputs for one long row. As much as fits is checked whole, and the rest by other cuts."""
        self.size()
        with self._faults():
            shorter = prefill_tokens - prefill_tokens // 4 - 1
            if not self._checked_in_chunks:
                head, positions = inputs[:, :prefill_tokens], _pick_positions(shorter, prefill_tokens)
                self._check(head, positions, self._prefill_in_chunks(head, shorter)[0, positions])
            states = self._prefill_in_chunks(inputs, prefill_tokens)
            if inputs.shape[1] > _RECHECK_GROWTH * self._checked_in_chunks:
                positions = _pick_positions(shorter, inputs.shape[1])
                self._compare(
                    states[0, positions], lambda: self._prefill_in_chunks(inputs, shorter)[0, positions]
                )
                self._checked_in_chunks = inputs.shape[1]
            return states

    def _prefill_in_chunks(self, inputs: Tensor, prefill_tokens: int) -> Tensor:
        cache, parts = None, []
        for ids in inputs.split(prefill_tokens, 1):
            states, cache = self._forward.run_with_cache(ids, cache)
            parts.append(states)
        return torch.cat(parts, 1)

    def _check_forks(self) -> CacheSize:
        forward = self._forward
        kind = getattr(live.text_config(forward.model), "model_type", None)
        if kind in (WRONG_FROM_CACHE if self._tolerance.is_coarse else _NEVER_FROM_CACHE):
            raise ValueError("its logits would differ from those of the whole input")
        tokens = random_tokens(forward.model, (len(_FORKS) + 1, 3, 4))
        inputs = [tokens[0, :2, :_FIRST_LENGTH]]
        states, cache = forward.run_with_cache(inputs[0], None)
        caches = [cache]
        for (parent, rows, width), choices in zip(_FORKS, tokens[1:], strict=True):
            new = choices[: len(rows), :width]
            states, cache = forward.run_with_cache(new, fork_cache(caches[parent], torch.tensor(rows)))
            inputs.append(torch.cat([inputs[parent][rows], new], 1))
            caches.append(cache)
            # These two rest on all the passes before them.
            if len(inputs) >= len(_FORKS):
                length = inputs[-1].shape[1]
                self._check(inputs[-1], np.arange(length - width, length), states.flatten(0, 1))
        lengths = _FIRST_LENGTH, inputs[1].shape[1]
        return CacheSize.of(fork_cache(caches[0], torch.tensor([0])), caches[1], lengths, states)

    def _check_packing(self) -> None:
        """Check a tree with two branches. The second must neither see the first nor count its positions."""
        ids = random_tokens(self._forward.model, (1, 8))
        depths, ends = [0, 1, 2, 3, 4, 2, 3, 4], [8, 8, 5, 5, 5, 8, 8, 8]
        trees = torch.cat([ids, torch.tensor([depths, ends], device="cpu")])[:, None]
        states = _run_trees(self._forward, trees.to(self._forward.device), 0, None)
        self._check(ids[:, [0, 1, 5, 6, 7]], np.arange(2, 5), states[0, 5:])
        self._packing_is_checked = True

    def _check(self, inputs: Tensor, positions: np.ndarray, states: Tensor) -> None:
        """Compare the states at these positions of each input with a pass over the whole."""
        self._compare(states, lambda: self._forward.head_inputs(inputs)[:, positions].flatten(0, 1))

    def _compare(self, states: Tensor, recompute: Callable[[], Tensor]) -> None:
        if not self._tolerance.allows(states, recompute):
            raise ValueError("its logits differ from those of the whole input")

    @contextmanager
    def _faults(self, is_packed: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, PplError) or is_out_of_memory(error):
                raise
            if is_packed:
                self._may_pack = False
                raise ScheduleFault from error
            self.longest, self.fault = (
                0,
                f"{self._name} cannot prefill from its KV cache: {first_line(error)}",
            )
            raise CacheFault(self.fault) from error


def _pick_positions(start: int, stop: int) -> np.ndarray:
    """A few positions, closer together toward the end, where the deepest branch is."""
    return np.unique(stop - np.geomspace(1, stop - start, _CHECKED_POSITIONS).round().astype(int))


def longest_packed(model: nn.Module) -> int:
    """The longest input that this model may read in a packed row. 0 if none.

    Its attention must follow the mask alone, as transformers declares for the models that vLLM can run.
    No layer may be recurrent. A sliding window is no part of our mask, so an input must lie within it.
    """
    config = live.text_config(model)
    is_masked = getattr(config, "_attn_implementation", None) in ("sdpa", "eager")
    if not (is_masked and getattr(model, "_supports_attention_backend", False)):
        return 0
    try:
        layers = DynamicCache(config=config).layers
    # The model has a kind of layer that only its own cache knows.
    except (KeyError, AttributeError):
        return 0
    if not all(type(layer) in SHARED_KINDS for layer in layers):
        return 0
    return min([_LONGEST_PACKED, *(getattr(layer, "sliding_window", _LONGEST_PACKED) for layer in layers)])


def _run_trees(forward: Forward, trees: Tensor, start: int, cache: Any) -> Tensor:
    """The head's inputs for packed rows, in which a token sees its ancestors and the `start` tokens in `cache`.

    `trees` is (3, rows, width): each token's id, its depth, and the end of its descendants.
    """
    ids, depths, ends = trees
    places = torch.arange(ids.shape[1], device=ids.device)
    sees = (places[None, :] <= places[:, None]) & (places[:, None] < ends[:, None, :])
    mask = torch.cat([sees.new_ones(*ids.shape, start), sees], -1)[:, None]
    if forward.has_eager_attention:
        mask = (~mask).to(forward.dtype) * torch.finfo(forward.dtype).min
    return forward.run_packed(ids, start + depths, mask, cache)
