"""Compile every shipped tile for every known card, from the launcher's own plans. No GPU is needed.

python -m benchmarks.compile_report [--json]
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.machine_code import compile_launch, read_machine_code
from fused_logprobs import Head
from fused_logprobs.gpu import plan
from fused_logprobs.gpu.cards import KNOWN_CARDS, Card
from fused_logprobs.gpu.tiles import Job, Kernel, Tile, choose_tile, rules_for

PLANNERS: dict[Kernel, Any] = {
    "logprobs": plan.plan_logprobs,
    "stats": plan.plan_stats,
    "divergence": plan.plan_divergence,
}


@dataclass(frozen=True)
class Case:
    """Inputs of GPT-2's shape, whose vocabulary is no multiple of a tile."""

    card: Card
    kernel: Kernel
    dtype: torch.dtype
    rows: int = 8192
    aligned: bool = True
    extras: bool = False
    """Whether the head has a bias and a softcap. Of two heads, the second is then also wider."""
    weight_dtype: torch.dtype | None = None

    def tile(self) -> Tile:
        return choose_tile(self.card, Job(self.kernel, self.dtype, self.rows, 768, self.aligned))

    def launches(self) -> list[plan.Launch]:
        hidden = torch.empty(self.rows, 768, dtype=self.dtype, device="meta")
        targets = torch.empty(self.rows, dtype=torch.int64, device="meta")
        operands = [hidden, self._head(50257)]
        if self.kernel == "divergence":
            operands += [hidden, self._head(50304 if self.extras else 50257)]
        # The tile is passed in, so that Hopper's pointer tiles are compiled for rows that can be prefetched.
        launches = PLANNERS[self.kernel](*operands, targets, -100, self.card, lambda *_: self.tile()).launches
        if self.kernel == "logprobs":
            logits = torch.empty(2, self.rows // 2, 50257, dtype=self.dtype, device="meta")
            launches += plan.plan_logits(logits, targets, -100).launches
        return launches

    def _head(self, width: int) -> Head:
        weight = torch.empty(width, 768, dtype=self.weight_dtype or self.dtype, device="meta")
        return Head(weight, weight.new_empty(width), 0.5, 30.0) if self.extras else Head(weight)


def cases(card: Card) -> list[Case]:
    # Turing has no bfloat16.
    half = torch.float16 if card.arch == "sm_75" else torch.bfloat16
    by_tile = {}
    for rule in rules_for(card):
        for kernel in rule.kernels:
            dtype = half if rule.bits == 16 else torch.float32
            case = Case(card, kernel, dtype, rule.max_rows or 8192, aligned=rule.tile.tma)
            by_tile[kernel, dtype, case.tile()] = case
    found = list(by_tile.values())
    if card.arch in ("sm_80", "sm_90"):
        found += [Case(card, kernel, torch.float16, extras=True) for kernel in PLANNERS]
        found.append(Case(card, "logprobs", torch.float32, weight_dtype=half))
    return found


def compile_case(case: Case) -> list[dict[str, Any]]:
    return [
        {
            "arch": case.card.arch,
            "op": case.kernel,
            "kernel": launch.kernel.__name__,
            "dtype": str(case.dtype).removeprefix("torch."),
            "extras": case.extras,
            "tile": asdict(case.tile()),
            **asdict(read_machine_code(compile_launch(launch, case.card))),
        }
        for launch in case.launches()
    ]


def print_scans(rows: list[dict[str, Any]]) -> None:
    facts = ["shared_memory", "registers", "spilled_bytes", "tensor_cores", "prefetch"]
    table = Table("arch", "op", "dtype", "tile", *facts, box=None)
    for row in rows:
        if row["kernel"].startswith("scan"):
            tile = "{rows}×{columns}×{depth}".format(**row["tile"]) + " bias, cap" * row["extras"]
            table.add_row(row["arch"], row["op"], row["dtype"], tile, *(str(row[fact]) for fact in facts))
    Console(width=120).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print every kernel's facts, as JSON")
    parser.add_argument("--arch", action="append", help="only this architecture, such as sm_90")
    arguments = parser.parse_args()
    cards = [card for card in KNOWN_CARDS.values() if card.arch in (arguments.arch or [card.arch])]
    # The interpreter compiles nothing.
    os.environ.pop("TRITON_INTERPRET", None)
    with ProcessPoolExecutor(min(8, os.cpu_count() or 1), get_context("spawn")) as pool:
        compiled = pool.map(compile_case, [case for card in cards for case in cases(card)])
        rows = [row for case_rows in compiled for row in case_rows]
    if arguments.json:
        print(json.dumps(rows))
    else:
        print_scans(rows)


if __name__ == "__main__":
    main()
