"""Tensors as they lie in a file. They are read and not mapped, since mapped pages stay in memory once read."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import EllipsisType

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ppl.errors import PplError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

# NumPy asks for huge pages from this size on. Vector instructions want a tensor to start at a cache line.
_HUGE_BYTES, _ALIGNMENT = 4 << 20, 64

Rows = EllipsisType | slice | Tensor


@dataclass(frozen=True)
class FileTensor:
    """A tensor's place in a file. Indexing reads all of it, a slice of its rows, or the rows that a tensor lists."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "FileTensor":
        """These rows, still unread."""
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def __getitem__(self, rows: Rows) -> Tensor:
        if isinstance(rows, slice):
            return self.rows(*rows.indices(self.shape[0])[:2])[...]
        if not isinstance(rows, Tensor):
            return self._read([self.offset], self.nbytes).view(self.shape)
        size = self.nbytes // self.shape[0]
        return self._read((self.offset + rows * size).tolist(), size).view(len(rows), *self.shape[1:])

    def _read(self, offsets: list[int], size: int) -> Tensor:
        values = allocate((len(offsets) * size // self.dtype.itemsize,), self.dtype, torch.device("cpu"))
        data = values.view(torch.uint8).numpy()
        with self.path.open("rb") as file:
            for at, offset in enumerate(offsets):
                file.seek(offset)
                if file.readinto(data[at * size : (at + 1) * size].data) < size:
                    raise PplError(f'"{self.path}" is cut short. Download it again.')
        return values


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty tensor. NumPy asks Linux for huge pages, without which first writing to it takes ten times as long."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    data = np.empty(size + _ALIGNMENT, np.uint8)
    start = -data.ctypes.data % _ALIGNMENT
    return torch.from_numpy(data[start : start + size]).view(dtype).view(shape)


def read_safetensors(paths: Iterable[Path]) -> dict[str, FileTensor]:
    """The tensors of these files, from their headers. A file that is cut short is refused now."""
    tensors = {}
    for path in paths:
        try:
            with safe_open(path, "pt"), path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
        except SafetensorError as error:
            raise PplError(f'"{path}" is damaged or cut short ({error}). Download it again.') from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise PplError(f'"{path}" holds {name} as {entry["dtype"]}, which cannot be read.')
            offset = 8 + length + entry["data_offsets"][0]
            tensors[name] = FileTensor(path, offset, tuple(entry["shape"]), _DTYPES[entry["dtype"]])
    return tensors
