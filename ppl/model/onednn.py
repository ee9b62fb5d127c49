"""Faster float32 linear layers on AMD CPUs. PyTorch gives them to MKL, which leaves half of such a core idle."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fused_logprobs.chunked import onednn
from ppl.model.float32 import is_dense

# oneDNN generates code for each new shape, which a small product would not repay.
LEAST_MULTIPLICATIONS = 1 << 25


def fastest_linears(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    helps = device.type == "cpu" and dtype is torch.float32 and onednn.is_enabled() and _is_amd()
    return OneDnnLinears() if helps else nullcontext()


class OneDnnLinears(TorchFunctionMode):
    """Reaches `nn.Linear` and GPT-2's `Conv1D`. Any other call, or form of a call, runs as it would have."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is functional.linear and not kwargs and _are_plain(*args):
            output = _linear(*args)
        elif func is torch.addmm and not kwargs and len(args) == 3 and _are_plain(*args):
            bias, input, weight = args
            output = _linear(input, weight.t(), bias) if input.ndim == 2 else None
        else:
            output = None
        return func(*args, **(kwargs or {})) if output is None else output


def _are_plain(*tensors: Any) -> bool:
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")) and all(
        it is None
        or (is_dense(it) and it.is_cpu and it.dtype is torch.float32 and it.layout is torch.strided)
        for it in tensors
    )


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """None where oneDNN does not suit."""
    suits = (
        weight.ndim == 2
        and input.ndim >= 2
        and not input.is_nested
        and input.shape[-1] == weight.shape[1]
        and input.numel() * len(weight) >= LEAST_MULTIPLICATIONS
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )
    if not suits:
        return None
    rows = input.flatten(0, -2)
    return onednn.linear(onednn.padded(rows), weight, bias)[: len(rows)].unflatten(0, input.shape[:-1])


def _is_amd() -> bool:
    return str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
