"""Decoders of GGUF's quantized blocks, in torch, so that they run on the device that holds the bytes.

Each gives the very bits that `gguf.dequantize` does, since a stored run knows its model by a hash of the weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Doubled, to be integers.
_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def dequantize(packed: Tensor, quantization: Any) -> Tensor:
    """The float32 values of packed bytes, whose last dimension holds whole blocks of this `GGMLQuantizationType`."""
    import gguf

    if quantization.name in _FLOATS:
        return packed.view(_FLOATS[quantization.name]).float()
    if quantization.name not in _DECODERS:
        return torch.from_numpy(gguf.dequantize(packed.cpu().numpy(), quantization)).to(packed.device)
    _, block_bytes = gguf.GGML_QUANT_SIZES[quantization]
    return _DECODERS[quantization.name](packed.reshape(-1, block_bytes)).view(*packed.shape[:-1], -1)


def _half(pairs: Tensor) -> Tensor:
    return pairs.view(torch.float16).float()


def _unpack(data: Tensor, bits: int, run: int, to_bit: int = 0) -> Tensor:
    """A byte for each field of `bits` bits, moved up to `to_bit`.

    A run of bytes gives the lowest field of each, then the next field of each, and so on.
    """
    # Eight bytes are shifted as one word where they can be, since torch is slow over short rows.
    size = min(run, 8)
    words = data.clone(memory_format=torch.contiguous_format).view(getattr(torch, f"int{8 * size}"))
    words = words.view(-1, run // size)
    mask = int.from_bytes(bytes([2**bits - 1 << to_bit] * size))
    moves = (to_bit - at for at in range(0, 8, bits))
    fields = [(words << move if move > 0 else words >> -move if move else words) & mask for move in moves]
    return torch.cat(fields, dim=1).view(torch.int8).view(len(data), -1)


def _look_up(data: Tensor, values: tuple[int, ...]) -> Tensor:
    """The values that the nibbles stand for, in runs of 16 bytes."""
    table = torch.tensor(values, dtype=torch.float32, device=data.device)
    return table.index_select(0, _unpack(data, 4, 16).flatten().int())


def _scale(codes: Tensor, scales: Tensor) -> Tensor:
    """Each group of codes times its scale, with the groups along the last dimension but one."""
    return codes.float().view(*scales.shape, -1).mul_(scales[..., None])


def _q8_0(blocks: Tensor) -> Tensor:
    return _scale(blocks[:, 2:].view(torch.int8).contiguous(), _half(blocks[:, :2]))


def _q4_0(blocks: Tensor) -> Tensor:
    return _scale(_unpack(blocks[:, 2:], 4, 16).sub_(8), _half(blocks[:, :2]))


def _q4_1(blocks: Tensor) -> Tensor:
    return _scale(_unpack(blocks[:, 4:], 4, 16), _half(blocks[:, :2])).add_(_half(blocks[:, None, 2:4]))


def _five_bits(data: Tensor) -> Tensor:
    return _unpack(data[:, 4:], 4, 16).bitwise_or_(_unpack(data[:, :4], 1, 1, to_bit=4))


def _q5_0(blocks: Tensor) -> Tensor:
    return _scale(_five_bits(blocks[:, 2:]).sub_(16), _half(blocks[:, :2]))


def _q5_1(blocks: Tensor) -> Tensor:
    return _scale(_five_bits(blocks[:, 4:]), _half(blocks[:, :2])).add_(_half(blocks[:, None, 2:4]))


def _q2_k(blocks: Tensor) -> Tensor:
    factors, codes, scale, minimum = blocks.split([16, 64, 2, 2], dim=1)
    values = _scale(_unpack(codes, 2, 32), _half(scale) * (factors & 15))
    return values.sub_((_half(minimum) * (factors >> 4))[..., None])


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, low_factors, high_factors, scale = blocks.split([32, 64, 8, 4, 2], dim=1)
    factors = (_unpack(low_factors, 4, 8) | _unpack(high_factors, 2, 4, to_bit=4)) - 32
    codes = _unpack(low, 2, 32).bitwise_or_(_unpack(high, 1, 32, to_bit=2)).sub_(4)
    return _scale(codes, _half(scale) * factors)


def _scale_and_shift(codes: Tensor, blocks: Tensor) -> Tensor:
    """Q4_K's and Q5_K's values. A block starts with a scale, a minimum, and eight 6-bit factors for each."""
    first, second, third = blocks[:, 4:16].view(torch.int32).T.contiguous()
    six, four, two = 0x3F3F3F3F, 0x0F0F0F0F, 0x30303030
    words = (
        first & six,
        third & four | first >> 2 & two,
        second & six,
        third >> 4 & four | second >> 2 & two,
    )
    factors = torch.stack(words, dim=1).view(torch.uint8)
    scales, minimums = _scale(factors, _half(blocks[:, :4])).transpose(0, 1).contiguous()
    return _scale(codes, scales).sub_(minimums[..., None])


def _q4_k(blocks: Tensor) -> Tensor:
    return _scale_and_shift(_unpack(blocks[:, 16:], 4, 32), blocks)


def _q5_k(blocks: Tensor) -> Tensor:
    codes = _unpack(blocks[:, 48:], 4, 32).bitwise_or_(_unpack(blocks[:, 16:48], 1, 32, to_bit=4))
    return _scale_and_shift(codes, blocks)


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, factors, scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = _unpack(low, 4, 64).bitwise_or_(_unpack(high, 2, 32, to_bit=4)).sub_(32)
    return _scale(codes, _half(scale) * factors.view(torch.int8))


def _iq4_nl(blocks: Tensor) -> Tensor:
    return _scale(_look_up(blocks[:, 2:], _IQ4_VALUES), _half(blocks[:, :2]))


def _iq4_xs(blocks: Tensor) -> Tensor:
    scale, high_factors, low_factors, codes = blocks.split([2, 2, 4, 128], dim=1)
    factors = (_unpack(low_factors, 4, 1) | _unpack(high_factors, 2, 1, to_bit=4)) - 32
    return _scale(_look_up(codes, _IQ4_VALUES), _half(scale) * factors)


def _mxfp4(blocks: Tensor) -> Tensor:
    # The bits of 2 ** (exponent - 128), of which the first two are subnormal.
    exponent = blocks[:, :1].int()
    scale = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).view(torch.float32)
    return _scale(_look_up(blocks[:, 1:], _FP4_VALUES), scale)


_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
