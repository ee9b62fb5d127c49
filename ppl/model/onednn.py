"""A body's float32 linear layers through oneDNN, on a CPU where that is faster than PyTorch's choice, MKL."""

from torch import Tensor

from fused_logprobs.chunked import onednn


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """What `nn.Linear` calls. None where oneDNN does not suit, or is no faster."""
    suits = (
        weight.ndim == 2
        and input.ndim >= 2
        and input.shape[-1] == weight.shape[1]
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )
    if not suits or not onednn.is_faster(input.shape[:-1].numel(), weight):
        return None
    rows = input.flatten(0, -2)
    return onednn.linear(onednn.padded(rows), weight, bias)[: len(rows)].unflatten(0, input.shape[:-1])


def addmm(bias: Tensor, input: Tensor, weight: Tensor) -> Tensor | None:
    """What GPT-2's `Conv1D` calls."""
    return linear(input, weight.t(), bias) if input.ndim == weight.ndim == 2 else None
