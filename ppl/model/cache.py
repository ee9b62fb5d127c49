"""Fork a model's KV cache, so that several branches continue one prefix."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# A token's activations in the layers take about this many times the memory of its last hidden state.
ACTIVATIONS = 16
# Attention copies a layer's keys and values again, once for each query head that shares them.
_COPIES = 4


def fork_cache(cache: Any, rows: Tensor) -> Any:
    """A KV cache with these rows of `cache`, which keeps its own contents."""
    _stop_copying(cache)
    fork = copy.deepcopy(cache)
    fork.reorder_cache(rows)
    return fork


@dataclass(frozen=True)
class CacheSize:
    """A KV cache's memory, in the unit of a batch's budget: one token's activations."""

    # For each token in it: what is stored once, what a branch borrows for one layer, and what a branch copies.
    stored: float = 0
    borrowed: float = 0
    copied: float = 0
    # What a branch copies whatever its length, such as a recurrent state.
    fixed: float = 0

    @classmethod
    def of(cls, short: Any, long: Any, lengths: tuple[int, int], states: Tensor) -> "CacheSize":
        """Measure it from caches of one row at two lengths, and the hidden states of any pass."""
        token = ACTIVATIONS * states.shape[-1] * states.element_size()
        less, more = _copied_bytes(short), _copied_bytes(long)
        copied = (more - less) / (lengths[1] - lengths[0])
        layers = [layer.token_bytes for layer in long.layers if isinstance(layer, _Shared)]
        sizes = sum(layers), _COPIES * max(layers, default=0), copied, less - copied * lengths[0]
        return cls(*(max(size, 0) / token for size in sizes))

    def kept(self, start: int, stop: int) -> float:
        """What a row that has read tokens [start, stop) still holds after its pass."""
        return self.stored * (stop - start) + self.copied * stop + self.fixed

    def taken(self, start: int, stop: int) -> float:
        """What that row's cache takes during its pass."""
        return self.kept(start, stop) + self.borrowed * stop


@dataclass(frozen=True)
class _Stretch:
    """The keys and values of one pass, (its rows, heads, tokens, dim), and which row each branch has."""

    keys: Tensor
    values: Tensor
    rows: Tensor | None = None


class _Shared(DynamicLayer):
    """A layer that keeps each prefix once, and puts a branch's keys together only while its attention runs.

    Its own `keys` and `values` are one number wide. They let transformers count the tokens, as it does for masks.
    """

    stretches: tuple[_Stretch, ...]

    @property
    def token_bytes(self) -> int:
        return sum(it[0, ..., 0, :].nbytes for it in (self.stretches[0].keys, self.stretches[0].values))

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return copy.copy(self)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        rows = beam_idx.to(self.stretches[0].keys.device)
        self.stretches = tuple(
            replace(stretch, rows=rows if stretch.rows is None else stretch.rows[rows])
            for stretch in self.stretches
        )

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        counted, _ = super().update(_narrow(key_states), _narrow(value_states), *args, **kwargs)
        self.stretches += (_Stretch(key_states, value_states),)
        return tuple(
            self._joined(name, len(key_states))[..., -counted.shape[-2] :, :] for name in ("keys", "values")
        )

    def _joined(self, name: str, branches: int) -> Tensor:
        parts = []
        for stretch in self.stretches:
            part = getattr(stretch, name)
            is_in_order = stretch.rows is None or len(part) == 1
            parts.append(part.expand(branches, *part.shape[1:]) if is_in_order else part[stretch.rows])
        return torch.cat(parts, -2)


class _SharedSliding(_Shared, DynamicSlidingWindowLayer):
    """A shared layer with a sliding window."""


SHARED_KINDS: dict[type, type] = {DynamicLayer: _Shared, DynamicSlidingWindowLayer: _SharedSliding}


def _stop_copying(cache: Any) -> None:
    """Make the plain attention layers shared. Any other kind is copied whole for each branch."""
    for layer in cache.layers:
        if type(layer) in SHARED_KINDS and layer.get_seq_length() and layer.keys.ndim == 4:
            layer.__class__ = SHARED_KINDS[type(layer)]
            layer.stretches = (_Stretch(layer.keys, layer.values),)
            layer.keys = layer.values = _narrow(layer.keys)


def _narrow(states: Tensor) -> Tensor:
    return states[:1, :1, :, :1]


def _copied_bytes(cache: Any) -> int:
    copies: dict[int, Any] = {}
    _stop_copying(cache)
    copy.deepcopy(cache, copies)
    return sum(it.nbytes for it in copies.values() if isinstance(it, Tensor))
