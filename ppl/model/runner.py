"""The model runner, which makes a resident model's forward passes and picks out the wanted hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.model.batches import Batch
from ppl.model.placement import to_device
from ppl.model.prefill import Prefiller


@dataclass(frozen=True)
class _Output:
    """One forward pass's hidden states, (rows, tokens, D), and a prefix's KV cache."""

    batch: Batch
    states: Tensor
    cache: Any = None


class ModelRunner:
    """Runs one model's forward passes, and keeps the KV caches of shared prefixes."""

    def __init__(
        self, run_whole: Callable[[Tensor], Tensor], prefiller: Prefiller, device: torch.device
    ) -> None:
        self._run_whole, self._prefiller, self._device = run_whole, prefiller, device
        self._levels: list[_Output] = []

    def clear_cache(self) -> None:
        self._levels.clear()

    @property
    def cached_prefix(self) -> np.ndarray | None:
        """The ids of the prefix in the KV cache, if it holds exactly one."""
        has_one = self._levels and len(self._levels[0].batch.inputs) == 1
        return self._levels[0].batch.inputs[0] if has_one else None

    def run(self, batch: Batch) -> Tensor:
        """The hidden states of the batch's scored tokens. A batch of prefixes has none, and leaves its cache."""
        forward_pass = batch.forward_pass
        del self._levels[forward_pass.level :]
        if forward_pass.is_prefix:
            self._levels.append(self._prefill_rest(batch))
            return torch.empty(0)
        if not forward_pass.level and batch.packed is None:
            return _pick_states(_Output(batch, self._prefill_whole(batch)), batch.rows, batch.positions)
        is_empty = forward_pass.stop == forward_pass.start
        own = _Output(batch, torch.empty(0)) if is_empty else self._prefill_rest(batch)
        self._check_a_branch(own)
        return self._gather(own, batch.rows, batch.positions)

    def _prefill_whole(self, batch: Batch) -> Tensor:
        ids = to_device(batch.inputs, self._device)
        if batch.prefill_tokens < ids.shape[1] <= self._prefiller.longest:
            return self._prefiller.chunked_prefill(ids, batch.prefill_tokens)
        return self._run_whole(ids)

    def _prefill_rest(self, batch: Batch) -> _Output:
        forward_pass, packed, device = batch.forward_pass, batch.packed, self._device
        prefiller, cache = self._prefiller, self._levels[-1].cache if forward_pass.level else None
        if packed is None or forward_pass.rows is None:
            ids, parents = (
                to_device(it, device) for it in (batch.inputs[:, forward_pass.start :], forward_pass.parents)
            )
            return _Output(batch, *prefiller.prefill(ids, cache, parents))
        trees = to_device(np.stack([packed.ids, packed.depths, packed.ends]), device)
        parents = to_device(forward_pass.parents[np.unique(forward_pass.rows, return_index=True)[1]], device)
        return _Output(batch, prefiller.prefill_packed(trees, forward_pass.start, cache, parents))

    def _gather(self, own: _Output, window: np.ndarray, position: np.ndarray) -> Tensor:
        parts, order, stop = [], [], np.inf
        # A scored token may lie inside a prefix, whose pass has its state.
        for output in (own, *reversed(self._levels)):
            forward_pass = output.batch.forward_pass
            inside = np.flatnonzero((forward_pass.start <= position) & (position < stop))
            if len(inside):
                parts.append(_pick_states(output, window[inside], position[inside]))
                order.append(inside)
            window, stop = forward_pass.parents[window], forward_pass.start
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts)[to_device(np.concatenate(order).argsort(), parts[0].device)]

    def _check_a_branch(self, own: _Output) -> None:
        """Check the longest window that sharing bears on. Its states rest on every level of prefixes."""
        batch = own.batch
        # The first prefix is read in the usual way, and so is a packed window until it leaves the first in its row.
        firsts = np.full(len(batch.lengths), self._levels[0].batch.forward_pass.stop if self._levels else 0)
        if batch.packed is not None and not self._levels:
            firsts = (batch.packed.places == np.arange(batch.packed.places.shape[1])).cumprod(1).sum(1)
        window = int((batch.lengths * (firsts < batch.lengths)).argmax())
        if firsts[window] < batch.lengths[window]:
            self._prefiller.check_branch(
                batch.inputs[window, : batch.lengths[window]],
                batch.forward_pass.start,
                int(firsts[window]),
                batch.packed is not None,
                lambda positions: self._gather(own, np.full(len(positions), window), positions),
            )


def _pick_states(output: _Output, window: np.ndarray, position: np.ndarray) -> Tensor:
    rows, places = to_device(output.batch.locate(window, position), output.states.device)
    return output.states[rows, places]
