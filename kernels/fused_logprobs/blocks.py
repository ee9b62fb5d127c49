"""A head's float32 logits, one cache-sized block at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_logprobs.head import Head

CPU_BLOCK = (1024, 512)
# Each launch on an accelerator must carry enough work to hide its cost.
ACCELERATOR_BLOCK = (1024, 4096)


def block_shape(device: torch.device) -> tuple[int, int]:
    """The most rows and columns of logits that exist at once."""
    return CPU_BLOCK if device.type == "cpu" else ACCELERATOR_BLOCK


def product_blocks(hidden: Tensor, weight: Tensor) -> Iterator[Tensor]:
    """Yield hidden @ weight.T from left to right, in float32 blocks that the caller may overwrite."""
    hidden = hidden.float().contiguous()
    onednn = len(hidden) > 0 and _prefers_onednn(hidden.device)
    for block in weight.split(block_shape(hidden.device)[1]):
        block = block.float()
        if onednn:
            yield torch.ops.mkldnn._linear_pointwise(hidden, block.contiguous(), None, "none", [], "")
        else:
            yield hidden @ block.T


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
        settings: Any = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul
        if settings.fp32_precision not in ("none", "ieee"):
            stack.callback(_restore_precision, settings, settings.fp32_precision)
            settings.fp32_precision = "ieee"
        yield


def _restore_precision(settings: Any, precision: str) -> None:
    # A setting that was inherited from torch.backends.fp32_precision must go on following it.
    settings.fp32_precision = "none"
    if settings.fp32_precision != precision:
        settings.fp32_precision = precision


def _prefers_onednn(device: torch.device) -> bool:
    """`torch.mm` calls MKL on x86, which leaves part of an AMD core idle. oneDNN does not."""
    return (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )
