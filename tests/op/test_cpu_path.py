"""What only the PyTorch path on a CPU does."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

from fused_logprobs import token_logprobs, token_stats
from fused_logprobs.chunked import functions, onednn
from tests.op.support import DTYPES, Backend, check_divergence, check_head, check_logprobs, draw

CPU = Backend("torch", "cpu")


@given(
    rows=st.integers(1, 40),
    width=st.integers(1, 1700),
    size=st.integers(1, 80),
    dtype=st.sampled_from(DTYPES),
    scale=st.sampled_from([1.0, 0.0, -3.0, 1 / 16]),
    spread=st.sampled_from([0.01, 1, 10, 30, 1000, 30000]),
    seed=st.integers(0, 2**31),
)
def test_any_plain_head_is_within_the_bound(rows, width, size, dtype, scale, spread, seed):
    spread = min(spread, 1000) if dtype == torch.float16 else spread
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
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    hidden, head, targets = draw(dtype=dtype)
    check_head(CPU, hidden, head, targets)
    check_divergence(CPU, hidden, head, *draw(dtype=dtype, seed=1))


@pytest.mark.skipif(not onednn.is_enabled(), reason="needs oneDNN")
@pytest.mark.parametrize("function", [token_logprobs, token_stats])
def test_onednn_meets_few_shapes_since_it_keeps_memory_for_each(function):
    hidden, head, targets = draw(64, 100)
    with profile(record_shapes=True) as profiler:
        for rows in range(1, 65):
            function(hidden[:rows], head, targets[:rows])
    shapes = {str(it.input_shapes) for it in profiler.events() if it.name == "mkldnn::_linear_pointwise"}
    assert len(shapes) == 2
