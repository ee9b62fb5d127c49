"""A GGUF file's RoPE, as transformers' `rope_parameters`."""

import math
from typing import Any

from ppl.model.gguf.description import Description

_SCALING = "rope.scaling."
# The architectures in which llama.cpp divides RoPE's frequencies by a tensor.
_WITH_DIVISORS = ("llama", "llama4", "phi3")


def rope_parameters(file: Description, head_dim: int) -> dict[str, Any]:
    rotated = file.key("rope.dimension_count", head_dim)
    parameters = {"rope_theta": file.key("rope.freq_base", 10_000.0)} | _scaling(file, rotated)
    return parameters if rotated == head_dim else parameters | {"partial_rotary_factor": rotated / head_dim}


def _scaling(file: Description, rotated: int) -> dict[str, Any]:
    file.pass_over(_SCALING + "finetuned")
    kind = file.key(_SCALING + "type", "linear")
    file.expect(_SCALING + "type", "linear", "none", "yarn", "longrope")
    factor = file.key(_SCALING + "factor", file.key("rope.scale_linear", 0))
    factor = 1.0 if kind == "none" else factor or 1.0
    attention = file.key(_SCALING + "attn_factor", 1.0)
    original = file.key(_SCALING + "original_context_length", 0) or file.key("context_length")
    if kind == "yarn":
        return _yarn(file, factor, attention, original)
    short, long = _divisors(file, "short"), _divisors(file, "long")
    if not short and not long and attention == 1:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    # LongRoPE is transformers' one kind that takes a divisor for each frequency, so it serves Llama 3.1 too.
    ones = [1.0] * (rotated // 2)
    return {
        "rope_type": "longrope",
        "short_factor": [factor * divisor for divisor in short or ones],
        "long_factor": [factor * divisor for divisor in long or ones],
        "attention_factor": attention,
        "factor": max(file.key("context_length") / original, 1.0),
        "original_max_position_embeddings": original,
    }


def _divisors(file: Description, length: str) -> list[float]:
    for name in ("rope_freqs.weight", f"rope_factors_{length}.weight"):
        if file.has(name) and file.architecture in _WITH_DIVISORS:
            return file.tensor(name).values().tolist()
    return []


def _yarn(file: Description, factor: float, attention: float, original: int) -> dict[str, Any]:
    file.expect(_SCALING + "yarn_ext_factor", 1.0)
    usual_attention = 1 + 0.1 * math.log(factor)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": attention * file.key(_SCALING + "yarn_attn_factor", usual_attention),
        "truncate": file.key(_SCALING + "yarn_truncate", True),
        "beta_fast": file.key(_SCALING + "yarn_beta_fast", 32.0),
        "beta_slow": file.key(_SCALING + "yarn_beta_slow", 1.0),
    }
