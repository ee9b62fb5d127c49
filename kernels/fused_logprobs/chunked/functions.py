"""The four functions of the op, a block of logits at a time."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fused_logprobs.chunked.anchored import anchored_logprobs
from fused_logprobs.chunked.autotuning import expect_work
from fused_logprobs.chunked.blocks import block_shape, finish_logits, full_precision, logit_blocks
from fused_logprobs.chunked.running import RunningSoftmax
from fused_logprobs.head import Head
from fused_logprobs.results import TokenDivergence, TokenStats, TokenStatsWithVariance


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, ignore_index: int) -> Tensor:
    def score(rows: slice) -> list[Tensor]:
        return [_logprobs(hidden[rows], head, targets[rows], ignore_index)]

    return _by_row_blocks(score, targets, ignore_index, head)[0]


def token_stats(
    hidden: Tensor, head: Head, targets: Tensor, ignore_index: int, variance: bool = False
) -> TokenStats | TokenStatsWithVariance:
    def score(rows: slice) -> Sequence[Tensor]:
        return _stats(hidden[rows], head, targets[rows], variance)

    fields = _by_row_blocks(score, targets, ignore_index, head)
    return TokenStatsWithVariance(*fields) if variance else TokenStats(*fields)


def token_divergence(
    base_hidden: Tensor, base_head: Head, hidden: Tensor, head: Head, targets: Tensor, ignore_index: int
) -> TokenDivergence:
    def score(rows: slice) -> TokenDivergence:
        return _divergence(base_hidden[rows], base_head, hidden[rows], head, targets[rows])

    return TokenDivergence(*_by_row_blocks(score, targets, ignore_index, base_head, head))


def logit_logprobs(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    batch, time, vocab_size = logits.shape
    rows_at_once = max(1, math.prod(block_shape(logits.device)) // vocab_size)
    sequences_at_once = max(1, rows_at_once // max(1, time))
    columns = targets.clamp(0, vocab_size - 1)
    result = torch.empty(batch, time, dtype=torch.float32, device=logits.device)
    for first in range(0, batch, sequences_at_once):
        for start in range(0, time, rows_at_once):
            block = slice(first, first + sequences_at_once), slice(start, start + rows_at_once)
            logprobs = logits[block].log_softmax(2, dtype=torch.float32)
            result[block] = logprobs.gather(2, columns.view(batch, time, 1)[block]).squeeze(2)
    return result.view(-1).masked_fill(columns != targets, math.nan).masked_fill(targets == ignore_index, 0)


def _by_row_blocks(
    score: Callable[[slice], Sequence[Tensor]], targets: Tensor, ignore_index: int, *heads: Head
) -> list[Tensor]:
    """Run `score` on blocks of rows, join its results and blank the ignored rows."""
    if targets.is_cpu:
        expect_work(len(targets), sum(head.weight.numel() for head in heads))
    count = max(1, len(targets))
    # Equal blocks: a short last one would read the whole weight for a few rows.
    step = math.ceil(count / math.ceil(count / block_shape(targets.device)[0]))
    with full_precision(targets.device):
        blocks = [score(slice(start, start + step)) for start in range(0, count, step)]
    ignored = targets == ignore_index
    return [torch.cat(field).masked_fill_(ignored, 0) for field in zip(*blocks, strict=True)]


def _logprobs(hidden: Tensor, head: Head, targets: Tensor, ignore_index: int) -> Tensor:
    # Off a CPU, finding the rows to score again would make the host wait.
    if hidden.device.type != "cpu" or head.bias is not None or head.softcap:
        return _running_logprobs(hidden, head, targets)
    logprobs = anchored_logprobs(hidden, head, targets)
    again = logprobs.isnan() & (targets != ignore_index)
    if again.any():
        logprobs[again] = _running_logprobs(hidden[again], head, targets[again])
    return logprobs


def _running_logprobs(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    softmax = RunningSoftmax(targets)
    for logits in logit_blocks(hidden, head):
        softmax.fold(logits)
    return softmax.logprob()


def _stats(hidden: Tensor, head: Head, targets: Tensor, variance: bool) -> Sequence[Tensor]:
    columns = targets.clamp(0, head.vocab_size - 1)
    threshold = finish_logits((hidden.float() * head.weight[columns]).sum(1), head, columns)
    softmax = RunningSoftmax(targets, argmax=True, entropy=True, variance=variance)
    rank = torch.zeros_like(targets)
    for logits in logit_blocks(hidden, head):
        # A CPU counts floats much faster than booleans.
        rank += torch.gt(logits, threshold.unsqueeze(1), out=torch.empty_like(logits)).sum(1).long()
        softmax.fold(logits)
    # The threshold is rounded differently from the blocks, so the target may have counted itself.
    rank -= (softmax.target_logit > threshold).long()
    logprob = softmax.logprob()
    # Whether the target is a first choice is known exactly, whatever that rounding did.
    rank = torch.where(softmax.target_logit == softmax.maximum, 0, rank.clamp_min(1))
    stats = logprob, softmax.entropy(), softmax.argmax, rank.masked_fill(logprob.isnan(), -1)
    return (*stats, softmax.variance()) if variance else stats


def _divergence(
    base_hidden: Tensor, base_head: Head, hidden: Tensor, head: Head, targets: Tensor
) -> TokenDivergence:
    shared = min(base_head.vocab_size, head.vocab_size)
    base, other = RunningSoftmax(targets, argmax=True), RunningSoftmax(targets, argmax=True)
    weighted_gap = torch.zeros_like(base.total)
    base_blocks = logit_blocks(base_hidden, base_head.columns(0, shared))
    for base_logits, logits in zip(base_blocks, logit_blocks(hidden, head.columns(0, shared)), strict=True):
        # A token that the base rules out adds nothing.
        gap = (base_logits - logits).nan_to_num_(nan=0, posinf=math.inf, neginf=0)
        other.fold(logits)
        weights, decay = base.fold(base_logits)
        weighted_gap = gap.mul_(weights).sum(1).addcmul_(decay, weighted_gap)
    # NaN here is 0 · inf, from a token that only the other rules out. NaN inputs show in the totals.
    mean_gap = weighted_gap.masked_fill(weighted_gap.isnan(), math.inf) / base.total
    kl = mean_gap - (base.maximum - other.maximum) - (base.total / other.total).log()

    for softmax, states, wider in (base, base_hidden, base_head), (other, hidden, head):
        if wider.vocab_size > shared:
            for logits in logit_blocks(states, wider.columns(shared, wider.vocab_size)):
                softmax.fold(logits)
    return TokenDivergence(kl.clamp_min(0), base.logprob(), other.logprob(), base.argmax, other.argmax)
