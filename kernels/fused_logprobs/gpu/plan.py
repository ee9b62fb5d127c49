"""Launch plans: which kernels run, on what grid, with what arguments.

A plan depends on the inputs' shapes and layout and on a `Card`, never on their values or on a driver. A real
launch, the interpreter and the compile checks all follow the same one. Targets are contiguous and not empty.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fused_logprobs.gpu import merge, scan, stored
from fused_logprobs.gpu.arguments import Partials, empty_partials, head_operands, tile_arguments, tma_aligned
from fused_logprobs.gpu.cards import Card
from fused_logprobs.gpu.grid import MAX_SPLITS, Grid, ceil_div, plan_grid
from fused_logprobs.gpu.tiles import Kernel, Problem, Tile, choose_tile
from fused_logprobs.head import Head
from fused_logprobs.results import TokenStatsWithVariance

# What one split stores for one row.
PARTIAL_BYTES = {"logprobs": 8, "stats": 20, "divergence": 28}
STORED_COLUMNS = 4096

TileChoice = Callable[[Card, Problem], Tile]


@dataclass(frozen=True)
class Launch:
    """One call of one kernel."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    warps: int
    stages: int = 3
    registers: int | None = None

    @property
    def options(self) -> dict[str, int]:
        cap = {"maxnreg": self.registers} if self.registers else {}
        # A fused multiply-add would round a scaled logit one way for the maximum and another for the sum.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False, **cap}


@dataclass(frozen=True)
class Plan:
    """The launches of one call of the op."""

    launches: list[Launch]
    results: list[Tensor]
    """Filled once the launches have run, in order."""


@dataclass(frozen=True)
class Layout:
    """What all the launches of one scan share."""

    tile: Tile
    grid: Grid
    upcast: bool


def plan_logprobs(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    ignore_index: int,
    card: Card,
    choose: TileChoice = choose_tile,
) -> Plan:
    layout = _layout("logprobs", [hidden], [head], card, choose)
    partials = empty_partials(targets, layout.grid.splits)
    logprob = torch.empty_like(targets, dtype=torch.float32)
    launches = [
        _scan_head(hidden, head, targets, partials, layout),
        _merge_head(partials, targets, ignore_index, head.vocab_size, logprob),
    ]
    return Plan(launches, [logprob])


def plan_stats(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    ignore_index: int,
    card: Card,
    choose: TileChoice = choose_tile,
    variance: bool = False,
) -> Plan:
    layout = _layout("stats", [hidden], [head], card, choose)
    partials = empty_partials(targets, layout.grid.splits, stats=True, variance=variance)
    results = _empty_results(targets, floats=2, integers=2)
    if variance:
        results.append(torch.empty_like(results[0]))
    square = Tile(64, 64, min(64, layout.tile.depth), warps=4, stages=3, tf32x3=layout.tile.tf32x3)
    arguments = (
        *head_operands(hidden, head, square, layout.upcast),
        targets,
        partials.threshold,
        len(targets),
    )
    launches = [
        _tiled(scan.find_thresholds, ceil_div(len(targets), square.rows), arguments, square),
        _scan_head(hidden, head, targets, partials, layout),
        _merge_head(partials, targets, ignore_index, head.vocab_size, *results),
    ]
    return Plan(launches, results)


def plan_divergence(
    base_hidden: Tensor,
    base_head: Head,
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    ignore_index: int,
    card: Card,
    choose: TileChoice = choose_tile,
) -> Plan:
    shared = min(base_head.vocab_size, head.vocab_size)
    layout = _layout("divergence", [base_hidden, hidden], [base_head, head], card, choose)
    splits = layout.grid.splits
    results = kl, base_logprob, logprob, base_argmax, argmax = _empty_results(targets, floats=3, integers=2)
    operands: list[Any] = []
    finishing, both_partials = [], []
    for states, own, own_logprob, own_argmax in (
        (base_hidden, base_head, base_logprob, base_argmax),
        (hidden, head, logprob, argmax),
    ):
        partials = empty_partials(targets, splits + (own.vocab_size > shared), argmax=True)
        both_partials.append(partials)
        operands += [*head_operands(states, own.columns(0, shared), layout.tile, layout.upcast), partials]
        if own.vocab_size > shared:
            finishing.append(_scan_padding(states, own, targets, partials, layout, shared))
        finishing.append(_merge_head(partials, targets, ignore_index, shared, own_logprob, argmax=own_argmax))

    gaps = torch.empty_like(both_partials[0].total)
    arguments = (*operands, targets, gaps, *_grid_arguments(targets, layout.grid))
    launches = [
        _tiled(scan.scan_two_heads, layout.grid.programs, arguments, layout.tile),
        _merge(merge.merge_divergence, (*both_partials, gaps, targets, kl, ignore_index), targets, splits),
    ]
    return Plan(launches + finishing, results)


