# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs
"""Kernels that turn the splits' partial results into final ones, in a fixed order and without atomics."""

import triton
import triton.language as tl

from fused_logprobs.gpu import grid
from fused_logprobs.gpu.softmax import (
    LOG2_E,
    LOWEST,
    NO_COLUMN,
    move_moment,
    move_squares,
    target_logprob,
    tile_weights,
)

ROWS = tl.constexpr(16)
MAX_SPLITS = tl.constexpr(grid.MAX_SPLITS)


@triton.jit(do_not_specialize=["row_count", "splits"])
def merge_head(partials, targets, results, ignore_index, width, row_count, splits):
    """Fill the fields of `results`, a TokenStatsWithVariance, that are not None."""
    rows, slots, present = locate_partials(partials, row_count, splits)
    inside = rows < row_count
    ids = tl.load(targets + rows, inside, other=-1)
    scored = ids != ignore_index
    # No split met a target outside the vocabulary.
    target_logit = tl.load(partials.target_logit + rows, (ids >= 0) & (ids < width), other=float("nan"))
    maxima, totals, maximum, total = merge_softmax(partials, slots, present)
    logprob = target_logprob(target_logit, maximum, total)
    tl.store(results.logprob + rows, tl.where(scored, logprob, 0.0), inside)

    if results.entropy is not None:
        moments = tl.load(partials.moment + slots, present, other=0.0)
        moment = tl.sum(move_moment(moments, maxima, totals, maximum[:, None]), 1)
        entropy = tl.log(total) - moment / (LOG2_E * total)
        tl.store(results.entropy + rows, tl.where(scored, entropy, 0.0), inside)
    if results.variance is not None:
        squares = tl.load(partials.squares + slots, present, other=0.0)
        squares = move_squares(squares, moments, maxima, totals, maximum[:, None], (moment / total)[:, None])
        variance = tl.sum(squares, 1) / (LOG2_E * LOG2_E * total)
        tl.store(results.variance + rows, tl.where(~scored | (variance < 0), 0.0, variance), inside)
    if results.argmax is not None:
        choices = tl.load(partials.argmax + slots, present & (maxima == maximum[:, None]), other=NO_COLUMN)
        argmax = tl.min(choices, 1)
        # No split holds a maximum that is NaN.
        tl.store(results.argmax + rows, tl.where(scored & (argmax != NO_COLUMN), argmax, 0), inside)
    if results.rank is not None:
        above = tl.sum(tl.load(partials.above + slots, present, other=0), 1)
        # Should the threshold round differently from the scan, the target must not count itself.
        above -= (target_logit > tl.load(partials.threshold + rows, inside, other=0.0)).to(tl.int32)
        rank = tl.where(target_logit == maximum, 0, tl.maximum(above, 1))
        rank = tl.where(logprob == logprob, rank, -1)
        tl.store(results.rank + rows, tl.where(scored, rank, 0), inside)


@triton.jit(do_not_specialize=["row_count", "splits"])
def merge_divergence(base_partials, partials, gaps, targets, result, ignore_index, row_count, splits):
    rows, slots, present = locate_partials(partials, row_count, splits)
    base_maxima, _, base_maximum, base_total = merge_softmax(base_partials, slots, present)
    _, _, maximum, total = merge_softmax(partials, slots, present)
    gap = tl.sum(tl.load(gaps + slots, present, other=0.0) * tile_weights(base_maxima, base_maximum), 1)
    # NaN here is 0 · inf, from a token that only the other rules out. NaN inputs show in the totals.
    gap = tl.where(gap == gap, gap, float("inf"))
    kl = gap / base_total - (base_maximum - maximum) - (tl.log(base_total) - tl.log(total))
    ignored = tl.load(targets + rows, rows < row_count, other=0) == ignore_index
    tl.store(result + rows, tl.where(ignored | (kl < 0), 0.0, kl), rows < row_count)


@triton.jit
def locate_partials(partials, row_count, splits):
    """This program's rows, where their (rows, splits) partial results lie, and which of those exist."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split = tl.arange(0, MAX_SPLITS)[None, :]
    return rows, split * partials.stride + rows[:, None], (split < splits) & (rows[:, None] < row_count)


@triton.jit
def merge_softmax(partials, slots, present):
    """The splits' maxima and totals, then each row's."""
    maxima = tl.load(partials.maximum + slots, present, other=LOWEST)
    totals = tl.load(partials.total + slots, present, other=0.0)
    maximum = tl.max(maxima, 1)
    return maxima, totals, maximum, tl.sum(totals * tile_weights(maxima, maximum), 1)
