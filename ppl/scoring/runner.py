"""Run the models' bodies on planned passes, and pick out the hidden states that predict scored tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.model.causal import CausalModel
from ppl.model.transfers import to_device
from ppl.scoring.batching import BatchBudget
from ppl.scoring.packing import Packed, pack
from ppl.scoring.scheduler import ForwardPass


@dataclass(frozen=True)
class Batch:
    """A planned pass with its token ids, which all the models of a run read."""

    forward_pass: ForwardPass
    # (windows, longest), from the windows' first tokens on.
    inputs: np.ndarray
    lengths: np.ndarray
    packed: Packed | None = None

    @classmethod
    def of(cls, forward_pass: ForwardPass, inputs: np.ndarray, lengths: np.ndarray) -> "Batch":
        if forward_pass.rows is None:
            return cls(forward_pass, inputs, lengths)
        packed = pack(inputs[:, forward_pass.start :], lengths - forward_pass.start, forward_pass.rows)
        return cls(forward_pass, inputs, lengths, packed)

    def locate(self, window: np.ndarray, position: np.ndarray) -> np.ndarray:
        """The row and the place in it, (2, tokens), of these positions in these of its windows."""
        depth = position - self.forward_pass.start
        if self.packed is None or self.forward_pass.rows is None:
            return np.stack([window, depth])
        return np.stack([self.forward_pass.rows[window], self.packed.places[window, depth]])


@dataclass(frozen=True)
class _Read:
    """What one pass gave: (rows, their tokens, ...), and a prefix's cache."""

    batch: Batch
    states: Tensor
    cache: Any = None


class ModelRunner:
    """One model's way through a job. It keeps the prefixes from which the next pass may go on."""

    def __init__(self, model: CausalModel, budget: BatchBudget) -> None:
        self._model, self._budget = model, budget
        self._levels: list[_Read] = []

    def forget(self) -> None:
        self._levels.clear()

    @property
    def header(self) -> np.ndarray | None:
        """The ids of the one prefix from which the latest passes went on, if there was one."""
        has_one = self._levels and len(self._levels[0].batch.inputs) == 1
        return self._levels[0].batch.inputs[0] if has_one else None

    def read_prefixes(self, batch: Batch) -> None:
        del self._levels[batch.forward_pass.level :]
        self._levels.append(self._continued(batch))

    def scored_rows(self, batch: Batch, window: np.ndarray, position: np.ndarray) -> Tensor:
        """Read windows to their ends. Only the states at these places go on to the head."""
        forward_pass = batch.forward_pass
        del self._levels[forward_pass.level :]
        if not forward_pass.level and batch.packed is None:
            return _picked(_Read(batch, self._whole(batch.inputs)), window, position)
        own = (
            self._continued(batch) if forward_pass.stop > forward_pass.start else _Read(batch, torch.empty(0))
        )
        self._check_a_branch(own)
        return self._gathered(own, window, position)

    def _whole(self, inputs: np.ndarray) -> Tensor:
        model, ids = self._model, to_device(inputs, self._model.device)
        if self._budget.prefill_tokens < ids.shape[1] <= model.prefiller.longest:
            return model.prefiller.chunked_prefill(ids, self._budget.prefill_tokens)
        return model.states(ids)

    def _continued(self, batch: Batch) -> _Read:
        forward_pass, packed, device = batch.forward_pass, batch.packed, self._model.device
        prefiller, cache = self._model.prefiller, self._levels[-1].cache if forward_pass.level else None
        if packed is None or forward_pass.rows is None:
            ids, parents = (
                to_device(it, device) for it in (batch.inputs[:, forward_pass.start :], forward_pass.parents)
            )
            return _Read(batch, *prefiller.read(ids, cache, parents))
        trees = to_device(np.stack([packed.ids, packed.depths, packed.ends]), device)
        parents = to_device(forward_pass.parents[np.unique(forward_pass.rows, return_index=True)[1]], device)
        return _Read(batch, prefiller.read_packed(trees, forward_pass.start, cache, parents))

    def _gathered(self, own: _Read, window: np.ndarray, position: np.ndarray) -> Tensor:
        parts, order, stop = [], [], np.inf
        # A scored token may lie inside a prefix, whose pass has its state.
        for read in (own, *reversed(self._levels)):
            forward_pass = read.batch.forward_pass
            inside = np.flatnonzero((forward_pass.start <= position) & (position < stop))
            if len(inside):
                parts.append(_picked(read, window[inside], position[inside]))
                order.append(inside)
            window, stop = forward_pass.parents[window], forward_pass.start
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts)[to_device(np.concatenate(order).argsort(), parts[0].device)]

    def _check_a_branch(self, own: _Read) -> None:
        """The longest window that sharing bears on. Its states rest on every level of prefixes, so it checks all."""
        batch = own.batch
        # The first prefix is read in the usual way, and so is a packed window until it leaves the first in its row.
        firsts = np.full(len(batch.lengths), self._levels[0].batch.forward_pass.stop if self._levels else 0)
        if batch.packed is not None and not self._levels:
            firsts = (batch.packed.places == np.arange(batch.packed.places.shape[1])).cumprod(1).sum(1)
        window = int((batch.lengths * (firsts < batch.lengths)).argmax())
        if firsts[window] < batch.lengths[window]:
            self._model.prefiller.check_branch(
                batch.inputs[window, : batch.lengths[window]],
                batch.forward_pass.start,
                int(firsts[window]),
                batch.packed is not None,
                lambda positions: self._gathered(own, np.full(len(positions), window), positions),
            )


def _picked(read: _Read, window: np.ndarray, position: np.ndarray) -> Tensor:
    rows, places = to_device(read.batch.locate(window, position), read.states.device)
    return read.states[rows, places]
