"""`token_divergence` beside its two matmuls and the plain formula."""

import functools

import pytest
import torch
from torch import Tensor

from benchmarks.suites.lower_bounds import MATMULS
from benchmarks.suites.peers import compiled, plain_kl
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.heads import (
    GEMMA_3,
    GPT2,
    SHAPES,
    TINY,
    HeadCase,
    Inputs,
    benchmark_dtype,
    draw_inputs,
)
from benchmarks.support.rows import Entry
from fused_logprobs import token_divergence

PEERS = {names.EAGER: functools.partial, "torch.compile": compiled}


@pytest.mark.sized(
    "contender",
    tiny=[*MATMULS, names.DIVERGENCE, names.TORCH_DIVERGENCE, names.EAGER],
    cpu=[*MATMULS, names.DIVERGENCE, *PEERS],
    gpu=[names.BARE_MATMUL, names.DIVERGENCE, names.TORCH_DIVERGENCE, *PEERS],
)
@pytest.mark.sized(
    "case",
    tiny=[HeadCase(TINY, 16)],
    cpu=[HeadCase(GPT2, 1024)],
    gpu=[HeadCase(shape, 8192) for shape in SHAPES],
)
def test_divergence(bench: Bench, device: torch.device, case: HeadCase, contender: str) -> None:
    base = draw_inputs(case, device, benchmark_dtype(device))
    other, entry = base.perturbed, describe(case, contender, base)
    if contender in MATMULS:
        first, second = MATMULS[contender](base), MATMULS[contender](other)
        bench(
            entry,
            lambda: (first.call(), second.call()),
            lambda both: (first.check(both[0]), second.check(both[1])),
        )
    elif contender in PEERS:
        call = PEERS[contender](plain_kl, base.hidden, base.head, other.hidden, other.head)
        bench(entry, call, lambda found: base.check_kl(found, exact=False))
    else:
        backend = "torch" if contender == names.TORCH_DIVERGENCE else "auto"
        bench(entry, lambda: own_kl(base, other, backend), lambda found: base.check_kl(found, exact=True))


@pytest.mark.sized("case", tiny=[HeadCase(TINY, 32)], cpu=[HeadCase(GEMMA_3, 8192)], gpu=[])
def test_memory(bench: Bench, device: torch.device, case: HeadCase) -> None:
    """The memory target's case. A GPU has it above, but on a CPU the peers would take many minutes."""
    base = draw_inputs(case, device, benchmark_dtype(device))
    call = functools.partial(own_kl, base, base.perturbed)
    bench(
        describe(case, names.DIVERGENCE, base),
        call,
        lambda found: base.check_kl(found, exact=True),
        once=True,
    )


def describe(case: HeadCase, contender: str, inputs: Inputs) -> Entry:
    facts = case.facts(inputs.hidden.dtype)
    return Entry(names.DIVERGENCE_SUITE, str(case), contender, flops=2 * case.flops, facts=facts)


def own_kl(base: Inputs, other: Inputs, backend: str = "auto") -> Tensor:
    return token_divergence(
        base.hidden, base.head, other.hidden, other.head, base.targets, backend=backend
    ).kl