def plan_logits(logits: Tensor, targets: Tensor, ignore_index: int) -> Plan:
    """The plan for stored (batch, time, V) logits. One tile serves every card."""
    logprob = torch.empty_like(targets, dtype=torch.float32)
    arguments = (logits, logits.stride(), targets, logprob, ignore_index, *logits.shape[1:], STORED_COLUMNS)
    return Plan([Launch(stored.score_logits, len(targets), arguments, warps=4)], [logprob])


def _layout(
    kernel: Kernel, states: list[Tensor], heads: list[Head], card: Card, choose: TileChoice
) -> Layout:
    matrices = states + [head.weight for head in heads]
    dtype = functools.reduce(torch.promote_types, (matrix.dtype for matrix in matrices))
    rows, hidden_size = len(states[0]), max(head.hidden_size for head in heads)
    plain = all(head.bias is None and not head.softcap for head in heads)
    tile = choose(card, Problem(kernel, dtype, rows, hidden_size, all(map(tma_aligned, matrices)), plain))
    columns = min(head.vocab_size for head in heads)
    hidden_bytes = sum(hidden.shape[1] * hidden.itemsize for hidden in states)
    grid = plan_grid(rows, columns, tile, card.processors, hidden_bytes, PARTIAL_BYTES[kernel])
    # The interpreter cannot multiply bfloat16.
    return Layout(tile, grid, upcast=dtype == torch.float32 or card.interpreted)


def _scan_head(
    hidden: Tensor, head: Head, targets: Tensor, partials: Partials, layout: Layout, first_column: int = 0
) -> Launch:
    operands = head_operands(hidden, head, layout.tile, layout.upcast, first_column)
    arguments = (*operands, targets, partials, *_grid_arguments(targets, layout.grid))
    return _tiled(scan.scan_head, layout.grid.programs, arguments, layout.tile)


def _scan_padding(
    hidden: Tensor, head: Head, targets: Tensor, partials: Partials, layout: Layout, first_column: int
) -> Launch:
    """Scan the columns that only the wider of two heads has, as its last split."""
    assert partials.argmax is not None
    last = partials._replace(
        maximum=partials.maximum[-1], total=partials.total[-1], argmax=partials.argmax[-1]
    )
    grid = replace(layout.grid, splits=1, split_columns=head.vocab_size - first_column)
    return _scan_head(hidden, head, targets, last, replace(layout, grid=grid), first_column)


def _merge_head(
    partials: Partials,
    targets: Tensor,
    ignore_index: int,
    width: int,
    logprob: Tensor,
    entropy: Any = None,
    argmax: Any = None,
    rank: Any = None,
    variance: Any = None,
) -> Launch:
    results = TokenStatsWithVariance(logprob, entropy, argmax, rank, variance)
    arguments = (partials, targets, results, ignore_index, width)
    return _merge(merge.merge_head, arguments, targets, len(partials.total))


def _merge(kernel: Any, arguments: tuple[Any, ...], targets: Tensor, splits: int) -> Launch:
    assert splits <= MAX_SPLITS
    programs = ceil_div(len(targets), merge.ROWS.value)
    return Launch(kernel, programs, (*arguments, len(targets), splits), warps=8)


def _tiled(kernel: Any, programs: int, arguments: tuple[Any, ...], tile: Tile) -> Launch:
    return Launch(
        kernel, programs, (*arguments, tile_arguments(tile)), tile.warps, tile.stages, tile.registers
    )


def _grid_arguments(targets: Tensor, grid: Grid) -> tuple[int, int, int, int]:
    return len(targets), grid.splits, grid.split_columns, grid.group_blocks


def _empty_results(targets: Tensor, floats: int, integers: int) -> list[Tensor]:
    dtypes = floats * [torch.float32] + integers * [torch.int64]
    return [torch.empty_like(targets, dtype=dtype) for dtype in dtypes]
