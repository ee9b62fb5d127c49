"""Weights that are narrow numbers times a scale for each block of them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ppl.checkpoints.tensors import FileTensor
from ppl.model.formats.numbers import NumberType, in_groups, unpack_fp4, unpack_integers, widen_scale
from ppl.model.weights import SavedWeight

_SCALES = ("scale", "zero", "factor", "divisor")


@dataclass(frozen=True)
class Layout:
    """How a matrix is stored, or a stack with a matrix for each expert."""

    numbers: NumberType
    shape: tuple[int, ...]
    # The rows and columns that share a scale.
    block: tuple[int, int]
    # Whether the last two dimensions of the values and scales, or of the dense weight, are the other way round.
    stored_transposed: bool = False
    dense_transposed: bool = False

    @property
    def scale_shape(self) -> tuple[int, ...]:
        rows, columns = (-(-size // step) for size, step in zip(self.shape[-2:], self.block, strict=True))
        return (*self.shape[:-2], *((columns, rows) if self.stored_transposed else (rows, columns)))

    def weight(self, **parts: FileTensor | None) -> SavedWeight:
        """The weight that these tensors store, named as in `_decode`. Scales that do not fit it are a ValueError."""
        found: dict[str, FileTensor | SavedWeight] = {}
        by_row = ["values"]
        for name, part in parts.items():
            if part is not None:
                found[name] = part = self._shaped(name, part)
                if name in _SCALES and part.shape[:1] == self.shape[:1]:
                    by_row.append(name)
        if len(self.shape) == 2:
            # A step of rows may begin inside a block, so it needs their numbers. The empty part gives the device.
            count = self.shape[0]
            found["rows"] = SavedWeight(
                (count,), [torch.empty(0)], lambda it: torch.arange(count, device=it.device)
            )
            by_row.append("rows")
        names = [*by_row, *(name for name in found if name not in by_row)]
        shape = (*self.shape[:-2], *self.shape[:-3:-1]) if self.dense_transposed else self.shape

        def decode(*tensors: Tensor) -> Tensor:
            return self._decode(**dict(zip(names, tensors, strict=True)))

        return SavedWeight(shape, [found[name] for name in names], decode, len(by_row))

    def _shaped(self, name: str, part: FileTensor) -> FileTensor:
        """The part with a dimension for each of the weight's. Tools differ in where they put those of size one."""
        if name not in _SCALES:
            return part
        ones = (1,) * len(self.shape)
        whole = [ones, (*self.shape[:-2], 1, 1)]
        shapes = whole if name in ("factor", "divisor") else [self.scale_shape]
        if self.block == self.shape[-2:]:
            shapes = whole
        for shape in shapes:
            if [size for size in shape if size > 1] == [size for size in part.shape if size > 1]:
                return replace(part, shape=shape)
        raise ValueError(f"its {name} has the shape {part.shape}, where {shapes[-1]} is declared")

    def _decode(
        self,
        values: Tensor,
        scale: Tensor,
        rows: Tensor | None = None,
        zero: Tensor | None = None,
        packed_zero: Tensor | None = None,
        factor: Tensor | None = None,
        divisor: Tensor | None = None,
        column_groups: Tensor | None = None,
        column_scale: Tensor | None = None,
    ) -> Tensor:
        height, width = self.shape[-2:]
        if self.stored_transposed:
            values, scale = values.mT, scale.mT
        rows = torch.arange(height, device=values.device) if rows is None else rows

        def spread(part: Tensor) -> Tensor:
            """A value for each row and each group of columns."""
            part = part if self.block[0] == 1 else part[..., rows // self.block[0], :]
            return (part if column_groups is None else part[..., column_groups.long()])[..., None]

        scale = widen_scale(scale)
        scale = scale if factor is None else scale * factor.float()
        scale = spread(scale if divisor is None else scale / divisor.float())
        if packed_zero is not None:
            zero = unpack_integers(packed_zero.mT, self.numbers.bits, rows).mT
        zero = None if zero is None else spread(zero.float())
        numbers = in_groups(self._unpack(values), self.block[1] if column_groups is None else 1)
        if values.is_floating_point() and values.itemsize > 1:
            # It was saved before it was rounded. Its tool divides in the weight's dtype, unless a scale is wider.
            numbers = (numbers / scale).to(values.dtype if divisor is None else torch.float32)
            numbers = self.numbers.round(numbers if zero is None else numbers + zero.to(numbers.dtype))
        dense = ((numbers if zero is None else numbers - zero) * scale).flatten(-2)[..., :width]
        dense = dense if column_scale is None else dense * column_scale.float()
        return (dense.mT if self.dense_transposed else dense).contiguous()

    def _unpack(self, values: Tensor) -> Tensor:
        if values.dtype is torch.int32:
            return unpack_integers(values, self.numbers.bits, slice(self.shape[-1]))
        return (
            unpack_fp4(values)
            if self.numbers.name == "FP4" and not values.is_floating_point()
            else values.float()
        )
