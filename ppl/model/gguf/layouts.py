"""The layouts that llama.cpp's converter gives to tensors, and the way back to transformers' own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# These architectures' norms multiply by 1 + w, and the file holds that sum.
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe", "qwen3next")
# Their files have the two values that rotate together side by side, and transformers half a head apart.
_PAIRED_ROTATION = ("granite", "granitemoe", "llama")
# The kinds of tensor that the converter may cut in two, and the kinds of the pieces.
PIECES = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_kv_b": ("attn_k_b", "attn_v_b"),
    "ssm_in": ("attn_qkv", "attn_gate"),
}


def kind_of(name: str) -> str:
    """A tensor's kind, as "attn_q" of blk.0.attn_q.weight."""
    return name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]


def join(kind: str, config: Any, first: Tensor, second: Tensor) -> Tensor:
    """A tensor of this kind, from its `PIECES`."""
    if kind == "attn_kv_b":
        return torch.cat([first.mT, second], dim=1).flatten(0, 1)
    if kind == "ssm_in":
        heads = config.linear_num_key_heads
        width = heads * config.linear_key_head_dim
        return _interleave([*first.tensor_split([width, 2 * width]), second], heads)
    return torch.cat([first, second], dim=1)


def restore(name: str, architecture: str, config: Any, tensor: Tensor) -> Tensor:
    """Undo what llama.cpp's converter did to this tensor."""
    kind = kind_of(name)
    if kind == "ssm_a":
        tensor = tensor.neg().log()
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and kind != "ssm_norm":
        return tensor - 1
    if architecture in _PAIRED_ROTATION and kind in ("attn_q", "attn_k"):
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if architecture == "llama4" and kind.endswith("_exps"):
        return tensor.mT
    if architecture == "gpt2" and name.startswith("blk.") and tensor.ndim == 2:
        return tensor.T
    if architecture == "gpt-oss" and kind.endswith("_exps"):
        if "gate_up" in kind:
            # transformers has the rows of the gate and of the up projection in turns.
            tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return tensor.transpose(1, -1)
    if architecture in ("bloom", "falcon") and kind == "attn_qkv":
        return _by_attention_group(tensor, config.hidden_size, config.num_attention_heads)
    if architecture in ("qwen35", "qwen35moe"):
        return _by_key_head(kind, tensor, config)
    return tensor


def _by_attention_group(tensor: Tensor, width: int, heads: int) -> Tensor:
    """Reorder from all queries, all keys, all values, to each key and value after the queries that use them."""
    key_width = (len(tensor) - width) // 2
    groups = key_width // (width // heads)
    return _interleave(tensor.split([width, key_width, key_width]), groups)


def _interleave(parts: Sequence[Tensor], groups: int) -> Tensor:
    """The first group of rows of each part, then the second of each, and so on."""
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)


def _by_key_head(kind: str, tensor: Tensor, config: Any) -> Tensor:
    """Group the value heads by key head. The file has the first of every key head, then the second."""
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads

    def regrouped(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (value_heads // key_heads, key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if kind in ("attn_qkv", "ssm_conv1d"):
        first_value = 2 * key_heads * config.linear_key_head_dim
        return torch.cat([tensor[:first_value], regrouped(tensor[first_value:])])
    if kind == "ssm_out":
        return regrouped(tensor.T).T
    return regrouped(tensor) if kind in ("attn_gate", "ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else tensor
