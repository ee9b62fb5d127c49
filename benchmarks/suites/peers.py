"""Other ways to get each target's log-probability or two heads' KL, each in its fastest forward-only setting."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.support import names
from benchmarks.support.harness import MissingError
from benchmarks.support.heads import Inputs
from benchmarks.support.measuring import device_time
from fused_logprobs import Head

Call = Callable[[], Tensor]

# Rows at a time, for the peers that store the logits of a chunk of rows.
CHUNK_ROWS = (256, 1024, 4096)


def stored_logits(hidden: Tensor, head: Head) -> Tensor:
    logits = hidden @ head.weight.T
    return logits.div_(head.softcap).tanh_().mul_(head.softcap) if head.softcap else logits


def plain_losses(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    # With no float32 copy of 16-bit logits, which is quicker and coarser than what transformers does.
    return F.cross_entropy(stored_logits(hidden, head), targets, reduction="none")


def plain_kl(base_hidden: Tensor, base_head: Head, hidden: Tensor, head: Head) -> Tensor:
    log_p = stored_logits(base_hidden, base_head).log_softmax(1, dtype=torch.float32)
    gaps = stored_logits(hidden, head).log_softmax(1, dtype=torch.float32).neg_().add_(log_p)
    return gaps.mul_(log_p.exp_()).sum(1)


def compiled(function: Callable[..., Tensor], *arguments: Any) -> Call:
    """Specialized to these shapes."""
    # Past a few shapes Dynamo would stop compiling.
    torch.compiler.reset()
    return functools.partial(torch.compile(function, dynamic=False, fullgraph=True), *arguments)


def eager(inputs: Inputs) -> Call:
    return functools.partial(plain_losses, inputs.hidden, inputs.head, inputs.targets)


def torch_compile(inputs: Inputs) -> Call:
    return compiled(plain_losses, inputs.hidden, inputs.head, inputs.targets)


def linear_cross_entropy(inputs: Inputs) -> Call:
    if not hasattr(F, "linear_cross_entropy"):
        raise MissingError("needs torch 2.13")
    _refuse_softcap(inputs)
    chunked = [torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows) for rows in _chunk_rows(inputs)]
    call = functools.partial(F.linear_cross_entropy, inputs.hidden, inputs.head.weight, inputs.targets)
    return _fastest(
        inputs, [functools.partial(call, reduction="none", options=each) for each in [None, *chunked]]
    )


def cut_cross_entropy(inputs: Inputs) -> Call:
    _need_triton(inputs)
    # Below its public function, whose search for ignored targets would make the host wait.
    from cut_cross_entropy.cce import CCEParams, linear_cross_entropy_apply

    settings = CCEParams(
        targets=inputs.targets,
        valids=None,
        softcap=inputs.head.softcap,
        reduction="none",
        filter_eps=None,
        shift=False,
        batch_shape=inputs.targets.shape,
    )
    return functools.partial(linear_cross_entropy_apply, inputs.hidden, inputs.head.weight, settings)


def liger(inputs: Inputs) -> Call:
    _need_triton(inputs)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    arguments = inputs.hidden, inputs.head.weight, inputs.targets
    call = functools.partial(liger_fused_linear_cross_entropy, *arguments, softcap=inputs.head.softcap)
    # Its chunk holds `chunk_mem_const` times as many numbers as the hidden states.
    budgets = [
        math.ceil(rows * inputs.head.vocab_size / inputs.hidden.numel()) for rows in _chunk_rows(inputs)
    ]
    return _fastest(
        inputs, [functools.partial(call, reduction="none", chunk_mem_const=each) for each in budgets]
    )


def liger_cute(inputs: Inputs) -> Call:
    _need_hopper(inputs)
    _refuse_softcap(inputs)
    # Its check of the targets would make the host wait.
    os.environ["LIGER_SCALED_CE_SM90_VALIDATE_TARGETS"] = "0"
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    arguments = inputs.hidden, inputs.head.weight, inputs.targets
    return functools.partial(LigerFusedLinearScaledCrossEntropyFunction.apply, *arguments)


def quack(inputs: Inputs) -> Call:
    """Its GEMM with the `lse_target_epi` epilogue, set as its own loss sets it when no gradient is wanted."""
    _need_hopper(inputs)
    _refuse_softcap(inputs)
    if inputs.head.vocab_size % 128:
        raise MissingError("needs V to be a multiple of 128")
    if not find_spec("quack"):
        raise MissingError("needs quack-kernels")
    # Below its public loss, which gives only a sum or a mean, and so could not be checked row by row.
    from quack.epilogue.library import lse_target_epi

    def losses() -> Tensor:
        # With no D, it stores no logits. Tuning would compile many kernels for each case.
        rows = lse_target_epi(
            inputs.hidden, inputs.head.weight.T, target=inputs.targets, store_d=False, tuned=False
        )
        return rows["lse"] - rows["target_logit"]

    return losses


# Each prepares a call that returns every row's loss: its negated log-probability.
LOSS_PEERS: dict[str, Callable[[Inputs], Call]] = {
    names.EAGER: eager,
    "torch.compile": torch_compile,
    "F.linear_cross_entropy": linear_cross_entropy,
    "Cut Cross-Entropy": cut_cross_entropy,
    "Liger-Kernel": liger,
    "Liger-Kernel, CuTe": liger_cute,
    "quack": quack,
}


def _chunk_rows(inputs: Inputs) -> list[int]:
    return sorted({min(rows, len(inputs.targets)) for rows in CHUNK_ROWS})


def _fastest(inputs: Inputs, settings: list[Call]) -> Call:
    """The quickest of the settings that fit in memory."""

    def seconds(call: Call) -> float:
        with contextlib.suppress(torch.OutOfMemoryError):
            return min(device_time(call, inputs.hidden.device).seconds for _ in range(2))
        return math.inf

    return min(settings, key=seconds)


def _refuse_softcap(inputs: Inputs) -> None:
    if inputs.head.softcap:
        raise MissingError("has no softcap")


def _need_hopper(inputs: Inputs) -> None:
    if not (inputs.hidden.is_cuda and torch.version.cuda and torch.cuda.get_device_capability() == (9, 0)):
        raise MissingError("needs a Hopper GPU")


def _need_triton(inputs: Inputs) -> None:
    if not inputs.hidden.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise MissingError("needs a GPU")
