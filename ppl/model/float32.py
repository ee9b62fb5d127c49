"""Linear layers computed in float32 whatever their weights' dtype, so that logits are not rounded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The weight is widened this many elements at a time, never whole.
_BLOCK_ELEMENTS = 1 << 22


def is_dense(tensor: object) -> bool:
    """False for the tensor subclasses that quantize or shard a weight."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_floating_point()  # type: ignore[attr-defined]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype is torch.float64:
        return functional.linear(input, weight, bias)
    rows, bias = input.float(), None if bias is None else bias.float()
    with torch.autocast(rows.device.type, enabled=False):
        if not is_dense(weight) or weight.dtype is torch.float32:
            # A quantized weight is unpacked by its library, most often to the dtype of the input.
            return functional.linear(rows, weight, bias)
        output = rows.new_empty((*rows.shape[:-1], len(weight)))
        step = max(1, _BLOCK_ELEMENTS // weight.shape[1])
        for start in range(0, len(weight), step):
            block = slice(start, start + step)
            output[..., block] = functional.linear(rows, weight[block].float())
    return output if bias is None else output.add_(bias)


class Float32Linears(TorchFunctionMode):
    """Reaches every linear layer inside a head, an adapter's and an offloaded one's too."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return (linear if func is functional.linear else func)(*args, **(kwargs or {}))
