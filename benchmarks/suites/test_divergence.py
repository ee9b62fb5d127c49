"""`token_divergence` beside its two products and the plain formula."""

import functools

import pytest
import torch
from torch import Tensor

from benchmarks.suites import floors
from benchmarks.suites.peers import compiled, plain_kl
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.heads import (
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

FLOORS = {
    names.BARE_PRODUCTS: floors.bare_product,
    names.BLOCKED_PRODUCTS: floors.blocked_products,
    names.ONEDNN_BLOCKED_PRODUCTS: floors.onednn_blocked_products,
}
PEERS = {names.EAGER: functools.partial, "torch.compile": compiled}


@pytest.mark.sized(
    "contender",
    tiny=[*FLOORS, names.DIVERGENCE, names.TORCH_DIVERGENCE, names.EAGER],
    cpu=[*FLOORS, names.DIVERGENCE, *PEERS],
    gpu=[names.BARE_PRODUCTS, names.DIVERGENCE, names.TORCH_DIVERGENCE, *PEERS],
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
    if contender in FLOORS:
        first, second = FLOORS[contender](base), FLOORS[contender](other)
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


def describe(case: HeadCase, contender: str, inputs: Inputs) -> Entry:
    facts = case.facts(inputs.hidden.dtype)
    return Entry(names.DIVERGENCE_SUITE, str(case), contender, flops=2 * case.flops, facts=facts)


def own_kl(base: Inputs, other: Inputs, backend: str = "auto") -> Tensor:
    return token_divergence(
        base.hidden, base.head, other.hidden, other.head, base.targets, backend=backend
    ).kl
