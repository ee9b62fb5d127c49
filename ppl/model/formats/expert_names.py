"""The layouts in which llmcompressor saves experts, turned into the one that transformers fuses."""

import re
from dataclasses import replace
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from ppl.checkpoints.tensors import FileTensor

_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj)\.(\w+)")
_OF_EXPERT = re.compile(r"(\.experts\.\d+\.)(gate|down|up)_proj\.")
_NUMBERED = {"gate": "w1", "down": "w2", "up": "w3"}


def unstack_experts(tensors: dict[str, FileTensor]) -> dict[str, FileTensor]:
    """The tensors, with those that hold all of a layer's experts split up, and gates parted from up projections."""
    found = {}
    for name, tensor in tensors.items():
        if not (match := _STACKED.fullmatch(name)):
            found[name] = tensor
            continue
        layers = ("gate_proj", "up_proj") if match[2] == "gate_up_proj" else (match[2],)
        experts, rows, *rest = (*tensor.shape, 1) if len(tensor.shape) == 1 else tensor.shape
        flat, height = replace(tensor, shape=(experts * rows, *rest)), rows // len(layers)
        for at in range(experts * len(layers)):
            expert, half = divmod(at, len(layers))
            found[f"{match[1]}.{expert}.{layers[half]}.{match[3]}"] = flat.rows(
                at * height, (at + 1) * height
            )
    return found


def stacked_name(layer: str) -> str:
    """What a config calls an expert's layer once the experts are stacked."""
    return re.sub(r"(\.experts)\.\d+", r"\1", re.sub(r"(\.\d+\.)(gate|up)_proj$", r"\1gate_up_proj", layer))


def has_numbered_experts(config: Any) -> bool:
    """Whether transformers expects w1, w2 and w3, as for Mixtral. llmcompressor saves them under other names."""
    rules = get_checkpoint_conversion_mapping(config.get_text_config().model_type) or ()
    return any("*.w1." in pattern for rule in rules for pattern in rule.source_patterns)


def numbered_name(name: str) -> str:
    return _OF_EXPERT.sub(lambda match: f"{match[1]}{_NUMBERED[match[2]]}.", name)
