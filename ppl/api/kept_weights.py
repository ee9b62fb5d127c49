"""Load models one after another, and keep the last one's weights for adapters that were trained on it."""

import copy
import gc
import weakref
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from ppl.checkpoints.locating import Checkpoint
from ppl.core.options import Options
from ppl.model.adapters import SavedAdapter
from ppl.model.loading import load_model
from ppl.model.placement import free_cached_memory


class KeptWeights:
    """Holds one model at most, and frees it before it loads another. All are loaded with the same options."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Path, str | None], nn.Module] = {}
        self._in_use: list[weakref.ref[torch.Tensor]] = []

    def load(self, checkpoint: Checkpoint, options: Options) -> nn.Module:
        model = self._shared_or_new(checkpoint, options)
        self._in_use += map(weakref.ref, model.parameters())
        return model

    def _shared_or_new(self, checkpoint: Checkpoint, options: Options) -> nn.Module:
        if (base := checkpoint.adapter_base()) is None:
            return self._whole(checkpoint, options)
        with checkpoint.explaining_errors("adapter"):
            adapter = SavedAdapter.read(checkpoint)
            is_plain = not (adapter.changes_its_base or adapter.is_multimodal)
            # A twin of a spread model would copy the weights that are offloaded.
            if is_plain and options.device_map is None and base.exists():
                return adapter.on(_twin(self._whole(base, options)))
        self.release()
        return load_model(checkpoint, options)

    def release(self) -> None:
        self._kept.clear()
        # Hooks that refer back to their model keep it alive. Collecting is slow, so it is done only then.
        if any(weight() is not None for weight in self._in_use):
            gc.collect()
        self._in_use.clear()
        free_cached_memory()

    def _whole(self, checkpoint: Checkpoint, options: Options) -> nn.Module:
        place = Path(checkpoint.name).resolve(), checkpoint.revision
        if place not in self._kept:
            self.release()
            self._kept[place] = load_model(checkpoint, options)
        return self._kept[place]


def _twin(model: nn.Module) -> nn.Module:
    """New layers around the same tensors. PEFT replaces the layers of the model that it is given."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})
