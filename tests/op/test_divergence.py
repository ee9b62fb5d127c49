import math
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fused_logprobs import token_divergence
from tests.op.support import DTYPES, check_divergence, draw, given_logits


def test_the_worked_case(backend):
    base, other = given_logits([[0.0, 0.0]]), given_logits([[math.log(0.9), math.log(0.1)]])
    found, expected = check_divergence(backend, *base, *other, torch.tensor([1]))
    assert (found.kl.item(), expected.kl.item()) == pytest.approx((0.510826, 0.510826), abs=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_heads_of_different_hidden_sizes_are_within_the_bound(backend, dtype):
    *base, targets = draw(140, 400, dtype=dtype)
    other = draw(140, 400, 40, dtype, seed=1, bias=True, scale=0.5, softcap=6.0)[:2]
    targets[5] = -100
    check_divergence(backend, *base, *other, targets)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_heads_of_one_hidden_size_are_within_the_bound(backend, dtype):
    """On Hopper they share a loop. Each program has several tiles, and each tile several steps."""
    *base, targets = draw(140, 400, dtype=dtype)
    other = draw(140, 400, dtype=dtype, seed=1, bias=True, scale=0.5, softcap=6.0)[:2]
    check_divergence(backend, *base, *other, targets)


@pytest.mark.parametrize("widths", [(300, 333), (600, 300)], ids=str)
def test_kl_renormalizes_over_shared_columns_and_logprobs_do_not(backend, widths):
    base, other = (draw(20, width, dtype=torch.bfloat16, seed=width, bias=True)[:2] for width in widths)
    found, _ = check_divergence(backend, *base, *other, torch.arange(280, 300))
    assert max(found.base_argmax.max(), found.argmax.max()) >= 300


def test_heads_of_different_dtypes(backend):
    hidden, head, targets = draw(20, 300)
    check_divergence(
        backend, hidden, head, hidden.bfloat16(), replace(head, weight=head.weight.bfloat16()), targets
    )


def test_a_small_divergence_keeps_its_digits(backend):
    hidden, head, targets = draw(60, 2000, spread=3)
    noise = draw(60, 2000, spread=0.05, seed=1)[1].weight
    found, expected = check_divergence(
        backend, hidden, head, hidden, replace(head, weight=head.weight + noise), targets
    )
    assert 5e-4 < expected.kl.mean() < 2e-3
    assert found.kl.mean().item() == pytest.approx(expected.kl.mean().item(), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_head_does_not_diverge_from_itself(backend, dtype):
    hidden, head, targets = draw(20, dtype=dtype, spread=20, scale=0.7)
    found = backend(token_divergence, hidden, head, hidden, head, targets)
    assert 0 <= found.kl.min() <= found.kl.max() < 1e-6
    assert torch.equal(found.base_argmax, found.argmax)
    assert torch.equal(found.base_logprob, found.logprob)


@pytest.mark.parametrize(("ruled_out_by", "finite"), [([0], True), ([0, 1], True), ([1], False)], ids=str)
def test_kl_is_infinite_only_if_the_other_alone_rules_a_token_out(backend, ruled_out_by, finite):
    sides = [draw(20, 400, bias=True, seed=seed)[:2] for seed in (0, 1)]
    for side in ruled_out_by:
        sides[side][1].bias[:270] = -math.inf
    found, _ = check_divergence(backend, *sides[0], *sides[1], torch.arange(260, 280))
    assert (found.kl.isfinite() == finite).all()


@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_on_either_side_comes_out_as_nan(backend, side):
    sides = [draw(20, 300, seed=seed)[:2] for seed in (0, 1)]
    sides[side][0][7, 0] = math.nan
    found = backend(token_divergence, *sides[0], *sides[1], torch.arange(20))
    assert found.kl.isnan().nonzero().tolist() == [[7]]
    assert (found.base_logprob[7].isnan(), found.logprob[7].isnan()) == (side == 0, side == 1)


def test_no_rows_give_empty_results(backend):
    hidden, head, targets = draw(0)
    assert [field.shape for field in backend(token_divergence, hidden, head, hidden, head, targets)] == 5 * [
        (0,)
    ]


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.integers(1, 70),
    widths=st.tuples(st.integers(1, 400), st.integers(1, 400)),
    dtype=st.sampled_from(DTYPES),
    spread=st.floats(0.01, 100),
    seed=st.integers(0, 2**30),
)
def test_any_two_heads_are_within_the_bound(backend, rows, widths, dtype, spread, seed):
    *base, targets = draw(rows, widths[0], 24, dtype, spread=spread, seed=seed)
    other = draw(rows, widths[1], 72, dtype, spread=spread, seed=seed + 1)[:2]
    check_divergence(backend, *base, *other, targets % min(widths))
