"""The operators under `torch.ops.fused_logprobs`. They take flat rows: (N, D) hidden states, (N,) targets."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fused_logprobs import chunked
from fused_logprobs.backends import resolve_backend
from fused_logprobs.checks import check_target_range
from fused_logprobs.head import Head


@torch.library.custom_op("fused_logprobs::token_logprobs", mutates_args=())
def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    targets: Tensor,
    ignore_index: int,
    backend: str,
) -> Tensor:
    check_target_range(targets, len(weight), ignore_index)
    head = Head(weight, bias, scale, softcap)
    return _implementation(backend, hidden, weight).token_logprobs(hidden, head, targets, ignore_index)


@torch.library.custom_op("fused_logprobs::token_stats", mutates_args=())
def token_stats(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    targets: Tensor,
    ignore_index: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_target_range(targets, len(weight), ignore_index)
    head = Head(weight, bias, scale, softcap)
    return tuple(_implementation(backend, hidden, weight).token_stats(hidden, head, targets, ignore_index))


@torch.library.custom_op("fused_logprobs::token_stats_with_variance", mutates_args=())
def token_stats_with_variance(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    targets: Tensor,
    ignore_index: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    check_target_range(targets, len(weight), ignore_index)
    head, implementation = Head(weight, bias, scale, softcap), _implementation(backend, hidden, weight)
    return tuple(implementation.token_stats(hidden, head, targets, ignore_index, variance=True))


@torch.library.custom_op("fused_logprobs::token_divergence", mutates_args=())
def token_divergence(
    base_hidden: Tensor,
    base_weight: Tensor,
    base_bias: Tensor | None,
    base_scale: float,
    base_softcap: float | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    targets: Tensor,
    ignore_index: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    check_target_range(targets, min(len(base_weight), len(weight)), ignore_index)
    base_head = Head(base_weight, base_bias, base_scale, base_softcap)
    head = Head(weight, bias, scale, softcap)
    implementation = _implementation(backend, base_hidden, base_weight, hidden, weight)
    return tuple(implementation.token_divergence(base_hidden, base_head, hidden, head, targets, ignore_index))


@torch.library.custom_op("fused_logprobs::logit_logprobs", mutates_args=())
def logit_logprobs(logits: Tensor, targets: Tensor, ignore_index: int, backend: str) -> Tensor:
    """The targets' log-probabilities under (B, T, V) logits, with B · T = N."""
    check_target_range(targets, logits.shape[-1], ignore_index)
    return _implementation(backend, logits).logit_logprobs(logits, targets, ignore_index)


def _implementation(backend: str, *operands: Tensor) -> ModuleType:
    dtype = functools.reduce(torch.promote_types, (operand.dtype for operand in operands))
    if resolve_backend(backend, operands[0].device, dtype) == "torch" or operands[0].numel() == 0:
        return chunked
    return importlib.import_module("fused_logprobs.gpu.launch")


@torch.library.custom_op("fused_logprobs::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """An operator, so that torch.compile can trace a backward pass that fails only if it is run."""
    raise RuntimeError(
        "fused_logprobs is forward only, and has no gradient. Detach its results, "
        "or train with torch.nn.functional.cross_entropy."
    )


@_refuse_backward.register_fake
def _fake_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.gradient_types = [
        (list(value.shape), value.dtype) if isinstance(value, Tensor) and value.requires_grad else None
        for value in inputs
    ]


def _backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(_refuse_backward(gradient, *wanted) if wanted else None for wanted in ctx.gradient_types)


def _register(operator: torch.library.CustomOpDef, *result_dtypes: torch.dtype) -> None:
    def fake(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        *_, targets, _ignore_index, _backend = arguments
        results = tuple(targets.new_empty(targets.shape, dtype=dtype) for dtype in result_dtypes)
        return results if len(results) > 1 else results[0]

    operator.register_fake(fake)
    operator.register_autograd(_backward, setup_context=_note_inputs)


_register(token_logprobs, torch.float32)
_register(token_stats, torch.float32, torch.float32, torch.int64, torch.int64)
_register(token_stats_with_variance, torch.float32, torch.float32, torch.int64, torch.int64, torch.float32)
_register(token_divergence, torch.float32, torch.float32, torch.float32, torch.int64, torch.int64)
_register(logit_logprobs, torch.float32)
