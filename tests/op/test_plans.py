"""Launch plans for real sizes, made from tensors that hold no data."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fused_logprobs import Head
from fused_logprobs.gpu.cards import KNOWN_CARDS
from fused_logprobs.gpu.grid import MAX_SPLITS, plan_grid
from fused_logprobs.gpu.tiles import Tile

plan = pytest.importorskip("fused_logprobs.gpu.plan")
H100 = KNOWN_CARDS["H100"]


def operands(rows, size, width):
    hidden, weight = (
        torch.empty(count, size, dtype=torch.bfloat16, device="meta") for count in (rows, width)
    )
    return hidden, Head(weight), torch.empty(rows, dtype=torch.int64, device="meta")


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


@given(
    rows=st.integers(1, 2**21),
    columns=st.integers(1, 2**20),
    tile_columns=st.sampled_from([64, 128, 256]),
    processors=st.integers(1, 304),
    hidden_bytes=st.integers(2, 2**16),
)
def test_the_grid_covers_every_logit_with_no_empty_split(
    rows, columns, tile_columns, processors, hidden_bytes
):
    grid = plan_grid(rows, columns, Tile(128, tile_columns, 64, 8, 3), processors, hidden_bytes, 20)
    assert (grid.row_blocks - 1) * 128 < rows <= grid.row_blocks * 128
    assert (grid.splits - 1) * grid.split_columns < columns <= grid.splits * grid.split_columns
    assert grid.split_columns % tile_columns == 0
    assert grid.splits < MAX_SPLITS
    assert 1 <= grid.group_blocks <= grid.row_blocks


@pytest.mark.parametrize("width", [50257, 128256, 262144])
@pytest.mark.parametrize("rows", [1, 64, 1024, 8192])
def test_an_h100_is_kept_nine_tenths_busy(rows, width):
    programs = plan.plan_logprobs(*operands(rows, 768, width), -100, H100).launches[0].programs
    waves = -(-programs // H100.processors)
    assert programs >= 0.9 * waves * H100.processors


@pytest.mark.parametrize("rows", [8192, 65536])
@pytest.mark.parametrize("kernel", ["logprobs", "stats", "divergence"])
def test_a_plan_allocates_under_32_mib(kernel, rows):
    hidden, head, targets = operands(rows, 640, 262144)
    sides = (hidden, head) * (2 if kernel == "divergence" else 1)
    planned = getattr(plan, f"plan_{kernel}")(*sides, targets, -100, H100)
    made = {id(tensor): tensor.nbytes for tensor in tensors_in([each.arguments for each in planned.launches])}
    for given_tensor in hidden, head.weight, targets:
        made.pop(id(given_tensor), None)
    assert 4 * rows < sum(made.values()) <= 32 * 2**20


@pytest.mark.parametrize(
    ("card", "size", "tma"), [("H100", 768, True), ("H100", 770, False), ("A100", 768, False)]
)
def test_tma_serves_aligned_rows_on_hopper_and_the_weight_is_never_copied(card, size, tma):
    hidden, head, targets = operands(1024, size, 50257)
    weight = plan.plan_logprobs(hidden, head, targets, -100, KNOWN_CARDS[card]).launches[0].arguments[1]
    assert (weight.base if tma else weight) is head.weight
