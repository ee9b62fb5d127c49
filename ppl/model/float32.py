"""Linear layers with float32 outputs whatever their weights' dtype, so that logits are not rounded."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fused_logprobs.chunked.matmuls import product
from ppl.model.overrides import TorchOverride


def is_dense(tensor: object) -> bool:
    """Whether it is a plain float tensor, and no subclass that quantizes or shards a weight."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_floating_point()  # type: ignore[attr-defined]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype is torch.float64:
        return functional.linear(input, weight, bias)
    bias = None if bias is None else bias.float()
    with torch.autocast(input.device.type, enabled=False):
        if not is_dense(weight):
            # A quantized weight is unpacked by its library, most often to the dtype of the input.
            return functional.linear(input.float(), weight, bias)
        if weight.ndim != 2:
            return functional.linear(input.float(), weight.float(), bias)
        output = product(input.reshape(-1, input.shape[-1]), weight).view(*input.shape[:-1], len(weight))
    return output if bias is None else output.add_(bias)


def widen_linears() -> TorchOverride:
    """A context that gives every linear layer float32 outputs, an adapter's and an offloaded one's too."""
    return TorchOverride(functional.linear, linear)
