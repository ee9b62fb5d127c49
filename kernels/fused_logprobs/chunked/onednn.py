"""Float32 products through oneDNN. `torch.mm` calls MKL on x86, which leaves part of an AMD core idle."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# oneDNN generates code for each shape that it meets, and keeps hundreds of kilobytes for each.
ROW_MULTIPLE = 32


def is_enabled() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )


def padded(rows: Tensor) -> Tensor:
    """With zeros below, up to one of a few lengths."""
    missing = -len(rows) % ROW_MULTIPLE
    return pad(rows, (0, 0) * (rows.ndim - 1) + (0, missing)) if missing else rows


def packed(weight: Tensor, rows: int) -> Tensor:
    """In the layout that `linear` would otherwise make on each call, for inputs of that many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
