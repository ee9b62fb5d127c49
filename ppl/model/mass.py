"""How much probability a model gives to a whole set of tokens."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fused_logprobs import Head, token_logprobs
from ppl.model.heads import FusedHead, HeadImpl, in_chunks
from ppl.model.transfers import to_device


def log_mass(
    impl: HeadImpl, rows: Tensor, is_member: np.ndarray, targets: Tensor, logprobs: Tensor
) -> Tensor:
    """For each row, the log of the summed probability of the columns that `is_member` marks.

    `logprobs` are those of `targets` in these rows, which saves a pass over the head.
    """
    marks = to_device(is_member, logprobs.device)
    if isinstance(impl, FusedHead):
        rows, targets = rows.to(marks.device), targets.to(marks.device)
        members = _log_sum_exp(impl, rows, marks)
        # A bias may rule a target out, and its -inf then says nothing of the sum.
        if impl.weights.bias is not None:
            return members - _log_sum_exp(impl, rows, torch.ones_like(marks))
        return members - (_logits(impl, impl.weights, rows, targets) - logprobs)

    def of_chunk(chunk: slice) -> dict[str, Tensor]:
        return {
            "mass": impl.logits(rows[chunk]).log_softmax(-1).masked_fill_(~marks, -torch.inf).logsumexp(-1)
        }

    with impl.held():
        return in_chunks(of_chunk, rows, impl.width)["mass"]


def _log_sum_exp(impl: FusedHead, rows: Tensor, marks: Tensor) -> Tensor:
    """Of the marked logits, without storing them: one logit less its log-probability, once a bias hides the rest."""
    head = impl.weights
    bias = torch.zeros(len(marks), device=marks.device) if head.bias is None else head.bias.float()
    head = replace(head, bias=bias.masked_fill(~marks, -torch.inf))
    assert head.bias is not None
    targets = head.bias.argmax().expand(len(rows))
    total = _logits(impl, head, rows, targets) - token_logprobs(rows, head, targets, backend=impl.backend)
    if not head.softcap:
        return total
    # A softcap lifts each hidden column to -cap. No marked one is lower, so taking them out loses little precision.
    return total + torch.log1p(-(~marks).sum() * torch.exp(-head.softcap - total))


def _logits(impl: FusedHead, head: Head, rows: Tensor, columns: Tensor) -> Tensor:
    """One logit of each row."""
    outputs = (rows.float() * head.weight[columns]).sum(-1, keepdim=True)
    return impl.transform(outputs if head.bias is None else outputs + head.bias[columns, None])[:, 0]
