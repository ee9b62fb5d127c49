"""Refuse a checkpoint whose tensors and layers do not match, unless the figures cannot depend on it."""

import re
from itertools import accumulate

from torch import nn

from ppl.errors import PplError, warn

# Masks and tables of positions, which older code saved and today's works out.
_DERIVED = re.compile(
    r"(inv_freq|(cos|sin)_cached|position_ids|embed_positions|masked_bias|_mask|_extra_state|(attn|attention)\.bias)$"
)


def check_weights(name: str, model: nn.Module, missing: list[str], unused: list[str]) -> None:
    if missing:
        raise PplError(
            f'Perplexity needs a causal language model with all its weights, but "{name}" lacks {len(missing)}, '
            f"such as {missing[0]}, and random ones would give a meaningless figure. "
            "Use a checkpoint that was saved with its head."
        )
    layers = _layer_names(model)
    unused = [key for key in unused if not _DERIVED.search(key)]
    if skipped := [key for key in unused if not layers.isdisjoint(_enclosing(key))]:
        raise PplError(
            f'"{name}" holds {len(skipped)} tensors that its layers would ignore, such as {skipped[0]}. They may be '
            "a quantizer's scales or an adapter's weights, without which the figure would be wrong. Restore the "
            "config that describes them, or load the model with the library that saved it and pass it live."
        )
    if unused:
        warn(
            f'"{name}" holds {len(unused)} weights that its language model does not use, such as {unused[0]}.'
        )


def _layer_names(model: nn.Module) -> set[str]:
    """The blocks of the model, and the layers around them. A vision tower or a draft head lies in none of these."""
    names: set[str] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList):
            names.update(f"{name}.{number}" for number in range(len(module)))
        elif hasattr(module, "weight"):
            names.add(name)
    # A checkpoint may have been saved without the head, or with its language model inside a multimodal one.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return names | {name.removeprefix(prefix) for name in names}


def _enclosing(key: str) -> list[str]:
    parts = [part for part in key.split(".")[:-1] if part != "language_model"]
    spellings = (key.split(".")[:-1], parts)
    return [name for each in spellings for name in accumulate(each, "{}.{}".format)]
