"""Print the facts of a matmul that uses plain TF32, has too few registers and is not pipelined."""

import json
from dataclasses import asdict

import torch
import triton
import triton.language as tl

from benchmarks.support.machine_code import compile_launch, read_machine_code
from fused_logprobs.gpu.cards import KNOWN_CARDS
from fused_logprobs.gpu.plan import Launch


@triton.jit
def sum_of_squares(matrices, count):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for index in range(count):
        matrix = tl.load(matrices + index * 64 * 64 + places)
        total = tl.dot(matrix, matrix, total)
    tl.store(matrices + places, total)


if __name__ == "__main__":
    launch = Launch(sum_of_squares, 1, (torch.empty(8, 64, 64), 8), warps=4, stages=1, registers=32)
    print(json.dumps(asdict(read_machine_code(compile_launch(launch, KNOWN_CARDS["A100"])))))
