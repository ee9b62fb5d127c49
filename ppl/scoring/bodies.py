"""Run the models' bodies on planned passes, and pick out the hidden states that predict scored tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.model.causal import CausalModel
from ppl.model.transfers import to_device
from ppl.scoring.batching import Batcher
from ppl.scoring.packing import Packed, pack
from ppl.scoring.passes import Pass


@dataclass(frozen=True)
class Batch:
    """A planned pass with its token ids, which all the models of a track read."""

    planned: Pass
    # (windows, longest), from the windows' first tokens on.
    inputs: np.ndarray
    lengths: np.ndarray
    packed: Packed | None = None

    @classmethod
    def of(cls, planned: Pass, inputs: np.ndarray, lengths: np.ndarray) -> "Batch":
        if planned.rows is None:
            return cls(planned, inputs, lengths)
        packed = pack(inputs[:, planned.start :], lengths - planned.start, planned.rows)
        return cls(planned, inputs, lengths, packed)

    def locate(self, window: np.ndarray, position: np.ndarray) -> np.ndarray:
        """The row and the place in it, (2, tokens), of these positions in these of its windows."""
        depth = position - self.planned.start
        if self.packed is None or self.planned.rows is None:
            return np.stack([window, depth])
        return np.stack([self.planned.rows[window], self.packed.places[window, depth]])


@dataclass(frozen=True)
class _Read:
    """What one pass gave: (rows, their tokens, ...), and a prefix's cache."""

    batch: Batch
    states: Tensor
    cache: Any = None


class Body:
    """One model's way through a job. It keeps the prefixes from which the next pass may go on."""

    def __init__(self, model: CausalModel, batcher: Batcher) -> None:
        self._model, self._batcher = model, batcher
        self._levels: list[_Read] = []

    def forget(self) -> None:
        self._levels.clear()

    @property
    def header(self) -> np.ndarray | None:
        """The ids of the one prefix from which the latest passes went on, if there was one."""
        has_one = self._levels and len(self._levels[0].batch.inputs) == 1
        return self._levels[0].batch.inputs[0] if has_one else None

    def read_prefixes(self, batch: Batch) -> None:
        del self._levels[batch.planned.level :]
        self._levels.append(self._continued(batch))

    def scored_rows(self, batch: Batch, window: np.ndarray, position: np.ndarray) -> Tensor:
        """Read windows to their ends. Only the states at these places go on to the head."""
        planned = batch.planned
        del self._levels[planned.level :]
        if not planned.level and batch.packed is None:
            return _picked(_Read(batch, self._whole(batch.inputs)), window, position)
        own = self._continued(batch) if planned.stop > planned.start else _Read(batch, torch.empty(0))
        self._check_a_branch(own)
        return self._gathered(own, window, position)

    def _whole(self, inputs: np.ndarray) -> Tensor:
        model, ids = self._model, to_device(inputs, self._model.device)
        if self._batcher.piece < ids.shape[1] <= model.continuer.longest:
            return model.continuer.in_pieces(ids, self._batcher.piece)
        return model.states(ids)

    def _continued(self, batch: Batch) -> _Read:
        planned, packed, device = batch.planned, batch.packed, self._model.device
        continuer, cache = self._model.continuer, self._levels[-1].cache if planned.level else None
        if packed is None or planned.rows is None:
            ids, parents = (
                to_device(it, device) for it in (batch.inputs[:, planned.start :], planned.parents)
            )
            return _Read(batch, *continuer.read(ids, cache, parents))
        trees = to_device(np.stack([packed.ids, packed.depths, packed.ends]), device)
        parents = to_device(planned.parents[np.unique(planned.rows, return_index=True)[1]], device)
        return _Read(batch, continuer.read_packed(trees, planned.start, cache, parents))

    def _gathered(self, own: _Read, window: np.ndarray, position: np.ndarray) -> Tensor:
        parts, order, stop = [], [], np.inf
        # A scored token may lie inside a prefix, whose pass has its state.
        for read in (own, *reversed(self._levels)):
            planned = read.batch.planned
            inside = np.flatnonzero((planned.start <= position) & (position < stop))
            if len(inside):
                parts.append(_picked(read, window[inside], position[inside]))
                order.append(inside)
            window, stop = planned.parents[window], planned.start
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts)[to_device(np.concatenate(order).argsort(), parts[0].device)]

    def _check_a_branch(self, own: _Read) -> None:
        """The longest window that sharing bears on. Its states rest on every level of prefixes, so it checks all."""
        batch = own.batch
        # The first prefix is read in the usual way, and so is a packed window until it leaves the first in its row.
        firsts = np.full(len(batch.lengths), self._levels[0].batch.planned.stop if self._levels else 0)
        if batch.packed is not None and not self._levels:
            firsts = (batch.packed.places == np.arange(batch.packed.places.shape[1])).cumprod(1).sum(1)
        window = int((batch.lengths * (firsts < batch.lengths)).argmax())
        if firsts[window] < batch.lengths[window]:
            self._model.continuer.check_branch(
                batch.inputs[window, : batch.lengths[window]],
                batch.planned.start,
                int(firsts[window]),
                batch.packed is not None,
                lambda positions: self._gathered(own, np.full(len(positions), window), positions),
            )


def _picked(read: _Read, window: np.ndarray, position: np.ndarray) -> Tensor:
    rows, places = to_device(read.batch.locate(window, position), read.states.device)
    return read.states[rows, places]
