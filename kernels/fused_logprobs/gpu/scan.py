# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs
"""The fused kernels. Each program takes one block of rows through one split of the vocabulary.

`partials` is a `Partials`: what the splits found, for the kernels of merge.py.
"""

import triton
import triton.language as tl

from fused_logprobs.gpu.matmul import (
    end_paired_tiles,
    finish_logits,
    load_rows,
    logit_tile,
    multiply,
    paired_logit_tiles,
)
from fused_logprobs.gpu.softmax import (
    empty_softmax,
    fold_argmax,
    fold_moment,
    fold_moment_and_squares,
    fold_sum,
    fold_tile,
    load_targets,
    next_target,
    store_target_logits,
    tile_weights,
)

# These follow the number of rows, which must not cause a recompilation.
GRID_ARGUMENTS = ["row_count", "splits", "split_columns", "group_blocks"]
# Enough for a vocabulary of 67 million in one split.
MAX_TILES = tl.constexpr(2**20)


@triton.jit(do_not_specialize=GRID_ARGUMENTS)
def scan_head(hidden, weight, head, targets, partials, row_count, splits, split_columns, group_blocks, tile):
    """Scan one head's logits. Entropy, variance, argmax and rank are compiled in if `partials` has room for them."""
    first_row, split = locate_program(row_count, splits, group_blocks, tile)
    rows = first_row + tl.arange(0, tile.rows)
    start = head.first_column + split * split_columns
    row_targets = load_targets(targets, rows, row_count, head.width)
    pending = next_target(row_targets, start)

    maximum, total = empty_softmax(tile.rows)
    moment = tl.zeros_like(total)
    squares = tl.zeros_like(total)
    argmax = tl.zeros((tile.rows,), tl.int32)
    above = tl.zeros_like(argmax)
    if partials.above is not None:
        threshold = tl.load(partials.threshold + rows, rows < row_count, other=0.0)

    for index in tl.range(count_tiles(start, split_columns, head, tile), flatten=tile.flatten):
        column = start + index * tile.columns
        logits = logit_tile(hidden, weight, head, first_row, row_count, column, tile)
        if pending < column + tile.columns:
            store_target_logits(partials.target_logit + rows, row_targets, logits, column)
            pending = next_target(row_targets, column + tile.columns)
        if partials.above is not None:
            # Summed as floats, which takes one instruction fewer for each logit.
            above += tl.sum(tl.where(logits > threshold[:, None], 1.0, 0.0), 1).to(tl.int32)
        new_maximum, new_total = fold_tile(maximum, total, logits)
        if partials.argmax is not None:
            argmax = fold_argmax(argmax, maximum, new_maximum, logits, column)
        if partials.squares is not None:
            moment, squares = fold_moment_and_squares(
                moment, squares, maximum, total, new_maximum, new_total, logits
            )
        elif partials.moment is not None:
            moment = fold_moment(moment, maximum, total, new_maximum, logits)
        maximum, total = new_maximum, new_total

    slots = split * partials.stride + rows
    store_softmax(partials, slots, rows < row_count, maximum, total, argmax)
    if partials.moment is not None:
        tl.store(partials.moment + slots, moment, rows < row_count)
    if partials.squares is not None:
        tl.store(partials.squares + slots, squares, rows < row_count)
    if partials.above is not None:
        tl.store(partials.above + slots, above, rows < row_count)


