"""The Triton backend's four functions: each makes a plan and runs it. There is at least one row."""

import contextlib
import warnings

import torch
from torch import Tensor

from fused_logprobs.gpu import plan
from fused_logprobs.gpu.cards import Card, card_of
from fused_logprobs.head import Head
from fused_logprobs.results import TokenDivergence, TokenStats, TokenStatsWithVariance


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, ignore_index: int) -> Tensor:
    return run(plan.plan_logprobs(hidden, head, targets, ignore_index, _card(targets)))[0]


def token_stats(
    hidden: Tensor, head: Head, targets: Tensor, ignore_index: int, variance: bool = False
) -> TokenStats | TokenStatsWithVariance:
    fields = run(plan.plan_stats(hidden, head, targets, ignore_index, _card(targets), variance=variance))
    return TokenStatsWithVariance(*fields) if variance else TokenStats(*fields)


def token_divergence(
    base_hidden: Tensor, base_head: Head, hidden: Tensor, head: Head, targets: Tensor, ignore_index: int
) -> TokenDivergence:
    planned = plan.plan_divergence(
        base_hidden, base_head, hidden, head, targets, ignore_index, _card(targets)
    )
    return TokenDivergence(*run(planned))


def logit_logprobs(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    return run(plan.plan_logits(logits, targets, ignore_index))[0]


def run(planned: plan.Plan) -> list[Tensor]:
    first = planned.results[0]
    with contextlib.ExitStack() as stack:
        if first.is_cuda:
            stack.enter_context(torch.cuda.device(first.device))
        if _card(first).interpreted:
            # NumPy warns of the infinities and NaNs that the kernels count on.
            stack.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))
        for launch in planned.launches:
            launch.kernel[(launch.programs,)](*launch.arguments, **launch.options)
    return planned.results


def _card(tensor: Tensor) -> Card:
    card = card_of(tensor.device)
    assert card is not None, "resolve_backend has checked the device"
    return card
