"""Integers of up to 8 bits: how they are unpacked from words, and how a result names their width."""

from collections.abc import Iterable

import torch
from torch import Tensor


def unpack(words: Tensor, bits: int) -> Tensor:
    """The integers that lie end to end along the last axis, lowest bit first, as uint8."""
    data = words.contiguous().flatten().view(torch.uint8)
    # Shifting wide lanes and viewing them as bytes is several times faster than interleaving narrow tensors.
    if bits == 4:
        data = data.to(torch.int16)
        data = (data | (data << 4)) & 0x0F0F
    elif bits != 8:
        data = torch.nn.functional.pad(data.view(-1, bits), (0, 8 - bits)).view(torch.int64)
        for count in (4, 2, 1):
            low = sum(((1 << count * bits) - 1) << start for start in range(0, 64, 16 * count))
            data = (data & low) | (((data >> count * bits) & low) << 8 * count)
    return data.view(torch.uint8).view(*words.shape[:-1], -1)


def describe_widths(widths: Iterable[int]) -> str:
    """Such as "W4A16", or "W4/6A16" where the bits differ by tensor."""
    return f"W{'/'.join(map(str, sorted(set(widths))))}A16"