@triton.jit(do_not_specialize=GRID_ARGUMENTS)
def scan_two_heads(
    base_hidden,
    base_weight,
    base_head,
    base_partials,
    hidden,
    weight,
    head,
    partials,
    targets,
    gaps,
    row_count,
    splits,
    split_columns,
    group_blocks,
    tile,
):
    """Scan two heads of one width side by side. `gaps` gets the sum of base weight · (base - other logit)."""
    first_row, split = locate_program(row_count, splits, group_blocks, tile)
    rows = first_row + tl.arange(0, tile.rows)
    start = split * split_columns
    row_targets = load_targets(targets, rows, row_count, head.width)
    pending = next_target(row_targets, start)

    base_maximum, base_total = empty_softmax(tile.rows)
    maximum, total = empty_softmax(tile.rows)
    gap = tl.zeros_like(total)
    base_argmax = tl.zeros((tile.rows,), tl.int32)
    argmax = tl.zeros_like(base_argmax)

    # Heads of different hidden sizes need a loop each, and the pipeline then restarts for each.
    paired: tl.constexpr = tile.flatten and base_head.hidden_size == head.hidden_size
    for index in tl.range(count_tiles(start, split_columns, head, tile), flatten=paired):
        column = start + index * tile.columns
        if paired:
            base_logits, logits = paired_logit_tiles(
                base_hidden, base_weight, base_head, hidden, weight, head, first_row, row_count, column, tile
            )
        else:
            base_logits = logit_tile(base_hidden, base_weight, base_head, first_row, row_count, column, tile)
            logits = logit_tile(hidden, weight, head, first_row, row_count, column, tile)
        if pending < column + tile.columns:
            store_target_logits(base_partials.target_logit + rows, row_targets, base_logits, column)
            store_target_logits(partials.target_logit + rows, row_targets, logits, column)
            pending = next_target(row_targets, column + tile.columns)

        new_maximum, total = fold_tile(maximum, total, logits)
        argmax = fold_argmax(argmax, maximum, new_maximum, logits, column)
        maximum = new_maximum

        # A token that the base rules out adds nothing.
        differences = tl.where(base_logits == float("-inf"), 0.0, base_logits - logits)
        new_maximum, base_total = fold_tile(base_maximum, base_total, base_logits)
        base_argmax = fold_argmax(base_argmax, base_maximum, new_maximum, base_logits, column)
        gap = fold_sum(gap, base_maximum, new_maximum, tile_weights(base_logits, new_maximum) * differences)
        base_maximum = new_maximum
        if paired:
            end_paired_tiles(head)

    slots = split * partials.stride + rows
    store_softmax(base_partials, slots, rows < row_count, base_maximum, base_total, base_argmax)
    store_softmax(partials, slots, rows < row_count, maximum, total, argmax)
    tl.store(gaps + slots, gap, rows < row_count)


@triton.jit(do_not_specialize=["row_count"])
def find_thresholds(hidden, weight, head, targets, thresholds, row_count, tile):
    """Each target's logit, which the rank needs before the scan.

    It is the diagonal of a matmul with the targets' rows of the weight, so that it is summed as the scan is.
    """
    offsets = tl.arange(0, tile.rows)
    rows = tl.program_id(0) * tile.rows + offsets
    columns = tl.maximum(load_targets(targets, rows, row_count, head.width), 0)
    products = tl.zeros((tile.rows, tile.rows), tl.float32)
    for first_feature in range(0, head.hidden_size, tile.depth):
        states = load_rows(hidden, head.hidden_strides, rows, row_count, first_feature, head, tile)
        weights = load_rows(weight, head.weight_strides, columns, head.width, first_feature, head, tile)
        products = multiply(states, weights, products, head, tile)
    diagonal = tl.sum(tl.where(offsets[:, None] == offsets[None, :], products, 0.0), 1)
    tl.store(thresholds + rows, finish_logits(diagonal, columns, head), rows < row_count)


@triton.jit
def locate_program(row_count, splits, group_blocks, tile):
    """This program's first row and split. Neighbours share a split, so they read the same weights from L2."""
    group = tl.program_id(0) // (group_blocks * splits)
    place = tl.program_id(0) % (group_blocks * splits)
    blocks = tl.minimum(group_blocks, tl.cdiv(row_count, tile.rows) - group * group_blocks)
    return (group * group_blocks + place % blocks) * tile.rows, place // blocks


@triton.jit
def count_tiles(start, split_columns, head, tile):
    """How many tiles this program's split has."""
    columns = tl.minimum(start + split_columns, head.width) - start
    # The bounds prove that a flattened loop runs at least once, and that its count cannot overflow.
    # With a path around that loop, ptxas makes each tensor-core instruction wait for the one before.
    return tl.minimum(tl.maximum(tl.cdiv(columns, tile.columns), 1), MAX_TILES)


@triton.jit
def store_softmax(partials, slots, inside, maximum, total, argmax):
    tl.store(partials.maximum + slots, maximum, inside)
    tl.store(partials.total + slots, total, inside)
    if partials.argmax is not None:
        tl.store(partials.argmax + slots, argmax, inside)
