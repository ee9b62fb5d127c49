"""A whole job on a CPU, beside as many multiplications at the best rate that either library reaches."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

from benchmarks.suites.jobs import WholeJob, prepare, scoring
from benchmarks.suites.lower_bounds import require_onednn
from benchmarks.suites.models import SMOLLM2, TINY_MODEL
from benchmarks.support import names
from benchmarks.support.harness import Bench
from benchmarks.support.rows import Entry
from fused_logprobs.chunked import onednn
from fused_logprobs.chunked.heap import keep_freed_memory

# Large enough for full speed, and small enough to stay in the cache.
SIDE = 1024


@pytest.mark.parametrize("contender", [names.BARE_MATMUL, names.ONEDNN_MATMUL, names.SCORER])
@pytest.mark.sized(
    "job", tiny=[WholeJob(TINY_MODEL, (128,), 64, 32)], cpu=[WholeJob(SMOLLM2, (4096,), 2048, 1024)], gpu=[]
)
def test_matmul_bound(bench: Bench, job: WholeJob, contender: str) -> None:
    prepared = prepare(job, torch.device("cpu"))
    multiplications = _multiplications(prepared.loaded.model, job)
    entry = Entry(names.MATMUL_BOUND, str(job), contender, names.ONEDNN_MATMUL, flops=2 * multiplications)
    if contender == names.SCORER:
        bench(entry, scoring(prepared), prepared.check, whole_job=True)
        return

    def check(products: Tensor) -> None:
        assert (products == SIDE / 4).all()

    count = max(round(multiplications / SIDE**3), 1)
    bench(entry, _matmuls(count, by_onednn=contender == names.ONEDNN_MATMUL), check, whole_job=True)


def _multiplications(model: Any, job: WholeJob) -> int:
    """In the layers, in causal attention, and in the head, which gets only the scored tokens."""
    config, inputs = model.config, job.window - 1
    windows = 1 + (job.lengths[0] - job.window) // job.stride
    layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * inputs
    return windows * inputs * (layers + attention) + (job.lengths[0] - 1) * model.lm_head.weight.numel()


def _matmuls(count: int, by_onednn: bool) -> Callable[[], Tensor]:
    operand = torch.full((SIDE, SIDE), 0.5)

    def call() -> Tensor:
        keep_freed_memory()
        if by_onednn:
            require_onednn()
        weight = onednn.packed(operand, SIDE) if by_onednn else operand
        for _ in range(count):
            products = (onednn.linear if by_onednn else torch.mm)(operand, weight)
        return products

    return call
