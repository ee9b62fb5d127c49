"""Compile the candidates on every core, and read from their machine code which are fit to run.

The kernels stay in Triton's cache on disk, so timing them compiles nothing.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.pool import Pool
from unittest import mock

import torch

from benchmarks.support.heads import GPT2, HeadCase, Inputs
from benchmarks.support.machine_code import MachineCode, compile_launch, read_machine_code
from benchmarks.tuning.contests import Contest
from benchmarks.tuning.plans import plan_with
from fused_logprobs import Head
from fused_logprobs.gpu.cards import Card
from fused_logprobs.gpu.tiles import Kernel, Tile

# One build takes a few seconds. A compiler that takes this long has crashed or hangs.
BUILD_SECONDS = 60


@dataclass(frozen=True)
class Build:
    """One compilation of one tile."""

    kernel: Kernel
    tile: Tile
    case: HeadCase
    dtype: torch.dtype
    extras: bool = False
    """Whether the head has a bias, a scale and a softcap, which need the most registers and shared memory."""

    def inputs(self) -> Inputs:
        shape, rows = self.case.shape, self.case.rows
        weight = torch.empty(shape.vocab_size, shape.hidden_size, dtype=self.dtype, device="meta")
        bias = weight.new_empty(shape.vocab_size)
        head = Head(weight, bias, 0.5, 30.0) if self.extras else Head(weight, softcap=shape.softcap)
        return Inputs(
            weight.new_empty(rows, shape.hidden_size), head, weight.new_empty(rows, dtype=torch.int64)
        )


def compilers(card: Card) -> Pool:
    """Unlike an executor, this pool outlives a compiler that crashes, and can stop one that hangs."""
    workers = 1 if card.interpreted else min(32, len(os.sched_getaffinity(0)))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        return multiprocessing.get_context("spawn").Pool(workers)


def screen(
    contests: list[Contest], card: Card, dtype: torch.dtype, pool: Pool
) -> dict[Contest, dict[Tile, str]]:
    """Each contest's tiles, with the reason against each, or "". The table's own tile always runs."""
    entries = [(contest, *each) for contest in contests for each in enumerate(contest.tiles(card))]
    builds = {
        (contest, tile): list(_builds(contest, tile, place, card, dtype)) for contest, place, tile in entries
    }
    faults = _compile_all([build for each in builds.values() for build in each], card, pool)
    verdicts: dict[Contest, dict[Tile, str]] = {contest: {} for contest in contests}
    for contest, place, tile in entries:
        found = (faults[build] for build in builds[contest, tile])
        verdicts[contest][tile] = next(filter(None, found), "") if place else ""
    return verdicts


def fault(code: MachineCode, card: Card) -> str:
    """What the compile checks would refuse in a shipped tile."""
    if code.shared_memory > card.shared_memory:
        return f"needs {code.shared_memory} bytes of shared memory"
    if code.skippable_wait:
        return "can read products before they are ready"
    if code.spilled_bytes:
        return f"spills {code.spilled_bytes} bytes"
    return "its tensor-core instructions wait for each other" if code.serialized else ""


def compile_build(build: Build, card: Card) -> str:
    inputs = build.inputs()
    try:
        launches = plan_with(build.tile, build.kernel, inputs, inputs, card).launches
        kernels = {launch.kernel.__name__: compile_launch(launch, card) for launch in launches}
        scan = next(kernel for name, kernel in kernels.items() if name.startswith("scan"))
        return fault(read_machine_code(scan), card)
    except Exception as error:
        return f"does not compile: {type(error).__name__}: {' '.join(str(error).split())[-200:]}"


def _builds(contest: Contest, tile: Tile, place: int, card: Card, dtype: torch.dtype) -> Iterator[Build]:
    # The interpreter needs no compiled kernel, so a rehearsal compiles only what it must judge.
    if place or not card.interpreted:
        yield from (Build(contest.kernel, tile, case, dtype) for case in contest.cases)
    if place and not card.interpreted:
        # GPT-2's last tile needs a mask, which the contest's own shapes may not.
        yield Build(contest.kernel, tile, HeadCase(GPT2, contest.rows), dtype, extras=not contest.plain)


def _compile_all(builds: list[Build], card: Card, pool: Pool) -> dict[Build, str]:
    card = replace(card, interpreted=False)
    pending = {build: pool.apply_async(compile_build, (build, card)) for build in dict.fromkeys(builds)}
    faults = dict.fromkeys(pending, f"not compiled in {BUILD_SECONDS} s")
    for build, result in pending.items():
        with contextlib.suppress(multiprocessing.TimeoutError):
            faults[build] = result.get(BUILD_SECONDS)
    return faults
