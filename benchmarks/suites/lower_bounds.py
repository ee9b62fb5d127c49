"""Work that any contender must do, timed alone as a yardstick."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.support import names
from benchmarks.support.harness import MissingError
from benchmarks.support.heads import Inputs
from fused_logprobs.chunked import onednn
from fused_logprobs.chunked.blocks import CPU_BLOCK, mm_blocks, onednn_blocks
from fused_logprobs.chunked.heap import keep_freed_memory


@dataclass(frozen=True)
class LowerBound:
    call: Callable[[], Tensor]
    check: Callable[[Tensor], None]


def bare_matmul(inputs: Inputs) -> LowerBound:
    """One library call that stores the logits."""

    @functools.cache
    def weight() -> Tensor:
        # cuBLAS takes a slower kernel for an odd width such as GPT-2's, which would flatter the others.
        padding = -inputs.head.vocab_size % 64
        return F.pad(inputs.head.weight, (0, 0, 0, padding)) if padding else inputs.head.weight

    def check(products: Tensor) -> None:
        _check_last_product(products[-1, inputs.head.vocab_size - 1], inputs)

    return LowerBound(lambda: inputs.hidden @ weight().T, check)


def onednn_matmul(inputs: Inputs) -> LowerBound:
    """The same through oneDNN. On x86, the other is MKL's."""

    def call() -> Tensor:
        require_onednn()
        return onednn.linear(inputs.hidden, inputs.head.weight)

    return LowerBound(call, lambda products: _check_last_product(products[-1, -1], inputs))


def blocked_matmuls(inputs: Inputs) -> LowerBound:
    """The PyTorch path's matmuls on a CPU, with nothing done to them."""
    return _in_blocks(inputs, lambda hidden: mm_blocks(hidden, inputs.head.weight, None))


def onednn_blocked_matmuls(inputs: Inputs) -> LowerBound:
    def blocks(hidden: Tensor) -> Iterator[Tensor]:
        require_onednn()
        # With offsets it takes its quicker way, which packs the hidden states once.
        return onednn_blocks(hidden, inputs.head.weight, hidden.new_zeros(len(hidden)))

    return _in_blocks(inputs, blocks)


def weight_read(inputs: Inputs) -> LowerBound:
    """One pass over the weight's bytes, by PyTorch's best-tuned reduction."""
    words = inputs.head.weight.view(torch.float32)

    def check(total: Tensor) -> None:
        assert abs(total - words.sum(1).double().sum()) <= 1e-3 * words.norm()

    return LowerBound(words.sum, check)


MATMULS = {
    names.BARE_MATMUL: bare_matmul,
    names.ONEDNN_MATMUL: onednn_matmul,
    names.BLOCKED_MATMUL: blocked_matmuls,
    names.ONEDNN_BLOCKED_MATMUL: onednn_blocked_matmuls,
}


def _in_blocks(inputs: Inputs, blocks_of: Callable[[Tensor], Iterator[Tensor]]) -> LowerBound:
    def call() -> Tensor:
        keep_freed_memory()
        for hidden in inputs.hidden.float().split(CPU_BLOCK[0]):
            for products in blocks_of(hidden):
                last = products[-1, -1]
        return last

    return LowerBound(call, lambda last: _check_last_product(last, inputs))


def require_onednn() -> None:
    if not onednn.is_enabled():
        raise MissingError("needs oneDNN on x86")


def _check_last_product(found: Tensor, inputs: Inputs) -> None:
    expected = inputs.hidden[-1].double() @ inputs.head.weight[-1].double()
    assert abs(found - expected) <= 1e-4 + 16 * torch.finfo(found.dtype).eps, f"{found} is not {expected}"
