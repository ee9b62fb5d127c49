# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs
"""The kernel for logits that already exist."""

import triton
import triton.language as tl

from fused_logprobs.gpu.softmax import empty_softmax, fold_tile, target_logprob


@triton.jit(do_not_specialize=["time"])
def score_logits(logits, strides, targets, result, ignore_index, time, width, COLUMNS: tl.constexpr):
    """One program reads one row of (batch, time, width) logits, once."""
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    start = logits + row // time * strides[0] + row % time * strides[1]
    maximum, total = empty_softmax(1)
    for first_column in range(0, width, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(start[:, None] + columns.to(tl.int64) * strides[2], columns < width, other=0.0)
        tile = tl.where(columns < width, tile.to(tl.float32), float("-inf"))
        maximum, total = fold_tile(maximum, total, tile)

    target = tl.load(targets + row)
    known = (target >= 0) & (target < width)
    target_logit = tl.load(start + target * strides[2], known, other=0.0).to(tl.float32)
    logprob = target_logprob(tl.where(known, target_logit, float("nan")), maximum, total)
    tl.store(result + row, tl.where(target == ignore_index, 0.0, logprob))
