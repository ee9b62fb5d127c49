"""The source of weights, which gives a dense tensor by name, whatever format is on disk."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ppl.checkpoints.tensors import FileTensor, Rows, allocate

# Decoding makes several temporaries. For this many values they stay in a CPU's cache, and are small on a GPU.
_CPU_STEP_VALUES, _GPU_STEP_VALUES = 1 << 19, 1 << 25


@dataclass(frozen=True)
class SavedWeight:
    """One weight: the tensors that store it, and how to decode them on whichever device they are moved to."""

    shape: tuple[int, ...]
    parts: Sequence["FileTensor | Tensor | SavedWeight"]
    # It takes the parts in order, and must not change them. None leaves the only part as it is.
    decode: Callable[..., Tensor] | None = None
    # How many of the parts, from the first, have a row for each row of the weight. If any do, then `decode` may get
    # only some of those rows, beside the other parts whole.
    row_parts: int = 0

    @classmethod
    def dense(cls, tensor: FileTensor | Tensor) -> "SavedWeight":
        return cls(tuple(tensor.shape), [tensor], row_parts=min(len(tensor.shape), 1))

    @property
    def nbytes(self) -> int:
        """Its size on disk, with its scales."""
        return sum(part.nbytes for part in self.parts)

    def fetched(self) -> "SavedWeight":
        """The same weight, with its parts read into the host's memory and still packed."""
        parts = [part.fetched() if isinstance(part, SavedWeight) else part[...] for part in self.parts]
        return replace(self, parts=parts)

    def read(self, device: torch.device, rows: Rows = ...) -> Tensor:
        """The dense weight, or some of its rows. The parts go to the device packed."""
        if not self.row_parts:
            return self._decoded(device, ...)[rows.to(device) if isinstance(rows, Tensor) else rows]
        if rows is not ... or self.decode is None:
            return self._decoded(device, rows)
        whole = None
        for some in self.row_steps(device):
            values = self._decoded(device, some)
            whole = allocate(self.shape, values.dtype, device) if whole is None else whole
            whole[some] = values
        assert whole is not None
        return whole

    def row_steps(self, device: torch.device) -> Iterator[slice]:
        """Slices that cover its rows, each of a size that decodes well."""
        values = _CPU_STEP_VALUES if device.type == "cpu" else _GPU_STEP_VALUES
        step = max(1, values // math.prod(self.shape[1:])) if self.row_parts else self.shape[0]
        return (slice(start, start + step) for start in range(0, self.shape[0], step))

    def _decoded(self, device: torch.device, rows: Rows) -> Tensor:
        wanted = [rows if at < self.row_parts else ... for at in range(len(self.parts))]
        parts = [
            part.read(device, some) if isinstance(part, SavedWeight) else part[some].to(device)
            for part, some in zip(self.parts, wanted, strict=True)
        ]
        return parts[0] if self.decode is None else self.decode(*parts)


@dataclass(frozen=True)
class SavedWeights:
    """All the weights of a checkpoint, under the names that its unquantized twin would have on disk."""

    by_name: Mapping[str, SavedWeight]
    # What is applied, such as "Q4_K_M" or "NVFP4 W4A4".
    quantization: str | None = None
    # Gives the loaded model what the weights cannot hold, such as hooks that quantize activations. The model's
    # matrices may not be in memory then, so it must not read or change them.
    prepare: Callable[[nn.Module], None] = lambda _: None
