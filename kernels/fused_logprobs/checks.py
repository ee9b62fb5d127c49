"""Argument checks. All but `check_target_range` read only shapes, dtypes and devices, so they compile."""

import math

import torch
from torch import Tensor

from fused_logprobs.errors import InputError
from fused_logprobs.head import Head

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TARGET_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def checked_head(hidden: Tensor, head: Head | Tensor, targets: Tensor, prefix: str = "") -> Head:
    """Return `head` as a Head, once it is known to fit `hidden` and `targets`."""
    if isinstance(head, Tensor):
        head = Head(head)
    if not isinstance(head, Head):
        raise InputError(
            f"{prefix}head is a {type(head).__name__}. Pass a weight tensor or a Head, "
            "such as Head(layer.weight, layer.bias)."
        )
    check_rows(f"{prefix}hidden", hidden, targets)
    _check_floats(f"{prefix}head.weight", head.weight, targets.device)
    if head.weight.ndim != 2 or head.vocab_size == 0 or head.hidden_size != hidden.shape[-1]:
        raise InputError(
            f"{prefix}head.weight has shape {tuple(head.weight.shape)}, but {prefix}hidden needs "
            f"(V, {hidden.shape[-1]}), with V at least 1. Lay the weight out as torch.nn.Linear does."
        )
    if head.bias is not None:
        _check_floats(f"{prefix}head.bias", head.bias, targets.device)
        if head.bias.shape != (head.vocab_size,):
            raise InputError(
                f"{prefix}head.bias has shape {tuple(head.bias.shape)}. "
                f"Give one value for each row of the weight: ({head.vocab_size},)."
            )
    if not -math.inf < head.scale < math.inf:
        raise InputError(f"{prefix}head.scale is {head.scale}. Give a finite number, or 1.0 for none.")
    if head.softcap is not None and not 0 <= head.softcap < math.inf:
        raise InputError(f"{prefix}head.softcap is {head.softcap}. Give a positive number, or None for none.")
    return head


def check_rows(name: str, rows: Tensor, targets: Tensor) -> None:
    """Check that `rows` holds one vector of floats for each target."""
    if not isinstance(targets, Tensor):
        raise InputError(f"targets is a {type(targets).__name__}. Pass a tensor of token ids.")
    if targets.dtype not in TARGET_DTYPES:
        raise InputError(f"targets is {targets.dtype}, but token ids are integers. Convert it with .long().")
    _check_floats(name, rows, targets.device)
    if rows.ndim == 0 or rows.shape[:-1] != targets.shape or rows.shape[-1] == 0:
        raise InputError(
            f"{name} has shape {tuple(rows.shape)} and targets has {tuple(targets.shape)}. "
            "Give one non-empty row for each target: nothing is shifted or broadcast."
        )


def check_target_range(targets: Tensor, vocab_size: int, ignore_index: int) -> None:
    """On a CPU, refuse a target outside the vocabulary. Elsewhere that would need a sync, so it gives NaN."""
    if targets.device.type != "cpu":
        return
    outside = ((targets < 0) | (targets >= vocab_size)) & (targets != ignore_index)
    if outside.any():
        raise InputError(
            f"Target {int(targets[outside][0])} is outside the vocabulary of {vocab_size} tokens. Use the "
            f"model's own tokenizer, and mark positions to skip with ignore_index ({ignore_index})."
        )


def _check_floats(name: str, tensor: Tensor, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} is a {type(tensor).__name__}. Pass a tensor.")
    if tensor.dtype not in FLOAT_DTYPES:
        raise InputError(f"{name} is {tensor.dtype}. Convert it to float32, float16 or bfloat16.")
    if tensor.device != device:
        raise InputError(
            f"{name} is on {tensor.device} but targets is on {device}. Move all inputs to one device."
        )
