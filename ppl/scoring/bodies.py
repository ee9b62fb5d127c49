"""Run the models' bodies on planned passes, and pick out the hidden states that predict scored tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.model.causal import CausalModel
from ppl.scoring.batching import Batcher
from ppl.scoring.passes import Pass


@dataclass(frozen=True)
class _Read:
    """What one pass gave: (rows, its tokens, ...), and a prefix's cache."""

    planned: Pass
    inputs: np.ndarray
    states: Tensor
    cache: Any = None


class Body:
    """One model's way through a job. It keeps the prefixes from which the next pass may go on."""

    def __init__(self, model: CausalModel, batcher: Batcher) -> None:
        self._model, self._batcher = model, batcher
        self._levels: list[_Read] = []

    def forget(self) -> None:
        self._levels.clear()

    def read_prefixes(self, planned: Pass, inputs: np.ndarray) -> None:
        # A few-shot header is usually still here from the unit before.
        if not planned.level and self._levels and np.array_equal(self._levels[0].inputs, inputs):
            return
        del self._levels[planned.level :]
        self._levels.append(self._continued(planned, inputs))

    def scored_rows(self, planned: Pass, inputs: np.ndarray, row: np.ndarray, position: np.ndarray) -> Tensor:
        """Read windows to their ends. Only the states at these places go on to the head."""
        del self._levels[planned.level :]
        if not planned.level:
            return _picked(self._whole(inputs), row, position)
        has_more = planned.stop > planned.start
        own = self._continued(planned, inputs) if has_more else _Read(planned, inputs, torch.empty(0))
        parts, order = [], []
        # A scored token may lie inside a prefix, whose pass has its state.
        for read in (own, *reversed(self._levels)):
            inside = np.flatnonzero((read.planned.start <= position) & (position < read.planned.stop))
            if len(inside):
                parts.append(_picked(read.states, row[inside], position[inside] - read.planned.start))
                order.append(inside)
            row = read.planned.parents[row]
        return torch.cat(parts)[to_device(np.concatenate(order).argsort(), parts[0].device)]

    def _whole(self, inputs: np.ndarray) -> Tensor:
        model, ids = self._model, to_device(inputs, self._model.device)
        if self._batcher.piece < ids.shape[1] <= model.continuer.longest:
            return model.continuer.in_pieces(ids, self._batcher.piece)
        return model.states(ids)

    def _continued(self, planned: Pass, inputs: np.ndarray) -> _Read:
        ids, parents = (to_device(array, self._model.device) for array in (inputs, planned.parents))
        cache = self._levels[-1].cache if planned.level else None
        return _Read(planned, inputs, *self._model.continuer.read(ids, planned.start, cache, parents))


def _picked(states: Tensor, row: np.ndarray, position: np.ndarray) -> Tensor:
    rows, positions = to_device(np.stack([row, position]), states.device)
    return states[rows, positions]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would wait for all the work that is queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
