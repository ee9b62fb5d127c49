# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs
"""Kernel steps that fold tiles of logits into a few running values for each row."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a tile of -inf logits gives exp(-inf) and not exp(-inf + inf).
LOWEST = tl.constexpr(-3.4028234e38)
NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit
def column_parts(COLUMNS: tl.constexpr):
    """Two (1, columns) terms whose sum is each column's offset in the tile.

    Tensor cores spread every 8 columns over threads. So the first term compiles to constants and the second
    to two registers, where the offsets themselves would take a register for each of a thread's columns.
    """
    offsets = tl.arange(0, COLUMNS)[None, :]
    return offsets & -8, offsets & 7


@triton.jit
def empty_softmax(ROWS: tl.constexpr):
    """The maximum and the sum of exponentials before any logit."""
    return tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def exponent(values, maximum):
    """log2 of exp(values - maximum).

    Subtracting first, and not in a fused multiply-add, gives the maximum a weight of exactly 1 at any size.
    """
    return (values - maximum) * LOG2_E


@triton.jit
def fold_tile(maximum, total, logits):
    """Fold a (rows, columns) tile into each row's running maximum and sum of exponentials.

    The maximum skips NaN, but the sum keeps it.
    """
    new_maximum = tl.maximum(maximum, tl.max(logits, 1))
    return new_maximum, fold_sum(total, maximum, new_maximum, tile_weights(logits, new_maximum))


@triton.jit
def tile_weights(logits, maximum):
    """exp(logit - maximum). Steps that ask for the same weights share them once compiled."""
    return tl.exp2(exponent(logits, maximum[:, None]))


@triton.jit
def fold_sum(total, maximum, new_maximum, terms):
    """Move a sum to the new maximum, and add a tile of terms that are weighted by it already."""
    return total * tl.exp2(exponent(maximum, new_maximum)) + tl.sum(terms, 1)


@triton.jit
def fold_moment(moment, maximum, total, new_maximum, logits):
    """The sum of 2^x · x over the exponents x, which gives the entropy."""
    # Finite exponents, or a weight of 0 would give 0 · -inf.
    exponents = tl.maximum(exponent(logits, new_maximum[:, None]), LOWEST)
    moved = move_moment(moment, maximum, total, new_maximum)
    return moved + tl.sum(tile_weights(logits, new_maximum) * exponents, 1)


@triton.jit
def move_moment(moment, maximum, total, new_maximum):
    drop = tl.maximum(exponent(maximum, new_maximum), LOWEST)
    decay = tl.exp2(drop)
    return decay * moment + (decay * drop) * total


@triton.jit
def fold_moment_and_squares(moment, squares, maximum, total, new_maximum, new_total, logits):
    """`fold_moment`, and the sum of 2^x · (x - mean)², which gives the variance.

    A sum of 2^x · x² would lose the digits of a nearly flat distribution, and waiting for the new mean would spill
    registers. So both sums are taken around a guess: the mean of the earlier logits and of any new maximum.
    """
    earlier = total * tl.exp2(exponent(maximum, new_maximum))
    moved = move_moment(moment, maximum, total, new_maximum)
    guess = mean_exponent(moved, earlier + tl.where(new_maximum > maximum, 1.0, 0.0))
    gaps = tl.maximum(exponent(logits, new_maximum[:, None]), LOWEST) - guess[:, None]
    terms = tile_weights(logits, new_maximum) * gaps
    first = tl.sum(terms, 1) + (moved - earlier * guess)
    second = tl.sum(terms * gaps, 1) + move_squares(squares, moment, maximum, total, new_maximum, guess)
    return first + new_total * guess, second - first * mean_exponent(first, new_total)


@triton.jit
def move_squares(squares, moment, maximum, total, new_maximum, centre):
    """Move a sum of squares to the new maximum, and from its own mean to `centre`."""
    drop = tl.maximum(exponent(maximum, new_maximum), LOWEST)
    decay = tl.exp2(drop)
    shift = mean_exponent(moment, total) + drop - centre
    # The decay comes first, or a huge shift would give 0 · inf.
    return decay * squares + decay * total * shift * shift


@triton.jit
def mean_exponent(moment, total):
    # A total is at least 1, unless every token so far is ruled out.
    return moment / tl.maximum(total, 1.0)


@triton.jit
def fold_argmax(argmax, maximum, new_maximum, logits, first_column):
    """The lowest column that holds the maximum."""
    group, lane = column_parts(logits.shape[1])
    # Minus the offset at the maximum, and far lower elsewhere. Arithmetic runs at twice the rate of selects.
    keys = tl.fma(logits - new_maximum[:, None], -LOWEST, -group.to(tl.float32)) - lane.to(tl.float32)
    return tl.where(new_maximum > maximum, first_column - tl.max(keys, 1).to(tl.int32), argmax)


@triton.jit
def load_targets(targets, rows, row_count, width):
    """Each row's target as int32, or -1 if the vocabulary does not hold it."""
    ids = tl.load(targets + rows, rows < row_count, other=-1)
    return tl.where((ids >= 0) & (ids < width), ids, -1).to(tl.int32)


@triton.jit
def next_target(targets, column):
    """The lowest of the targets from `column` on. Tiles before it skip the search for target logits."""
    return tl.min(tl.where(targets >= column, targets, NO_COLUMN), 0)


@triton.jit
def store_target_logits(destination, targets, logits, first_column):
    """Take targets' logits from the tile that is summed. Rounded any other way they could top the maximum."""
    offsets = targets - first_column
    group, lane = column_parts(logits.shape[1])
    picked = tl.sum(tl.where(group == offsets[:, None] - lane, logits, 0.0), 1)
    tl.store(destination, picked, (offsets >= 0) & (offsets < logits.shape[1]))


@triton.jit
def target_logprob(target_logit, maximum, total):
    # The total holds a 1 for the maximum. The select keeps NaN, and stops an approximate log from passing 0.
    logprob = (target_logit - maximum) - tl.log(total)
    return tl.where(logprob > 0, 0.0, logprob)
