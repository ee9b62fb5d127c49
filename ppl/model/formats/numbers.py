"""Narrow number types: how to round to them, and how to unpack them. Nothing here waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ppl.model.formats.bits import unpack

_EXPONENT_BITS, _MANTISSA_BITS = 0x7F800000, 0x007FFFFF


@dataclass(frozen=True)
class NumberType:
    """The values that a quantized number can have."""

    name: str
    bits: int
    low: float
    high: float
    # For floats: the gap between neighbours above 1, and the least value with a full mantissa.
    epsilon: float | None = None
    least_normal: float = 1.0

    @classmethod
    def integer(cls, bits: int) -> "NumberType":
        return cls(f"INT{bits}", bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def round(self, values: Tensor) -> Tensor:
        """The nearest of its values, in float32. A tie goes to the even one."""
        values = values.float().clamp(self.low, self.high)
        if self.epsilon is None:
            return values.round_()
        gap = power_of_two(values).clamp_min_(self.least_normal).mul_(self.epsilon)
        return values.div_(gap).round_().mul_(gap)


FP8 = NumberType("FP8", 8, -448, 448, 2**-3, 2**-6)
FP4 = NumberType("FP4", 4, -6, 6, 2**-1)


def power_of_two(values: Tensor, up_from: float = 2.0) -> Tensor:
    """The magnitudes as powers of two. One is rounded up if its significand is above 1 and at least `up_from`."""
    carry = min(int((2 - up_from) * 2**23), _MANTISSA_BITS)
    return ((values.view(torch.int32) + carry) & _EXPONENT_BITS).view(torch.float32)


def widen_scale(scale: Tensor) -> Tensor:
    """A saved scale in float32. A plain byte is an exponent."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype is torch.uint8 else scale).float()


def in_groups(values: Tensor, size: int) -> Tensor:
    """The last dimension split into groups. The last group is filled up with zeros."""
    if missing := -values.shape[-1] % size:
        values = functional.pad(values, (0, missing))
    return values.unflatten(-1, (-1, size))


def unpack_fp4(packed: Tensor) -> Tensor:
    """Two E2M1 floats from each byte, the low half first."""
    codes = torch.arange(8, device=packed.device)
    sizes = torch.where(codes < 2, 2 * codes, (2 + codes % 2) << (codes // 2)).float() / 4
    table = torch.cat([sizes, -sizes])
    # One look-up of eight bytes gives both floats.
    pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], -1).view(torch.int64).flatten()
    found = pairs.index_select(0, packed.view(torch.uint8).flatten().int())
    return found.view(torch.float32).view(*packed.shape[:-1], -1)


def unpack_integers(words: Tensor, bits: int, positions: Tensor | slice) -> Tensor:
    """The integers at these positions of each row. A row is a stream of bits, and half the range was added to each."""
    # `bits` words hold a whole number of integers.
    codes = unpack(functional.pad(words, (0, -words.shape[-1] % bits)), bits)
    return codes[..., positions].float().sub_(2 ** (bits - 1))
