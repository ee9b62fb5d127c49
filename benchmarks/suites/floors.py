"""Work that any contender must do, timed alone as a yardstick."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.support.heads import Inputs
from fused_logprobs.chunked.blocks import block_shape, transposed_product_blocks


@dataclass(frozen=True)
class Floor:
    call: Callable[[], Tensor]
    check: Callable[[Tensor], None]


def bare_product(inputs: Inputs) -> Floor:
    """One library call that stores the logits."""

    @functools.cache
    def weight() -> Tensor:
        # cuBLAS takes a slower kernel for an odd width such as GPT-2's, which would flatter the others.
        padding = -inputs.head.vocab_size % 64
        return F.pad(inputs.head.weight, (0, 0, 0, padding)) if padding else inputs.head.weight

    def check(products: Tensor) -> None:
        _check_last_product(products[-1, inputs.head.vocab_size - 1], inputs)

    return Floor(lambda: inputs.hidden @ weight().T, check)


def blocked_products(inputs: Inputs) -> Floor:
    """The PyTorch path's quickest products, with nothing done to them."""

    def call() -> Tensor:
        for hidden in inputs.hidden.split(block_shape(inputs.hidden.device)[0]):
            for products in transposed_product_blocks(hidden, inputs.head.weight, None):
                last = products[-1, -1]
        return last

    return Floor(call, lambda last: _check_last_product(last, inputs))


def weight_read(inputs: Inputs) -> Floor:
    """One pass over the weight's bytes, by PyTorch's best-tuned reduction."""
    words = inputs.head.weight.view(torch.float32)

    def check(total: Tensor) -> None:
        assert abs(total - words.sum(1).double().sum()) <= 1e-3 * words.norm()

    return Floor(words.sum, check)


def _check_last_product(found: Tensor, inputs: Inputs) -> None:
    expected = inputs.hidden[-1].double() @ inputs.head.weight[-1].double()
    assert abs(found - expected) <= 1e-4 + 16 * torch.finfo(found.dtype).eps, f"{found} is not {expected}"
