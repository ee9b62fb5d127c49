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
from ppl.model.gguf.layouts import PIECES, join, kind_of, restore
from ppl.model.weights import SavedWeight

# Weights that gguf's own table of names lacks, by the end of their name.
_MORE_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
    "correct_output_scale": "altup_correct_scale.weight",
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
# Lists of projections that it stacks into one tensor.
_STACKED = {"altup_projections": "altup_proj.weight", "altup_unembed_projections": "altup_unembd_proj.weight"}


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
        name: _with_layout(
            _find(file, stored, shapes, config),
            partial(restore, stored, file.architecture, config),
            shapes[stored],
        )
        for name, stored in names.items()
    }


def _stored_name(name: str, table: Any) -> str:
    for end, stored in _MORE_NAMES.items():
        if name.endswith(end):
            return f"blk.{re.findall(r'[.]([0-9]+)[.]', name)[0]}.{stored}"
    # The table knows some models without their base model's prefix.
    found = (table.get_name(each, (".weight", ".bias")) for each in (name, name.partition(".")[2]))
    return next(filter(None, found), name)


def _find(file: Description, name: str, shapes: dict[str, torch.Size], config: Any) -> SavedWeight:
    """A weight as it is stored: by itself, in two pieces, or as some of the rows of a larger tensor."""
    kind = kind_of(name)
    if file.has(name):
        return _weight_of(file.tensor(name))
    if kind in PIECES:
        pieces = [_weight_of(file.tensor(name.replace(kind, piece))) for piece in PIECES[kind]]
        # Experts are joined a few at a time, so that the pieces are never held whole beside the result.
        return _derive(pieces, partial(join, kind, config), row_parts=2 if kind.endswith("_exps") else 0)
    if (listed := re.fullmatch(r"model\.(\w+)\.(\d+)\.weight", name)) and listed[1] in _STACKED:
        stack, at = file.tensor(_STACKED[listed[1]]), int(listed[2])
        if stack.shape[0] != sum(each.startswith(f"model.{listed[1]}.") for each in shapes):
            file.refuse(_STACKED[listed[1]])
        return _weight_of(stack.rows(at, at + 1))
    for joined, kinds in _JOINED.items():
        if kind in kinds and file.has(whole := name.replace(kind, joined)):
            ends = [0, *accumulate(shapes[name.replace(kind, each)][0] for each in kinds)]
            if file.tensor(whole).shape[0] != ends[-1]:
                file.refuse(whole)
            return _weight_of(file.tensor(whole).rows(*ends[kinds.index(kind) :][:2]))
    raise PplError(f'"{file.file.name}" lacks the tensor {name}. Convert or download it again.')


def _weight_of(tensor: StoredTensor) -> SavedWeight:
    return SavedWeight(tensor.shape, [tensor.packed], tensor.decode, int(len(tensor.shape) > 1))


def _derive(parts: list[SavedWeight], decode: Callable[..., Tensor], row_parts: int = 0) -> SavedWeight:
    """The weight that `decode` makes of these. If it changes nothing, that is the part, which can be read by rows."""
    probes = [torch.empty(part.shape, device="meta") for part in parts]
    result = decode(*probes)
    return parts[0] if result is probes[0] else SavedWeight(tuple(result.shape), parts, decode, row_parts)


def _with_layout(
    stored: SavedWeight, rearrange: Callable[[Tensor], Tensor], shape: torch.Size
) -> SavedWeight:
    def decode(values: Tensor) -> Tensor:
        weight = rearrange(values)
        # The file drops dimensions of size 1. Any other difference is for `from_pretrained` to refuse.
        fits = [size for size in weight.shape if size > 1] == [size for size in shape if size > 1]
        return (weight.reshape(shape) if fits and weight.shape != shape else weight).contiguous()

    return _derive([stored], decode)
