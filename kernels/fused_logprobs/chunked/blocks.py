"""A head's float32 logits, one cache-sized block at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_logprobs.chunked import onednn
from fused_logprobs.chunked.products import multiplies_in_16_bits, product
from fused_logprobs.head import Head

CPU_BLOCK = (1024, 512)
# The host launches some twenty kernels for each block, so a block must keep a GPU busy for that long.
GPU_BLOCK = (4096, 4096)


def block_shape(device: torch.device) -> tuple[int, int]:
    """The most rows and columns of logits that exist at once."""
    return CPU_BLOCK if device.type == "cpu" else GPU_BLOCK


def product_blocks(hidden: Tensor, weight: Tensor) -> Iterator[Tensor]:
    """Yield hidden @ weight.T from left to right, in float32 blocks that the caller may overwrite."""
    if not hidden.is_cpu:
        # Fewer rows get wider blocks, and so fewer launches.
        width = GPU_BLOCK[1] * (GPU_BLOCK[0] // max(1, len(hidden)))
        hidden = hidden if multiplies_in_16_bits(hidden, weight) else hidden.float()
        return (product(hidden, block) for block in weight.split(width))
    count, hidden = len(hidden), hidden.float().contiguous()
    if not _suits_onednn(hidden):
        return (hidden @ block.T for block in _weight_blocks(weight))
    hidden = onednn.padded(hidden)
    return (onednn.linear(hidden, block.contiguous())[:count] for block in _weight_blocks(weight))


def transposed_product_blocks(hidden: Tensor, weight: Tensor, offsets: Tensor | None) -> Iterator[Tensor]:
    """Yield weight @ hidden.T + offsets from top to bottom, where `offsets` has a value for each hidden state.

    This way round oneDNN packs the hidden states once, and not each block of the weight. But a maximum over
    the vocabulary is slower to find.
    """
    count, hidden = len(hidden), hidden.float().contiguous()
    if not _suits_onednn(hidden):
        return (torch.nn.functional.linear(block, hidden, offsets) for block in _weight_blocks(weight))
    hidden = onednn.packed(onednn.padded(hidden), CPU_BLOCK[1])
    offsets = None if offsets is None else onednn.padded(offsets)
    return (onednn.linear(block.contiguous(), hidden, offsets)[:, :count] for block in _weight_blocks(weight))


def logit_blocks(hidden: Tensor, head: Head) -> Iterator[Tensor]:
    """Like `product_blocks`, with the head's bias, scale and softcap."""
    start = 0
    for products in product_blocks(hidden, head.weight):
        stop = start + products.shape[1]
        yield finish_logits(products, head, slice(start, stop))
        start = stop


def finish_logits(products: Tensor, head: Head, columns: slice | Tensor) -> Tensor:
    """Turn the products for these columns of the vocabulary into logits, in place."""
    if head.bias is not None:
        products.add_(head.bias[columns])
    if head.softcap:
        return products.mul_(head.scale / head.softcap).tanh_().mul_(head.softcap)
    return products if head.scale == 1 else products.mul_(head.scale)


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast and any reduced-precision setting for float32 products."""
    with contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
        settings = library.matmul
        if settings.fp32_precision not in ("none", "ieee"):
            stack.callback(_restore_precision, settings, settings.fp32_precision)
            settings.fp32_precision = "ieee"
        yield


def _restore_precision(settings: Any, precision: str) -> None:
    # A setting that was inherited from torch.backends.fp32_precision must go on following it.
    settings.fp32_precision = "none"
    if settings.fp32_precision != precision:
        settings.fp32_precision = precision


def _weight_blocks(weight: Tensor) -> Iterator[Tensor]:
    return (block.float() for block in weight.split(block_shape(weight.device)[1]))


def _suits_onednn(hidden: Tensor) -> bool:
    return hidden.device.type == "cpu" and len(hidden) > 0 and onednn.is_enabled()
