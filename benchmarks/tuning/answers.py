"""Check all that a kernel returns against float64, on the inputs' checked rows."""

import torch
from torch import Tensor

from benchmarks.support.heads import Inputs
from fused_logprobs import TokenDivergence, TokenStats
from fused_logprobs.gpu.tiles import Kernel


def check_results(kernel: Kernel, results: list[Tensor], inputs: Inputs) -> None:
    if kernel == "logprobs":
        inputs.check_logprobs(results[0], exact=True)
    elif kernel == "stats":
        stats = TokenStats(*results)
        _check_choices(stats.logprob, stats.argmax, inputs)
        inputs.check(stats.entropy, torch.special.entr(inputs.exact_logits.softmax(1)).sum(1), exact=True)
        _check_rank(stats.rank, inputs)
    else:
        divergence = TokenDivergence(*results)
        inputs.check_kl(divergence.kl, exact=True)
        _check_choices(divergence.base_logprob, divergence.base_argmax, inputs)
        _check_choices(divergence.logprob, divergence.argmax, inputs.perturbed)


def check_agreement(results: list[Tensor], others: list[Tensor], inputs: Inputs) -> None:
    """Two tiles must also agree on the rows that have no float64 answer. Each may be off by the bound."""
    for found, other in zip(results, others, strict=True):
        if found.is_floating_point():
            gap = (found - other).abs().max()
            assert gap <= 2 * inputs.error_bound.max(), f"{gap:.3g} nats from another tile"


def _check_choices(logprob: Tensor, argmax: Tensor, inputs: Inputs) -> None:
    inputs.check_logprobs(logprob, exact=True)
    logits, chosen = inputs.exact_logits, argmax[inputs.checked_rows, None]
    # First, since gathering outside the logits would end this process's use of the GPU.
    assert ((argmax >= 0) & (argmax < logits.shape[1])).all(), "a first choice is outside the vocabulary"
    assert (logits.gather(1, chosen) >= (logits.amax(1) - inputs.error_bound)[:, None]).all(), (
        "a wrong first choice"
    )


def _check_rank(rank: Tensor, inputs: Inputs) -> None:
    """Near-ties may go either way."""
    logits, found = inputs.exact_logits, rank[inputs.checked_rows]
    gaps = logits - logits.gather(1, inputs.targets[inputs.checked_rows, None])
    slack = inputs.error_bound[:, None]
    fewest, most = (gaps > slack).sum(1), (gaps > -slack).sum(1) - 1
    assert ((fewest <= found) & (found <= most)).all(), "a wrong rank"
