"""The keys and tensors of a GGUF file, or of all the parts of a split one.

The gguf package has a reader, but it makes arrays for each token of the vocabulary, which takes seconds.
"""

import mmap
import re
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppl.checkpoints.gguf_blocks import dequantize
from ppl.checkpoints.tensors import FileTensor
from ppl.errors import PplError

# struct's code for each of GGUF's value types, by its number.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_LENGTH = struct.Struct("<Q")
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


def parts_of(name: str) -> list[str]:
    """The names of all parts, given that of any one, as in model-00002-of-00003.gguf."""
    if (part := _PART.search(name)) is None:
        return [name]
    return [_PART.sub(f"-{number:05}-of-{part[1]}", name) for number in range(1, int(part[1]) + 1)]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as the file holds it. Its bytes are not yet read."""

    shape: tuple[int, ...]
    quantization: Any
    # Its bytes, in the same shape but for the last dimension.
    packed: FileTensor

    def rows(self, start: int, stop: int) -> "StoredTensor":
        if len(self.shape) == 1:
            size = self.packed.nbytes // self.shape[0]
            return StoredTensor(
                (stop - start,), self.quantization, self.packed.rows(start * size, stop * size)
            )
        return StoredTensor((stop - start, *self.shape[1:]), self.quantization, self.packed.rows(start, stop))

    def decode(self, packed: torch.Tensor) -> torch.Tensor:
        """The float32 values of some of its rows."""
        return dequantize(packed, self.quantization)

    def values(self) -> np.ndarray:
        return self.decode(self.packed[...]).numpy()


@dataclass(frozen=True)
class GgufFile:
    """A model in llama.cpp's format."""

    name: str
    keys: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @classmethod
    def read(cls, name: str, parts: Sequence[Path]) -> "GgufFile":
        first, *others = map(_read_part, parts)
        tensors = {name: tensor for part in (first, *others) for name, tensor in part.tensors.items()}
        count = first.keys.get("split.count") or 1
        if count != len(parts) or len(tensors) != first.keys.get("split.tensors.count", len(tensors)):
            raise PplError(
                f'"{name}" belongs to a model that is split into {count} files. Keep them in one folder, '
                f"under the names that they were given, such as model-00001-of-{count:05}.gguf."
            )
        return cls(name, first.keys, tensors)

    @property
    def quantization(self) -> str | None:
        """The file's type as llama-quantize names it, such as "Q4_K_M". None if no tensor is quantized."""
        import gguf

        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if gguf.GGML_QUANT_SIZES[tensor.quantization][0] > 1:
                sizes[tensor.quantization.name] += tensor.packed.nbytes
        if not sizes:
            return None
        names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        declared = names.get(self.keys.get("general.file_type", -1), "")
        # The key is optional, and gpt-oss's "F16" files hold experts in MXFP4.
        return sizes.most_common(1)[0][0] if declared in ("", "F32", "F16", "BF16") else declared


class _Header:
    """Reads a file's header from the start, one value after another."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        start, self.at = self.at, self.at + struct.calcsize("<" + codes)
        return struct.unpack_from("<" + codes, self.data, start)

    def string(self) -> str:
        start = self.at + _LENGTH.size
        self.at = start + _LENGTH.unpack_from(self.data, self.at)[0]
        return self.data[start : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self.string()
        kind, count = self.numbers("IQ")
        if kind in _NUMBERS:
            return list(self.numbers(f"{count}{_NUMBERS[kind]}"))
        return [self.value(kind) for _ in range(count)]

    def tensor(self) -> tuple[tuple[int, ...], int, int]:
        """Its shape, the number of its quantization, and its offset among the tensors."""
        (dimensions,) = self.numbers("I")
        *shape, quantization, offset = self.numbers(f"{dimensions}QIQ")
        return tuple(reversed(shape)), quantization, offset


def _read_part(path: Path) -> GgufFile:
    import gguf

    with path.open("rb") as file:
        if file.read(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
            raise PplError(f'"{path}" is not a little-endian GGUF file of version 2 or 3. Download it again.')
        header = _Header(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    cut_short = PplError(f'"{path}" is cut short. Download it again.')
    try:
        _, tensor_count, key_count = header.numbers("QQQ")
        keys = {header.string(): header.value(*header.numbers("I")) for _ in range(key_count)}
        table = {header.string(): header.tensor() for _ in range(tensor_count)}
    except struct.error:
        raise cut_short from None
    start = header.at + -header.at % keys.get("general.alignment", 32)
    tensors = {}
    for name, (shape, number, offset) in table.items():
        if number not in gguf.GGML_QUANT_SIZES:
            raise PplError(
                f'"{path}" has a quantization (type {number}) that gguf does not know. Upgrade gguf.'
            )
        quantization = gguf.GGMLQuantizationType(number)
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[quantization]
        row_bytes = shape[-1] // block_values * block_bytes
        packed = FileTensor(path, start + offset, (*shape[:-1], row_bytes), torch.uint8)
        if packed.offset + packed.nbytes > len(header.data):
            raise cut_short
        tensors[name] = StoredTensor(shape, quantization, packed)
    return GgufFile(str(path), keys, tensors)
