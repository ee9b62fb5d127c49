"""A GGUF file's tensors, under transformers' names and in its layouts."""

import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ppl.checkpoints.gguf_file import StoredTensor
from ppl.errors import PplError
from ppl.model.gguf.description import Description
from ppl.model.weights import SavedWeight

# Weights that gguf's own table of names lacks, by the end of their name.
_MORE_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
# The converter may store projections of one input as a single tensor, with their rows in this order.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# These architectures' norms multiply by 1 + w, and the file holds that sum.
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")


def _saved_weight(
    tensors: list[StoredTensor], restore: Callable[[Tensor], Tensor], shape: torch.Size
) -> SavedWeight:
    parts = [
        SavedWeight(each.shape, [each.packed], each.decode, int(len(each.shape) > 1)) for each in tensors
    ]
    stored = parts[0]
    if len(parts) > 1:
        # The halves are joined one expert at a time, so that they are never held whole beside the result.
        experts, _, *rest = stored.shape
        rows = sum(part.shape[1] for part in parts)
        stored = SavedWeight((experts, rows, *rest), parts, lambda *halves: torch.cat(halves, 1), len(parts))

    def decode(values: Tensor) -> Tensor:
        weight = restore(values)
        # The file drops dimensions of size 1. Any other difference is for `from_pretrained` to refuse.
        fits = [size for size in weight.shape if size > 1] == [size for size in shape if size > 1]
        return (weight.reshape(shape) if fits and weight.shape != shape else weight).contiguous()

    probe = torch.empty(stored.shape, device="meta")
    restored = decode(probe)
    return stored if restored is probe else SavedWeight(tuple(restored.shape), [stored], decode)


def weights_of(file: Description, config: Any) -> dict[str, SavedWeight]:
    with torch.device("meta"):
        wanted = AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del wanted["lm_head.weight"]
    architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(architectures[file.architecture], config.num_hidden_layers)
    names = {name: _stored_name(name, table) for name in wanted}
    shapes = {names[name]: weight.shape for name, weight in wanted.items()}
    return {
        name: _saved_weight(
            _parts(file, stored, shapes),
            partial(_restored, stored, file.architecture, config),
            shapes[stored],
        )
        for name, stored in names.items()
    }


def _parts(file: Description, name: str, shapes: dict[str, torch.Size]) -> list[StoredTensor]:
    """The tensors of a weight. It may be stored by itself, in two halves, or as some of the rows of a larger tensor."""
    if file.has(name):
        return [file.tensor(name)]
    halves = [name.replace("gate_up", half) for half in ("gate", "up")]
    if all(map(file.has, halves)):
        return [file.tensor(half) for half in halves]
    kind = _kind(name)
    for joined, kinds in _JOINED.items():
        if kind in kinds and file.has(whole := name.replace(kind, joined)):
            ends = [0, *accumulate(shapes[name.replace(kind, each)][0] for each in kinds)]
            if file.tensor(whole).shape[0] != ends[-1]:
                file.refuse(whole)
            return [file.tensor(whole).rows(*ends[kinds.index(kind) :][:2])]
    raise PplError(f'"{file.file.name}" lacks the tensor {name}. Convert or download it again.')


def _kind(name: str) -> str:
    """A tensor's kind, as "attn_q" of blk.0.attn_q.weight."""
    return name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]


def _stored_name(name: str, table: Any) -> str:
    for end, stored in _MORE_NAMES.items():
        if name.endswith(end):
            return f"blk.{re.findall(r'[.]([0-9]+)[.]', name)[0]}.{stored}"
    # The table knows some models without their base model's prefix.
    found = (table.get_name(each, (".weight", ".bias")) for each in (name, name.partition(".")[2]))
    return next(filter(None, found), name)


def _restored(name: str, architecture: str, config: Any, tensor: Tensor) -> Tensor:
    """Undo what llama.cpp's converter did to this tensor."""
    kind = _kind(name)
    if kind == "ssm_a":
        tensor = tensor.neg().log()
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and kind != "ssm_norm":
        return tensor - 1
    if architecture == "llama" and kind in ("attn_q", "attn_k"):
        # The file has the two values that rotate together side by side, and transformers half a head apart.
        return tensor.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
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
    parts = tensor.split([width, key_width, key_width])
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
