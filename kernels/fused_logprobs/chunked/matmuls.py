"""Matmuls with float32 results, whatever the inputs' dtypes."""

import torch
from torch import Tensor

# A weight is widened to float32 this many elements at a time, never whole.
WIDENED_ELEMENTS = 1 << 22


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """The matmul rows @ weight.T of two matrices, in float32."""
    if multiplies_in_16_bits(rows, weight):
        # Partial sums are rounded at most to the result's dtype, so `allow_*_reduced_precision_reduction`
        # changes nothing here.
        return torch.mm(rows, weight.T, out_dtype=torch.float32)
    rows = rows.float()
    if weight.dtype is torch.float32:
        return rows @ weight.T
    result = rows.new_empty(len(rows), len(weight))
    step = max(1, WIDENED_ELEMENTS // weight.shape[1])
    for start in range(0, len(weight), step):
        result[:, start : start + step] = rows @ weight[start : start + step].float().T
    return result


def multiplies_in_16_bits(rows: Tensor, weight: Tensor) -> bool:
    """Whether `torch.mm` takes these two as they are and gives float32. It raises an error otherwise."""
    # On ROCm that depends on the release and on which BLAS library is preferred.
    if not rows.is_cuda or torch.version.hip or rows.dtype is not weight.dtype:
        return False
    if rows.dtype is torch.bfloat16:
        return torch.cuda.get_device_capability(rows.device) >= (8, 0)
    return rows.dtype is torch.float16 and not torch.backends.cuda.matmul.allow_fp16_accumulation
