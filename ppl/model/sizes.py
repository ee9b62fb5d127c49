"""How large a saved model is."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn


def size_on_disk(
    module: Any, files: Sequence[Path], without_adapter: bool
) -> tuple[int | None, float | None]:
    """The bytes of its weight files, and their bits for each weight. An adapter's files hold only a few weights."""
    if not files:
        return None, None
    size, is_adapted = sum(file.stat().st_size for file in files), hasattr(module, "active_peft_config")
    if is_adapted and not without_adapter:
        return size, None
    # A quantizer packs several weights into an element and adds scales, and an adapter adds weights of its own.
    if is_adapted or getattr(module.config, "quantization_config", None):
        module = _plain_twin(module.get_base_model() if is_adapted else module)
    return size, None if module is None else 8 * size / sum(each.numel() for each in module.parameters())


def _plain_twin(module: Any) -> nn.Module | None:
    """The model as its config describes it, with no memory for its weights."""
    try:
        with torch.device("meta"):
            return type(module)(copy.deepcopy(module.config))
    # A model's own code may not be able to do without that memory.
    except Exception:
        return None
