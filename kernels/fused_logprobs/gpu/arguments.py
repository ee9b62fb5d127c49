"""The kernels' compound arguments. Triton compiles a field that is None or a constexpr into the kernel."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_logprobs.gpu.grid import ceil_div
from fused_logprobs.gpu.tiles import Tile
from fused_logprobs.head import Head


class HeadArguments(NamedTuple):
    """All that kernels read of a head and its hidden states, but for the two matrices."""

    hidden_strides: tuple[int, ...]
    weight_strides: tuple[int, ...]
    bias: Tensor | None
    bias_stride: int
    scale: float | None
    softcap: float | None
    first_column: int
    width: int
    hidden_size: tl.constexpr
    ragged: tl.constexpr
    """Whether the last tile passes the end of the vocabulary."""
    upcast: tl.constexpr
    """Whether the operands are multiplied as float32."""


class TileArguments(NamedTuple):
    """The fields of a `Tile` that kernels read."""

    rows: tl.constexpr
    columns: tl.constexpr
    depth: tl.constexpr
    tma: tl.constexpr
    flatten: tl.constexpr
    tf32x3: tl.constexpr


class Partials(NamedTuple):
    """What the scan of one head leaves for the merge."""

    stride: int
    """The number of rows, rounded up so that every split is aligned alike whatever that number."""
    target_logit: Tensor
    """(rows,): written by the one split that meets the target."""
    threshold: Tensor | None
    """(rows,): the target's logit as known before the scan."""
    maximum: Tensor
    """(splits, stride), like the fields below."""
    total: Tensor
    moment: Tensor | None
    squares: Tensor | None
    argmax: Tensor | None
    above: Tensor | None
    """How many logits are above the threshold."""


@functools.cache
def tile_arguments(tile: Tile) -> TileArguments:
    return TileArguments(*(tl.constexpr(getattr(tile, field)) for field in TileArguments._fields))


def head_operands(
    hidden: Tensor, head: Head, tile: Tile, upcast: bool, first_column: int = 0
) -> tuple[Any, Any, HeadArguments]:
    """A kernel's `hidden`, `weight` and `head`."""
    arguments = HeadArguments(
        hidden_strides=hidden.stride(),
        weight_strides=head.weight.stride(),
        bias=head.bias,
        bias_stride=0 if head.bias is None else head.bias.stride(0),
        scale=float(head.scale) if head.scale != 1 or head.softcap else None,
        softcap=float(head.softcap) if head.softcap else None,
        first_column=first_column,
        width=head.vocab_size,
        hidden_size=tl.constexpr(head.hidden_size),
        ragged=tl.constexpr((head.vocab_size - first_column) % tile.columns != 0),
        upcast=tl.constexpr(upcast),
    )
    if not tile.tma:
        return hidden, head.weight, arguments
    # Descriptors stay outside the tuple: Triton's launcher looks for them at the top level.
    return (
        TensorDescriptor.from_tensor(hidden, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(head.weight, [tile.columns, tile.depth]),
        arguments,
    )


def tma_aligned(matrix: Tensor) -> bool:
    """Whether Hopper's copy engine can read the matrix where it lies."""
    return (
        matrix.stride(1) == 1
        and matrix.stride(0) >= matrix.shape[1]
        and matrix.stride(0) * matrix.itemsize % 16 == 0
        and matrix.data_ptr() % 16 == 0
    )


def empty_partials(
    targets: Tensor, splits: int, *, argmax: bool = False, stats: bool = False, variance: bool = False
) -> Partials:
    stride = 16 * ceil_div(len(targets), 16)

    def field(dtype: torch.dtype) -> Tensor:
        return targets.new_empty((splits, stride), dtype=dtype)

    return Partials(
        stride=stride,
        target_logit=torch.empty_like(targets, dtype=torch.float32),
        threshold=torch.empty_like(targets, dtype=torch.float32) if stats else None,
        maximum=field(torch.float32),
        total=field(torch.float32),
        moment=field(torch.float32) if stats else None,
        squares=field(torch.float32) if variance else None,
        argmax=field(torch.int32) if argmax or stats else None,
        above=field(torch.int32) if stats else None,
    )
