"""`token_logprobs` and `token_stats` beside their floors and their peers."""

import functools
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

from benchmarks.suites import lower_bounds
from benchmarks.suites.peers import LOSS_PEERS
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.heads import (
    SHAPES,
    SMALL_SHAPES,
    TINY,
    HeadCase,
    Inputs,
    benchmark_dtype,
    draw_inputs,
)
from benchmarks.support.rows import Entry
from fused_logprobs import token_logprobs, token_stats

LOWER_BOUNDS = lower_bounds.MATMULS | {names.WEIGHT_READ: lower_bounds.weight_read}
OWN: dict[str, Callable[[Inputs], Tensor]] = {
    names.LOGPROBS: lambda inputs: token_logprobs(inputs.hidden, inputs.head, inputs.targets),
    names.STATS: lambda inputs: token_stats(inputs.hidden, inputs.head, inputs.targets).logprob,
    names.VARIANCE: lambda it: token_stats(it.hidden, it.head, it.targets, variance=True).variance,
}
# On a CPU this is the only backend, and so is in OWN already.
ON_GPU: dict[str, Callable[[Inputs], Tensor]] = {
    names.TORCH_LOGPROBS: lambda it: token_logprobs(it.hidden, it.head, it.targets, backend="torch")
}


@pytest.mark.sized(
    "contender",
    tiny=[*LOWER_BOUNDS, *OWN, *ON_GPU, *LOSS_PEERS],
    cpu=[*lower_bounds.MATMULS, *OWN, *LOSS_PEERS],
    gpu=[names.BARE_MATMUL, names.WEIGHT_READ, *OWN, *ON_GPU, *LOSS_PEERS],
)
@pytest.mark.sized(
    "case",
    tiny=[HeadCase(TINY, 16)],
    cpu=[HeadCase(shape, 1024) for shape in SMALL_SHAPES],
    # The most telling first, should time run out.
    gpu=[HeadCase(shape, rows) for rows in (8192, 64, 1024, 65536) for shape in SHAPES],
)
def test_op(bench: Bench, device: torch.device, case: HeadCase, contender: str) -> None:
    dtype = benchmark_dtype(device)
    inputs = draw_inputs(case, device, dtype)
    flops = None if contender == names.WEIGHT_READ else case.flops
    entry = Entry(names.OP, str(case), contender, flops=flops, facts=case.facts(dtype))
    if contender in LOWER_BOUNDS:
        floor = LOWER_BOUNDS[contender](inputs)
        bench(entry, floor.call, floor.check)
    elif contender == names.VARIANCE:
        bench(entry, lambda: OWN[contender](inputs), inputs.check_variance)
    elif own := (OWN | ON_GPU).get(contender):
        bench(entry, lambda: own(inputs), lambda found: inputs.check_logprobs(found, exact=True))
    else:
        prepared = functools.cache(lambda: LOSS_PEERS[contender](inputs))
        bench(entry, lambda: prepared()(), lambda losses: inputs.check_logprobs(-losses, exact=False))
