"""Float32 matmuls through oneDNN. `torch.mm` calls MKL on x86, which is half as fast on some CPUs."""

from functools import partial

import torch
from torch import Tensor

from fused_logprobs.chunked.autotuning import Autotuner, Call, sample

# oneDNN generates code for each shape that it meets, and keeps hundreds of kilobytes for each.
ROW_MULTIPLE = 32
# A batch of full windows lacks one row for each. It comes again and again, so its own code is cheaper than copies.
_FULL_BATCH, _MOST_WINDOWS = 1024, 4
# A smaller matmul would not repay the generating.
LEAST_MULTIPLICATIONS = 1 << 25
# Padding would more than double the work for fewer.
LEAST_ROWS = ROW_MULTIPLE // 2


def is_enabled() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        # They are private, so any release of torch may drop them.
        and all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    )


def is_faster(rows: int, weight: Tensor, autotuner: Autotuner | None = None) -> bool:
    """Whether to multiply that many rows by an (outputs, inputs) weight here, rather than with `torch.mm`."""
    if rows < LEAST_ROWS or rows * weight.numel() < LEAST_MULTIPLICATIONS or not is_enabled():
        return False
    return (autotuner or (BY_COLUMNS if weight.stride(0) == 1 else BY_ROWS)).rival_wins()


def padded(rows: Tensor) -> Tensor:
    """The rows with zeros below, up to one of a few lengths."""
    missing = -len(rows) % ROW_MULTIPLE
    if not missing or -len(rows) % _FULL_BATCH <= _MOST_WINDOWS:
        return rows
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])


def packed(weight: Tensor, rows: int) -> Tensor:
    """The weight in the layout that `linear` would otherwise make on each call, for inputs of that many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def _libraries(by_rows: bool) -> tuple[Call, Call]:
    # Few rows or many outputs would flatter oneDNN: it can win there on a CPU where it loses a whole job.
    rows, weight = sample(1024, 1024), sample(512, 1024) if by_rows else sample(1024, 512).T
    return lambda: rows @ weight.T, lambda: linear(rows, weight)


# oneDNN's speed depends on how the weight is stored, so each layout is autotuned by itself.
BY_ROWS, BY_COLUMNS = (
    Autotuner(partial(_libraries, by_rows=True)),
    Autotuner(partial(_libraries, by_rows=False)),
)
