"""What only the PyTorch path on a CPU does."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

from fused_logprobs import token_logprobs, token_stats
from fused_logprobs.chunked import autotuning, blocks, functions, onednn
from tests.op.support import DTYPES, Backend, check_divergence, check_head, check_logprobs, draw

CPU = Backend("torch", "cpu")
needs_onednn = pytest.mark.skipif(not onednn.is_enabled(), reason="needs oneDNN")


def favour_onednn(patch, favoured=True):
    patch.setattr(onednn, "LEAST_MULTIPLICATIONS", 1)
    patch.setattr(onednn, "LEAST_ROWS", 1)
    patch.setattr(autotuning.Autotuner, "rival_wins", lambda _: favoured)


@given(
    rows=st.integers(1, 40),
    width=st.integers(1, 2300),
    size=st.integers(1, 80),
    dtype=st.sampled_from(DTYPES),
    scale=st.sampled_from([1.0, 0.0, -3.0, 1 / 16]),
    spread=st.sampled_from([0.01, 1, 10, 30, 1000, 30000]),
    seed=st.integers(0, 2**31),
    with_onednn=st.booleans(),
)
def test_any_plain_head_is_within_the_bound(rows, width, size, dtype, scale, spread, seed, with_onednn):
    spread = min(spread, 1000) if dtype == torch.float16 else spread
    with pytest.MonkeyPatch.context() as patch:
        favour_onednn(patch, with_onednn)
        check_logprobs(CPU, *draw(rows, width, size, dtype, scale=scale, spread=spread, seed=seed))


def test_only_a_wildly_unlikely_target_is_scored_twice(monkeypatch):
    hidden, head, targets = draw()
    # All far below 0, as GPT-2's logits are.
    hidden[:, 0], head.weight[:, 0] = 10, -10
    hidden[1] *= 100
    targets[2] = -100
    second_pass, seen = functions._running_logprobs, []

    def record(hidden, head, targets):
        seen.extend(targets.tolist())
        return second_pass(hidden, head, targets)

    monkeypatch.setattr(functions, "_running_logprobs", record)
    check_logprobs(CPU, hidden, head, targets)
    assert seen == [targets[1]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_cpu_without_onednn(monkeypatch, dtype):
    favour_onednn(monkeypatch)
    monkeypatch.delattr(onednn, "linear")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    hidden, head, targets = draw(dtype=dtype)
    check_head(CPU, hidden, head, targets)
    check_divergence(CPU, hidden, head, *draw(dtype=dtype, seed=1))


@needs_onednn
@pytest.mark.parametrize("function", [token_logprobs, token_stats])
def test_onednn_meets_few_shapes_since_it_keeps_memory_for_each(monkeypatch, function):
    favour_onednn(monkeypatch)
    hidden, head, targets = draw(64, 100)
    with profile(record_shapes=True) as profiler:
        for rows in range(1, 65):
            function(hidden[:rows], head, targets[:rows])
    shapes = {str(it.input_shapes) for it in profiler.events() if it.name == "mkldnn::_linear_pointwise"}
    assert len(shapes) == 2


@pytest.fixture
def race(monkeypatch):
    """Makes a contest between two calls that take given times on a fake clock, in a process that has done no work."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(autotuning, "time", clock)
    monkeypatch.setattr(autotuning, "_work", 0)

    def taking(seconds):
        times = itertools.chain(seconds, itertools.repeat(seconds[-1]))
        return lambda: setattr(clock, "now", clock.now + next(times))

    return clock, lambda usual, rival: autotuning.Autotuner(lambda: (taking(usual), taking(rival)))


@pytest.mark.parametrize(
    ("usual", "rival", "rival_wins"),
    [
        pytest.param([2.2], [1], True, id="much faster"),
        pytest.param([1.15], [1], True, id="a little faster"),
        pytest.param([1.05], [1], False, id="level"),
        pytest.param([1], [1.5], False, id="slower"),
        pytest.param([2], [90, 1], True, id="slow to start"),
        pytest.param([1.3], [90, 2, 2, 2, 1, 2, 2, 1], True, id="paging in its first four, and disturbed"),
        pytest.param([2], [1, 1, 1, 9, 1, 9, 1, 9, 1], True, id="faster, and disturbed three times"),
        pytest.param([1, 1, 1, 9, 9, 9, 1], [1.5], False, id="slower, but the other is disturbed"),
    ],
)
def test_a_rival_is_chosen_only_if_it_is_clearly_faster_and_is_timed_once(race, usual, rival, rival_wins):
    clock, make = race
    choice = make(usual, rival)
    autotuning.expect_work(1024, autotuning.LEAST_WORK)
    assert choice.rival_wins() is rival_wins
    spent = clock.now
    assert (choice.rival_wins(), clock.now) == (rival_wins, spent)


@needs_onednn
def test_the_ops_sample_has_a_whole_block_for_every_round_of_the_closest_contest(monkeypatch):
    shapes, seconds = [], itertools.cycle([2, 1, 1, 2])

    def wins_every_other_round(call):
        shapes.append(call().shape)
        return next(seconds)

    monkeypatch.setattr(autotuning, "_seconds", wins_every_other_round)
    monkeypatch.setattr(autotuning, "_work", autotuning.LEAST_WORK)
    assert autotuning.Autotuner(blocks.IN_BLOCKS.candidates).rival_wins()
    assert shapes == [blocks.CPU_BLOCK] * 14


@needs_onednn
def test_the_op_times_nothing_until_its_calls_add_up_to_enough_work(race, monkeypatch):
    clock, make = race
    hidden, head, targets = draw(100, 700, 72)
    monkeypatch.setattr(blocks, "IN_BLOCKS", make([2], [1]))
    monkeypatch.setattr(onednn, "LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(autotuning, "LEAST_WORK", 2 * 100 * 700 * 72)

    def uses_onednn(rows):
        with profile() as profiler:
            token_logprobs(hidden[:rows], head, targets[:rows])
        return any(event.name == "mkldnn::_linear_pointwise" for event in profiler.events())

    # A few rows at a time never count.
    assert not any(map(uses_onednn, [100, 40, 40, 40]))
    assert clock.now == 0
    assert uses_onednn(100)


def test_deterministic_algorithms_leave_nothing_to_a_timing(race):
    clock, make = race
    autotuning.expect_work(1024, autotuning.LEAST_WORK)
    torch.use_deterministic_algorithms(True)
    try:
        assert (make([2], [1]).rival_wins(), clock.now) == (False, 0)
    finally:
        torch.use_deterministic_algorithms(False)
