"""Call the op over the stub driver, and print the launches that were planned and those that arrived."""

import json
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_logprobs import Head, backends, logit_logprobs, token_divergence, token_logprobs, token_stats
from fused_logprobs.gpu import launch
from fused_logprobs.gpu.cards import KNOWN_CARDS
from tests.op.stub_driver.driver import StubDriver

# CUtensorMapDataType, in cuda.h.
TENSOR_MAP_DTYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
# Triton adds pointers to two scratch buffers, which these kernels do not use.
SCRATCH = [0, 0]


def parameters(value, specialized):
    """What a kernel must receive for one argument. Triton compiles in None, a constexpr and the integer 1."""
    if value is None or isinstance(value, tl.constexpr):
        return []
    if isinstance(value, tuple):
        return [each for field in value for each in parameters(field, specialized)]
    if isinstance(value, TensorDescriptor):
        matrix, (box_height, box_width) = value.base, value.block_shape
        sizes = [matrix.shape[1], matrix.shape[0], matrix.stride(0) * matrix.itemsize, box_width, box_height]
        return [matrix.data_ptr(), TENSOR_MAP_DTYPES[matrix.dtype], *sizes, *matrix.shape, *matrix.stride()]
    if torch.is_tensor(value):
        return [value.data_ptr()]
    return [] if specialized and type(value) is int and value == 1 else [value]


def describe(planned):
    values = [
        value
        for declared, argument in zip(planned.kernel.params, planned.arguments, strict=True)
        if not declared.is_constexpr
        for value in parameters(argument, not declared.do_not_specialize)
    ]
    name, threads = planned.kernel.__name__, 32 * planned.warps
    return {"kernel": name, "programs": planned.programs, "threads": threads, "parameters": values + SCRATCH}


def operands(rows, dtype, row_stride, width=50257, extras=False):
    """Of the compile checks' shapes, so that the two share Triton's cache. Nothing reads their memory."""
    hidden, weight = (torch.empty(count, row_stride, dtype=dtype)[:, :768] for count in (rows, width))
    return hidden, Head(weight, weight.new_empty(width), 0.5, 30.0) if extras else Head(weight)


def calls(rows, row_stride):
    targets, plain = torch.zeros(rows, dtype=torch.int64), operands(rows, torch.bfloat16, row_stride)
    base, wider = (operands(rows, torch.float16, row_stride, width, extras=True) for width in (50257, 50304))
    logits = torch.empty(2, rows // 2 + 1, 50257, dtype=torch.bfloat16)[:, :-1]
    return [
        (token_logprobs, *plain, targets),
        (token_stats, *plain, targets),
        (partial(token_stats, variance=True), *plain, targets),
        (token_divergence, *base, *wider, targets),
        (logit_logprobs, logits, targets.view(2, -1)),
    ]


def main(folder):
    driver, run, planned, report = StubDriver(folder), launch.run, [], {}

    def run_and_note(plan):
        planned.extend(map(describe, plan.launches))
        return run(plan)

    launch.run = run_and_note
    launch.card_of = backends.card_of = lambda device: KNOWN_CARDS["H100"]
    # Rows 772 elements apart are not aligned for TMA. A second number of rows meets kernels that are loaded.
    for loads, row_stride in ("tma", 768), ("pointers", 772):
        planned, driver.launches = [], []
        for function, *arguments in [*calls(1000, row_stride), *calls(130, row_stride)]:
            function(*arguments, backend="triton")
        report[loads] = {"planned": planned, "arrived": driver.launches}
    print(json.dumps(report))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
