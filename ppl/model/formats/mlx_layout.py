"""Undo what mlx-lm does to a model's weights before it saves them: it renames, stacks, splits and shifts them."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ppl.checkpoints.tensors import FileTensor
from ppl.model.converter import SIDE_PART
from ppl.model.weights import SavedWeight

_Weights = dict[str, SavedWeight]

# mlx-lm changes some models' values under the same names and shapes, so only those that were checked are read.
MODEL_TYPES = frozenset(
    """apertus cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 exaone4 gemma gemma2 gemma3 gemma3_text gemma4
    gemma4_text glm glm4 glm4_moe glm4_moe_lite gpt_oss granite granitemoe helium hunyuan_v1_dense lfm2 llama mamba
    mamba2 minimax_m2 ministral3 mistral mistral3 mixtral nemotron nemotron_h olmo2 olmo3 olmoe phi phi3 qwen2
    qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next seed_oss smollm3 stablelm
    starcoder2""".split()  # noqa: SIM905
)
_STACKED = re.compile(r"(.+)\.(?:switch_mlp|experts\.switch_glu|experts)\.(\w+)\.(weight|bias)")
_SHIFTED_NORM = re.compile(
    r"(\.(input_layernorm|post_attention_layernorm|q_norm|k_norm)|^model\.norm)\.weight$"
)
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_PROJECTIONS = {"fc1": "up_proj", "fc2": "down_proj"}


def keep_language_model(config: Any, weights: _Weights) -> _Weights:
    """mlx-lm drops a multimodal model's towers, so `config` is made into that of its language model."""
    prefix, text = "language_model.", config.get_text_config()
    if text is config or not any(name.startswith(prefix) for name in weights):
        return weights
    is_tied = text.tie_word_embeddings or getattr(config, "tie_word_embeddings", False)
    settings = vars(text) | {"dtype": config.dtype or text.dtype, "tie_word_embeddings": is_tied}
    config.__class__, config.__dict__ = type(text), settings
    return {name.removeprefix(prefix): each for name, each in weights.items() if not SIDE_PART.search(name)}


def restore_layout(model_type: str, weights: _Weights) -> _Weights:
    restored: _Weights = {}
    convs = {
        name
        for name, each in weights.items()
        if re.search(r"conv(1d)?\.weight$", name) and each.shape[-1] == 1
    }
    # transformers adds one to these models' norms as it runs, and mlx-lm when it moves their convolutions' axes.
    has_shifted_norms = bool(convs) and model_type.startswith(("qwen3_5", "qwen3_next"))
    for name, weight in weights.items():
        if name in convs:
            restored[name] = _transposed(weight)
        elif has_shifted_norms and _SHIFTED_NORM.search(name):
            restored[name] = SavedWeight(weight.shape, [weight], lambda values: values.float() - 1)
        elif stacked := _STACKED.fullmatch(name):
            restored |= _restore_experts(model_type, weights, name, *stacked.groups())
        elif name.endswith(".embed_q.weight"):
            values = weights[name.replace("embed_q", "unembed_out")]
            restored[name.replace("embed_q", "kv_b_proj")] = _joined_latent(weight, values)
        elif name.endswith((".alpha_p", ".alpha_n")):
            restored[name] = SavedWeight((1,), [weight], torch.atleast_1d)
        elif not name.endswith(".unembed_out.weight"):
            restored[name] = weight
    return restored


def _restore_experts(
    model_type: str, weights: _Weights, name: str, block: str, part: str, kind: str
) -> _Weights:
    weight = weights[name]
    if not model_type.startswith(("gpt_oss", "gemma4", "granitemoe")):
        part = (_NUMBERED if block.endswith("block_sparse_moe") else _PROJECTIONS).get(part, part)
        return {f"{block}.experts.{at}.{part}.{kind}": _expert(weight, at) for at in range(weight.shape[0])}
    # These models keep their experts stacked, with the gate and up projections in one tensor.
    if part == "up_proj":
        return {}
    if part == "gate_proj":
        shape, part = (weight.shape[0], 2 * weight.shape[1], *weight.shape[2:]), "gate_up_proj"
        join = _interleave if model_type == "gpt_oss" else lambda *halves: torch.cat(halves, 1)
        weight = SavedWeight(
            shape, [weight, weights[name.replace("gate_proj", "up_proj")]], join, row_parts=2
        )
    if kind == "bias":
        return {f"{block}.experts.{part}_bias": weight}
    if model_type == "granitemoe":
        return {f"{block}.{'output' if part == 'down_proj' else 'input'}_linear.weight": weight}
    return {f"{block}.experts.{part}": _transposed(weight) if model_type == "gpt_oss" else weight}


def _expert(stack: SavedWeight, at: int) -> SavedWeight:
    tensors = [part for part in stack.parts if isinstance(part, FileTensor)]
    parts = [replace(part.rows(at, at + 1), shape=part.shape[1:]) for part in tensors]
    return replace(stack, shape=stack.shape[1:], parts=parts)


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack([gate, up], 2).flatten(1, 2)


def _transposed(weight: SavedWeight) -> SavedWeight:
    count, rows, columns = weight.shape
    return SavedWeight((count, columns, rows), [weight], lambda values: values.mT, row_parts=1)


def _joined_latent(keys: SavedWeight, values: SavedWeight) -> SavedWeight:
    """Latent attention's projection to keys and values, which mlx-lm splits by head."""
    heads, rank, key_size = keys.shape
    shape = (heads * (key_size + values.shape[1]), rank)
    return SavedWeight(shape, [keys, values], lambda k, v: torch.cat([k.mT, v], 1).flatten(0, 1))
