"""What a checkpoint does to activations: rounding them as its kernels would, and rotating them."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from ppl.model.formats.numbers import FP8, NumberType, in_groups, power_of_two


@dataclass(frozen=True)
class Step:
    """A function of each token's activations alone, so that no other token of a batch can change its result."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True, repr=False)

    def __call__(self, values: Tensor) -> Tensor:
        here = self.map(lambda tensor: tensor.to(values.device, non_blocking=True))
        return here._apply(values.float()).to(values.dtype)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, tensors={name: change(tensor) for name, tensor in self.tensors.items()})

    def on(self, device: torch.device) -> Self:
        """Its copy on a device. There is only one, since many layers may share a large rotation."""
        copies = vars(self).setdefault("_copies", {})
        if device not in copies:
            copies[device] = self.map(lambda tensor: tensor.to(device))
        return copies[device]

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self, sorted(self.tensors))).encode())
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].cpu().numpy().tobytes())
        return digest.hexdigest()

    def _apply(self, values: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Rotation(Step):
    """Multiplies each stretch of features by the tensor "matrix"."""

    def _apply(self, values: Tensor) -> Tensor:
        matrix = self.tensors["matrix"]
        return (values.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


@dataclass(frozen=True)
class Quantizer(Step):
    """Rounds activations to a narrow type, and widens them again.

    Its tensors may be a static "scale" and "zero", a "factor" or a "divisor" for dynamic FP8 scales, and a
    "column_scale" that is multiplied into the layer's weight already.
    """

    numbers: NumberType
    # Where the scale comes from: the checkpoint, the largest magnitude, the range, or that magnitude rounded to FP8,
    # up to a power of two, or to a power of two as compressed-tensors does for MX formats.
    rule: Literal["static", "largest", "range", "fp8", "ue8m0", "mx"]
    # How many features share a scale. None is all of a token's.
    group: int | None = None
    # A cap on the largest magnitude.
    limit: float = math.inf

    def _apply(self, values: Tensor) -> Tensor:
        width, column_scale = values.shape[-1], self.tensors.get("column_scale")
        groups = in_groups(values if column_scale is None else values * column_scale, self.group or width)
        scale, zero = self._scale_and_zero(groups)
        steps = groups / torch.where(scale == 0, 1.0, scale)
        steps = self.numbers.round(steps) if zero is None else self.numbers.round(steps.add_(zero)).sub_(zero)
        values = steps.mul_(scale).flatten(-2)[..., :width]
        return values if column_scale is None else values / torch.where(column_scale == 0, 1.0, column_scale)

    def _scale_and_zero(self, groups: Tensor) -> tuple[Tensor, Tensor | None]:
        saved = {name: tensor[..., None] for name, tensor in self.tensors.items()}
        if self.rule == "static":
            return saved["scale"], saved.get("zero")
        # A GPU divides by a Python number through its reciprocal, which would break ties otherwise than a CPU does.
        span = groups.new_full((), self.numbers.high - self.numbers.low)
        if self.rule == "range":
            low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
            scale = (high - low) / span
            return scale, self.numbers.round(self.numbers.low - low / torch.where(scale == 0, 1.0, scale))
        largest = groups.abs().amax(-1, keepdim=True).clamp_max(self.limit)
        if self.rule == "mx":
            return power_of_two(largest, up_from=1.75) / 2 ** math.floor(math.log2(self.numbers.high)), None
        scale = largest / (span / 2)
        if self.rule == "fp8":
            factor, divisor = saved.get("factor", 1), saved.get("divisor", 1)
            return FP8.round(scale * divisor / factor) * factor / divisor, None
        return power_of_two(scale, up_from=1) if self.rule == "ue8m0" else scale, None
