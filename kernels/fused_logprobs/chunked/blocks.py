"""A head's float32 logits, one cache-sized block at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_logprobs.chunked import onednn
from fused_logprobs.chunked.autotuning import MOST_CALLS, Autotuner, Call, sample
from fused_logprobs.chunked.heap import keep_freed_memory
from fused_logprobs.chunked.matmuls import multiplies_in_16_bits, product
from fused_logprobs.head import Head

CPU_BLOCK = (1024, 1024)
# The host launches some twenty kernels for each block, so a block must keep a GPU busy for that long.
GPU_BLOCK = (4096, 4096)


def block_shape(device: torch.device) -> tuple[int, int]:
    """The most rows and columns of logits that exist at once."""
    return CPU_BLOCK if device.type == "cpu" else GPU_BLOCK


def matmul_blocks(hidden: Tensor, weight: Tensor, offsets: Tensor | None = None) -> Iterator[Tensor]:
    """Yield hidden @ weight.T from left to right, in float32. A block is the caller's until it asks for the next.

    On a CPU, `offsets` may give a value to add to each row.
    """
    if not hidden.is_cpu:
        return _gpu_blocks(hidden, weight)
    keep_freed_memory()
    blocks = onednn_blocks if onednn.is_faster(len(hidden), weight, IN_BLOCKS) else mm_blocks
    return blocks(hidden.float().contiguous(), weight, offsets)


def mm_blocks(hidden: Tensor, weight: Tensor, offsets: Tensor | None) -> Iterator[Tensor]:
    """Matmul blocks from PyTorch's BLAS library, which is MKL on x86. Every block has the same memory."""
    memory = hidden.new_empty(len(hidden) * min(len(weight), CPU_BLOCK[1]))
    for block in weight.split(CPU_BLOCK[1]):
        out = memory[: len(hidden) * len(block)].view(len(hidden), len(block))
        if offsets is None:
            yield torch.mm(hidden, block.float().T, out=out)
        else:
            yield torch.addmm(offsets.unsqueeze(1), hidden, block.float().T, out=out)


def onednn_blocks(hidden: Tensor, weight: Tensor, offsets: Tensor | None) -> Iterator[Tensor]:
    count, hidden = len(hidden), onednn.padded(hidden)
    blocks = (block.float().contiguous() for block in weight.split(CPU_BLOCK[1]))
    if offsets is None:
        return (onednn.linear(hidden, block)[:count] for block in blocks)
    # Transposed, the offsets are a bias, and the hidden states are packed only once. But a row's maximum is
    # slower to find, so the other callers do without.
    hidden, offsets = onednn.packed(hidden, CPU_BLOCK[1]), onednn.padded(offsets)
    return (onednn.linear(block, hidden, offsets).T[:count] for block in blocks)


def _libraries() -> tuple[Call, Call]:
    # Each call makes the next block. Setting up is not timed, since a real head spreads it over dozens of blocks.
    inputs = sample(CPU_BLOCK[0], 640), sample(MOST_CALLS * CPU_BLOCK[1], 640), sample(CPU_BLOCK[0])
    return mm_blocks(*inputs).__next__, onednn_blocks(*inputs).__next__


IN_BLOCKS = Autotuner(_libraries)


def _gpu_blocks(hidden: Tensor, weight: Tensor) -> Iterator[Tensor]:
    # Fewer rows get wider blocks, and so fewer launches.
    width = GPU_BLOCK[1] * (GPU_BLOCK[0] // max(1, len(hidden)))
    hidden = hidden if multiplies_in_16_bits(hidden, weight) else hidden.float()
    return (product(hidden, block) for block in weight.split(width))


def logit_blocks(hidden: Tensor, head: Head) -> Iterator[Tensor]:
    """Like `matmul_blocks`, with the head's bias, scale and softcap."""
    start = 0
    for products in matmul_blocks(hidden, head.weight):
        stop = start + products.shape[1]
        yield finish_logits(products, head, slice(start, stop))
        start = stop


def finish_logits(products: Tensor, head: Head, columns: slice | Tensor) -> Tensor:
    """Turn the matmul's results for these columns of the vocabulary into logits, in place."""
    if head.bias is not None:
        products.add_(head.bias[columns])
    if head.softcap:
        return products.mul_(head.scale / head.softcap).tanh_().mul_(head.softcap)
    return products if head.scale == 1 else products.mul_(head.scale)


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast and any reduced-precision setting for float32 matmuls."""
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
