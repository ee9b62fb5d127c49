"""`token_logprobs` and `token_stats` against formulas and the float64 reference."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fused_logprobs import Head, reference, token_logprobs, token_stats
from tests.op.support import DTYPES, check_head, check_logprobs, check_stats, draw, given_logits

WORKED_CASES = [
    ([1076, 1074.5], torch.float32, {}, 1.701413),
    ([60, 0], torch.float32, {"softcap": 30}, 28.920827),
    ([60, 0], torch.float32, {"scale": 1 / 16}, 3.773245),
    ([0, -20], torch.float16, {}, 20),
]


@pytest.mark.parametrize(("logits", "dtype", "options", "nll"), WORKED_CASES)
def test_worked_cases(backend, logits, dtype, options, nll):
    arguments = *given_logits([logits], dtype, **options), torch.tensor([1])
    assert -backend(token_logprobs, *arguments).item() == pytest.approx(nll, rel=2e-6)
    assert -reference.token_logprobs(*arguments).item() == pytest.approx(nll, rel=1e-6)


def test_equal_logits_give_the_log_of_the_vocabulary_size(backend):
    if backend.device == "cpu" and backend.name == "triton":
        width, nll = 4096, 8.317766
    else:
        width, nll = 262144, 12.476649
    arguments = *given_logits(torch.full((1, width), 3.3)), torch.tensor([width - 1])
    stats = backend(token_stats, *arguments)
    assert (-stats.logprob.item(), stats.entropy.item()) == pytest.approx((nll, nll), rel=1e-6)
    assert (stats.argmax.item(), stats.rank.item()) == (0, 0)
    assert -backend(token_logprobs, *arguments).item() == pytest.approx(nll, rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"bias": True, "scale": 0.7, "softcap": 5.0}], ids=["plain", "bias-scale-softcap"]
)
def test_every_dtype_is_within_the_bound(backend, dtype, options):
    hidden, head, targets = draw(150, dtype=dtype, **options)
    targets[[1, 149]] = -100
    check_head(backend, hidden, head, targets)


@pytest.mark.parametrize(("rows", "width", "size"), [(1, 1, 8), (3, 5, 1), (64, 256, 128), (65, 257, 37)])
def test_sizes_at_the_edges_of_tiles(backend, rows, width, size):
    check_head(backend, *draw(rows, width, size, torch.bfloat16))


def test_rows_that_pass_through_the_vocabulary_in_groups(backend, monkeypatch):
    from fused_logprobs.gpu import grid

    monkeypatch.setattr(grid, "HIDDEN_BYTES_IN_L2", 32 * 1024)
    monkeypatch.setattr("fused_logprobs.gpu.plan.plan_grid", grid.plan_grid.__wrapped__)
    check_logprobs(backend, *draw(300, dtype=torch.float16))


@pytest.mark.parametrize("offset", [0, -3e4])
def test_the_variance_keeps_its_digits_from_flat_to_peaked_at_any_offset(backend, offset):
    """One logit lies `gap` above the others, late in the vocabulary, so that the running sums have to move."""
    gaps, width = torch.tensor([0, 2**-6, 1, 4, 8, 16, 32, 64]).double(), 4100
    logits = torch.full((8, width), float(offset))
    logits[:, 3900] += gaps
    arguments = *given_logits(logits), torch.zeros(8, dtype=torch.int64)
    odds = (width - 1) * (-gaps).exp()
    expected = (gaps**2 * odds / (1 + odds) ** 2).tolist()
    found = backend(token_stats, *arguments, variance=True)
    assert found.variance.tolist() == pytest.approx(expected, rel=5e-5, abs=0)
    assert reference.token_stats(*arguments, variance=True).variance.tolist() == pytest.approx(
        expected, rel=1e-9, abs=1e-27
    )
    for field, without in zip(found, backend(token_stats, *arguments), strict=False):
        torch.testing.assert_close(field, without)


def test_no_rows_give_empty_results(backend):
    hidden, head, targets = draw(0)
    assert backend(token_logprobs, hidden, head, targets).shape == (0,)
    stats = backend(token_stats, hidden, head, targets)
    assert [(field.shape, field.is_floating_point()) for field in stats] == [
        ((0,), floats) for floats in (True, True, False, False)
    ]


def test_leading_dimensions_are_kept_and_a_weight_stands_for_its_head(backend):
    hidden, head, targets = draw(24)
    hidden, targets = hidden.view(2, 3, 4, -1)[:, :, :-1], targets.view(2, 3, 4)[:, :, 1:].int()
    found = backend(token_logprobs, hidden, head.weight, targets)
    expected = reference.token_logprobs(hidden, head, targets).float()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def spaced(tensor):
    """The same values, with a NaN after each."""
    return torch.stack([tensor, torch.full_like(tensor, math.nan)], -1)[..., 0]


def padded(matrix, before, after):
    return torch.nn.functional.pad(matrix, (before, after), value=math.nan)[:, before:-after]


LAYOUTS = {
    "transposed": lambda matrix: matrix.T.contiguous().T,
    "spaced": spaced,
    "padded-rows": lambda matrix: padded(matrix, 8, 8),
    "misaligned": lambda matrix: padded(matrix, 1, 7),
    "expanded": lambda matrix: matrix[:1].expand_as(matrix),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_are_read_where_they_lie(backend, layout):
    hidden, head, targets = draw(20, 300, dtype=torch.bfloat16, bias=True)
    head = Head(LAYOUTS[layout](head.weight), spaced(head.bias))
    hidden, targets = LAYOUTS[layout](hidden), targets.repeat_interleave(2)[::2]
    check_stats(backend, hidden, head, targets)
    check_logprobs(backend, hidden, Head(head.weight), targets)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.float16, torch.bfloat16)], ids=str
)
def test_mixed_dtypes_promote(backend, dtypes):
    hidden, head, targets = draw(bias=True)
    check_logprobs(backend, hidden.to(dtypes[0]), replace(head, weight=head.weight.to(dtypes[1])), targets)


def test_autocast_and_reduced_matmul_precision_are_ignored(backend):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(backend.device, torch.bfloat16):
            check_logprobs(backend, *draw())
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["all-negative", "huge", "peaked"])
def test_extreme_logits(backend, dtype, kind):
    hidden, head, targets = draw(20, dtype=dtype, spread={"all-negative": 4, "huge": 3e4, "peaked": 40}[kind])
    if kind == "all-negative":
        hidden[:, 0], head.weight[:, 0] = 10, -100
    check_head(backend, hidden, head, targets)


def test_losses_on_both_sides_of_where_an_exponential_overflows(backend):
    losses = [1.0, 60.0, 69.0, 70.0, 88.0, 89.0, 104.0, 5000.0]
    hidden, head = given_logits([[loss - 7, -7] for loss in losses])
    found = backend(token_logprobs, hidden, head, torch.ones(8, dtype=torch.int64))
    assert (-found).tolist() == pytest.approx(
        [loss + math.log1p(math.exp(-loss)) for loss in losses], rel=1e-6
    )


def test_logits_near_the_top_of_float32_stay_exact(backend):
    hidden, head = given_logits([[1e30, 1e30, -1e30]], scale=0.7)
    stats = backend(token_stats, hidden, head, torch.tensor([1]), variance=True)
    assert stats.variance.item() == 0
    assert (-stats.logprob.item(), stats.entropy.item()) == pytest.approx((math.log(2), math.log(2)))
    assert -backend(token_logprobs, hidden, head, torch.tensor([1])).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("options", [{"scale": -2.0}, {"softcap": 1e5}, {"softcap": 0.5}], ids=str)
def test_unusual_scales_and_softcaps(backend, options):
    check_head(backend, *draw(20, **options))


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_bias_of_minus_infinity_rules_tokens_out(backend, softcap):
    hidden, head, targets = draw(20, bias=True, softcap=softcap)
    # Whole tiles and splits, and single tokens.
    head.bias[:520] = head.bias[601::7] = -math.inf
    targets[:10] = 600
    check_head(backend, hidden, head, targets)


def test_ties_go_to_the_lowest_index_and_do_not_raise_the_rank(backend):
    logits = torch.zeros(3, 1100)
    logits[:, [1099, 700, 301, 300]] = 5
    logits[:, [0, 500, 900]] = 2
    stats = backend(token_stats, *given_logits(logits), torch.tensor([700, 500, 1]))
    assert stats.argmax.tolist() == [300, 300, 300]
    assert stats.rank.tolist() == [0, 4, 7]


def test_any_ignore_index_gives_zeros(backend):
    hidden, head, targets = draw(20)
    targets[:5] = 7
    found = backend(token_stats, hidden, head, targets, ignore_index=7)
    expected = reference.token_stats(hidden, head, targets, ignore_index=7)
    for field, expected_field in zip(found, expected, strict=True):
        assert not field[:5].any()
        torch.testing.assert_close(field, expected_field.to(field.dtype), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_nan_in_a_hidden_state_comes_out_in_that_row_alone(backend, dtype, softcap):
    hidden, head, targets = draw(20, dtype=dtype, softcap=softcap)
    hidden[[3, 4], 70] = math.nan
    targets[4] = -100
    stats = backend(token_stats, hidden, head, targets, variance=True)
    for field in backend(token_logprobs, hidden, head, targets), stats.logprob, stats.entropy, stats.variance:
        assert field.isnan().nonzero().tolist() == [[3]]
    assert stats.rank[3] == -1
    assert 0 <= stats.argmax[3] < head.vocab_size


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_broken_logit_spoils_every_row(backend, value):
    hidden, head, targets = draw(20, bias=True)
    head.bias[333] = value
    assert backend(token_logprobs, hidden, head, targets).isnan().all()
    hidden[:, 0], head.weight[333, 0] = 1, value
    assert backend(token_logprobs, hidden, head.weight, targets).isnan().all()


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.integers(1, 140),
    width=st.integers(1, 900),
    size=st.sampled_from([8, 37, 136]),
    dtype=st.sampled_from(DTYPES),
    bias=st.booleans(),
    softcap=st.sampled_from([None, 30.0]),
    spread=st.floats(0.01, 100),
    seed=st.integers(0, 2**31),
)
def test_any_head_is_within_the_bound(backend, rows, width, size, dtype, bias, softcap, spread, seed):
    check_stats(
        backend, *draw(rows, width, size, dtype, bias=bias, softcap=softcap, spread=spread, seed=seed)
    )
