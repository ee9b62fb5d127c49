# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs
"""Kernel steps that make a tile of logits. `head` is a `HeadArguments`, and `tile` a `TileArguments`."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from fused_logprobs.gpu.softmax import LOG2_E, column_parts

# As a float, -0.0: the one number whose addition a compiler may drop.
SIGN_BIT = tl.constexpr(-(2**31))


@triton.jit
def logit_tile(hidden, weight, head, first_row, row_count, first_column, tile):
    """The (rows, columns) logits that start at `first_row` and `first_column`, with -inf past the end."""
    corner = first_row, row_count, first_column
    products = tl.zeros((tile.rows, tile.columns), tl.float32)
    for first_feature in range(0, head.hidden_size, tile.depth):
        products = add_products(products, hidden, weight, head, corner, first_feature, tile)
    return masked_logits(products, head, first_column, tile)


@triton.jit
def paired_logit_tiles(
    base_hidden, base_weight, base_head, hidden, weight, head, first_row, row_count, first_column, tile
):
    """The `logit_tile` of each of two heads of one hidden size. They share a loop, and so a pipeline."""
    corner = first_row, row_count, first_column
    base_products = tl.zeros((tile.rows, tile.columns), tl.float32)
    products = tl.zeros((tile.rows, tile.columns), tl.float32)
    for first_feature in range(0, head.hidden_size, tile.depth):
        base_products = add_products(
            base_products, base_hidden, base_weight, base_head, corner, first_feature, tile
        )
        products = add_products(products, hidden, weight, head, corner, first_feature, tile)
    base_logits = masked_logits(base_products, base_head, first_column, tile)
    return base_logits, masked_logits(products, head, first_column, tile)


@triton.jit
def end_paired_tiles(head):
    """On Hopper, wait for the tensor cores once more. They are idle by now, so this costs nothing.

    Triton waits for two tiles of matmuls with two instructions in a row. ptxas then loses track of them, and
    would make each tensor-core instruction of the loop wait for the one before.
    """
    if not head.upcast:  # noqa: SIM102 (the interpreter always upcasts, and has no target to ask about)
        if cuda_capability_geq(9) and not cuda_capability_geq(10):
            tl.inline_asm_elementwise(
                "wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
            )


@triton.jit
def add_products(products, hidden, weight, head, corner, first_feature, tile):
    """Add the next tile.depth features' share to a tile of products."""
    first_row, row_count, first_column = corner
    if tile.tma:
        states = hidden.load([first_row, first_feature])
        weights = weight.load([first_column, first_feature])
    else:
        rows = first_row + tl.arange(0, tile.rows)
        columns = first_column + tl.arange(0, tile.columns)
        states = load_rows(hidden, head.hidden_strides, rows, row_count, first_feature, head, tile)
        weights = load_rows(weight, head.weight_strides, columns, head.width, first_feature, head, tile)
    return multiply(states, weights, products, head, tile)


@triton.jit
def masked_logits(products, head, first_column, tile):
    columns = first_column + tl.arange(0, tile.columns)
    logits = finish_logits(products, columns, head)
    if head.ragged:  # noqa: SIM102 (decided when compiling; the next one at run time)
        # Mask after the softcap, which would turn -inf into -cap.
        if first_column + tile.columns > head.width:
            group, lane = column_parts(tile.columns)
            logits = tl.where(group < head.width - first_column - lane, logits, float("-inf"))
    return logits


@triton.jit
def load_rows(matrix, strides, rows, row_count, first_feature, head, tile):
    """The next tile.depth features of `rows`, with zeros outside the matrix."""
    features = tl.arange(0, tile.depth)
    inside = rows[:, None] < row_count
    if head.hidden_size % tile.depth != 0:
        inside = inside & (first_feature + features[None, :] < head.hidden_size)
    starts = matrix + rows.to(tl.int64)[:, None] * strides[0] + features.to(tl.int64)[None, :] * strides[1]
    return tl.load(starts + tl.cast(first_feature, tl.int64) * strides[1], inside, other=0.0)


@triton.jit
def multiply(states, weights, products, head, tile):
    if head.upcast:
        states, weights = states.to(tl.float32), weights.to(tl.float32)
    return tl.dot(states, weights.T, products, input_precision="tf32x3" if tile.tf32x3 else "ieee")


@triton.jit
def finish_logits(products, columns, head):
    """Apply bias, scale and softcap. `columns` names the last axis of `products`."""
    logits = products
    if head.bias is not None:
        offsets = columns.to(tl.int64) * head.bias_stride
        logits += tl.load(head.bias + offsets, columns < head.width, other=0.0).to(tl.float32)
    if head.softcap is not None:
        logits = head.softcap * tanh(logits * (head.scale / head.softcap))
    elif head.scale is not None:
        logits *= head.scale
    else:
        # This changes nothing and compiles to nothing, but no branch now reads the products themselves. In a
        # flattened loop Triton would put its wait for the tensor cores in that branch, where it can be skipped.
        logits = tl.fma(logits, 1.0, tl.cast(SIGN_BIT, tl.float32, bitcast=True))
    return logits


@triton.jit
def tanh(x):
    """tanh, to a few parts in a million. The hardware's own tanh is a hundred times coarser."""
    # Squaring rsqrt spares the range checks of a division.
    root = tl.rsqrt(tl.exp2(x * (2 * LOG2_E)) + 1)
    far = tl.fma(-2 * root, root, 1.0)
    # Near 0 that difference cancels, and the Taylor series takes over.
    square = x * x
    near = x * tl.fma(square, tl.fma(square, tl.fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    return tl.where(square < 1 / 16, near, far)
