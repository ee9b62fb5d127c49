"""The definition of every result, in float64, and the bound on its error. It is for tests: it stores all logits."""

import torch
from torch import Tensor

from fused_logprobs.head import Head
from fused_logprobs.results import TokenDivergence, TokenStats, TokenStatsWithVariance

# The terms of `error_bound`.
ABSOLUTE_ERROR, RELATIVE_ERROR, RELATIVE_ERROR_PER_FEATURE = 1e-4, 1e-5, 2e-9


def error_bound(logits: Tensor, hidden_size: int) -> Tensor:
    """The most by which each row's log-probability, entropy or KL may differ from its definition here.

    Tensor cores truncate as they add up a matmul, so each hidden feature may shrink a logit a little more.
    Logits that were given, and not multiplied out, have a `hidden_size` of 0.
    """
    largest = logits.double().nan_to_num(0, 0, 0).abs().amax(-1)
    return ABSOLUTE_ERROR + (RELATIVE_ERROR + RELATIVE_ERROR_PER_FEATURE * hidden_size) * largest


def variance_bound(logits: Tensor, hidden_size: int) -> Tensor:
    """The most by which each row's variance may differ from its definition here.

    An error of ε in each logit moves a variance σ² by up to 2ε(σ + σ²).
    """
    return 3 * error_bound(logits, hidden_size) * (1 + logprob_variance(logits))


def head_logits(hidden: Tensor, head: Head) -> Tensor:
    logits = hidden.double() @ head.weight.double().T
    if head.bias is not None:
        logits = logits + head.bias.double()
    logits = head.scale * logits
    return head.softcap * torch.tanh(logits / head.softcap) if head.softcap else logits


def logit_logprobs(logits: Tensor, targets: Tensor, *, ignore_index: int = -100) -> Tensor:
    logprobs = _at_targets(logits.double().log_softmax(-1), targets, ignore_index)
    return logprobs.masked_fill(targets == ignore_index, 0)


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, *, ignore_index: int = -100) -> Tensor:
    return logit_logprobs(head_logits(hidden, head), targets, ignore_index=ignore_index)


def logprob_variance(logits: Tensor) -> Tensor:
    """The variance of log p under p. A token that is ruled out adds nothing."""
    p, log_p = logits.double().softmax(-1), logits.double().log_softmax(-1)
    log_p = log_p.masked_fill(log_p.isneginf(), 0)
    return (p * (log_p - (p * log_p).sum(-1, keepdim=True)).square()).sum(-1)


def token_stats(
    hidden: Tensor, head: Head, targets: Tensor, *, ignore_index: int = -100, variance: bool = False
) -> TokenStats | TokenStatsWithVariance:
    logits, ignored = head_logits(hidden, head), targets == ignore_index
    stats = TokenStats(
        logprob=logit_logprobs(logits, targets, ignore_index=ignore_index),
        entropy=torch.special.entr(logits.softmax(-1)).sum(-1),
        argmax=logits.argmax(-1),
        rank=(logits > _at_targets(logits, targets, ignore_index).unsqueeze(-1)).sum(-1),
    )
    stats = TokenStats(*(field.masked_fill(ignored, 0) for field in stats))
    return (
        TokenStatsWithVariance(*stats, logprob_variance(logits).masked_fill(ignored, 0))
        if variance
        else stats
    )


def token_divergence(
    base_hidden: Tensor,
    base_head: Head,
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    *,
    ignore_index: int = -100,
) -> TokenDivergence:
    base, other = head_logits(base_hidden, base_head), head_logits(hidden, head)
    shared = min(base_head.vocab_size, head.vocab_size)
    log_p, log_q = base[..., :shared].log_softmax(-1), other[..., :shared].log_softmax(-1)
    divergence = TokenDivergence(
        kl=(log_p.exp() * (log_p - log_q)).masked_fill(log_p.isneginf(), 0).sum(-1),
        base_logprob=logit_logprobs(base, targets, ignore_index=ignore_index),
        logprob=logit_logprobs(other, targets, ignore_index=ignore_index),
        base_argmax=base.argmax(-1),
        argmax=other.argmax(-1),
    )
    return TokenDivergence(*(field.masked_fill(targets == ignore_index, 0) for field in divergence))


def _at_targets(values: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    columns = targets.long().masked_fill(targets == ignore_index, 0)
    return values.gather(-1, columns.unsqueeze(-1)).squeeze(-1)
