"""Peak memory on a CPU, from the allocator's own record."""

import torch

from benchmarks.support.measuring import peak_extra_bytes
from fused_logprobs import logit_logprobs, token_divergence, token_logprobs, token_stats

MIB = 2**20
CPU = torch.device("cpu")


def operands(rows, size, width, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.rand(count, size, generator=generator).to(dtype) for count in (rows, width))
    return hidden, weight, torch.randint(width, (rows,), generator=generator)


def test_the_measure_sees_stored_logits():
    hidden, weight, _ = operands(512, 8, 16384)
    assert peak_extra_bytes(lambda: (hidden @ weight.T).sum(), CPU) >= 32 * MIB


def test_8_gib_of_logits_need_under_64_mib():
    hidden, weight, targets = operands(8192, 256, 262144)
    assert peak_extra_bytes(lambda: token_logprobs(hidden, weight, targets), CPU) <= 64 * MIB


def test_16_gib_of_two_heads_logits_need_under_64_mib():
    # Memory hardly depends on the hidden size, and time does.
    hidden, weight, targets = operands(8192, 8, 262144)
    assert (
        peak_extra_bytes(lambda: token_divergence(hidden, weight, hidden, weight, targets), CPU) <= 64 * MIB
    )


def test_stats_and_divergence_store_no_logits_and_no_float32_weight():
    # Either would take 128 MiB or more.
    hidden, weight, targets = operands(256, 256, 131072, torch.bfloat16)
    assert peak_extra_bytes(lambda: token_stats(hidden, weight, targets), CPU) <= 16 * MIB
    assert peak_extra_bytes(lambda: token_stats(hidden, weight, targets, variance=True), CPU) <= 20 * MIB
    assert (
        peak_extra_bytes(lambda: token_divergence(hidden, weight, hidden, weight, targets), CPU) <= 16 * MIB
    )


def test_stored_logits_are_not_copied():
    logits, targets = torch.ones(2, 257, 65536, dtype=torch.bfloat16), torch.zeros(2, 256, dtype=torch.int64)
    assert peak_extra_bytes(lambda: logit_logprobs(logits[:, :-1], targets), CPU) <= 16 * MIB
