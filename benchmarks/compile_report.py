"""Compile every shipped tile for every known card, from the launcher's own plans. No GPU is needed.

python -m benchmarks.compile_report [--json]
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.support.machine_code import compile_launch, read_machine_code
from fused_logprobs import Head
from fused_logprobs.gpu import plan
from fused_logprobs.gpu.cards import KNOWN_CARDS, Card
from fused_logprobs.gpu.tiles import Kernel, Problem, Tile, choose_tile, rules_for

PLANNERS: dict[Kernel, Any] = {
    "logprobs": plan.plan_logprobs,
    "stats": plan.plan_stats,
    "divergence": plan.plan_divergence,
}


@dataclass(frozen=True)
class Variant:
    """By default, inputs of GPT-2's shape, whose vocabulary is no multiple of a tile."""

    card: Card
    kernel: Kernel
    dtype: torch.dtype
    rows: int = 8192
    aligned: bool = True
    extras: bool = False
    """Whether the head has a bias and a softcap. Of two heads, the second is then also wider."""
    weight_dtype: torch.dtype | None = None
    hidden_size: int = 768
    vocab_size: int = 50257
    other_hidden_size: int | None = None
    """The second head's, if it differs from the first's."""
    variance: bool = False

    def tile(self) -> Tile:
        return choose_tile(
            self.card,
            Problem(self.kernel, self.dtype, self.rows, self.hidden_size, self.aligned, not self.extras),
        )

    def launches(self) -> list[plan.Launch]:
        targets = torch.empty(self.rows, dtype=torch.int64, device="meta")
        operands = self._operands(self.hidden_size, self.vocab_size)
        if self.kernel == "divergence":
            operands += self._operands(
                self.other_hidden_size or self.hidden_size, self.vocab_size + 47 * self.extras
            )
        # The tile is passed in, so that Hopper's pointer tiles are compiled for rows that can be prefetched.
        planner = partial(plan.plan_stats, variance=True) if self.variance else PLANNERS[self.kernel]
        launches = planner(*operands, targets, -100, self.card, lambda *_: self.tile()).launches
        if self.kernel == "logprobs":
            logits = torch.empty(2, self.rows // 2, self.vocab_size, dtype=self.dtype, device="meta")
            launches += plan.plan_logits(logits, targets, -100).launches
        return launches

    def _operands(self, hidden_size: int, width: int) -> tuple[torch.Tensor, Head]:
        hidden = torch.empty(self.rows, hidden_size, dtype=self.dtype, device="meta")
        weight = hidden.new_empty(width, hidden_size, dtype=self.weight_dtype or self.dtype)
        return hidden, Head(weight, weight.new_empty(width), 0.5, 30.0) if self.extras else Head(weight)


def variants(card: Card) -> list[Variant]:
    by_tile = {}
    for rule in rules_for(card):
        for kernel in rule.kernels:
            dtype = torch.bfloat16 if rule.bits == 16 else torch.float32
            variant = Variant(card, kernel, dtype, rule.max_rows or 8192, aligned=rule.tile.tma)
            # A tuned table tells deep heads from shallow ones, and plain heads from the others.
            for each in (variant, replace(variant, hidden_size=4096), replace(variant, extras=True)):
                by_tile.setdefault((kernel, dtype, each.tile()), each)
    found = list(by_tile.values())
    if card.arch in ("sm_80", "sm_90"):
        found += [Variant(card, kernel, torch.float16, extras=True) for kernel in PLANNERS]
        found += [replace(each, variance=True) for each in found if each.kernel == "stats"]
        found.append(Variant(card, "logprobs", torch.float32, weight_dtype=torch.bfloat16))
        # Llama 3's vocabulary is a multiple of every tile, so the mask of the last one is compiled out.
        found.append(Variant(card, "logprobs", torch.bfloat16, hidden_size=4096, vocab_size=128256))
    if card.arch == "sm_90":
        # Two heads share a loop only if their hidden sizes are equal.
        found.append(Variant(card, "divergence", torch.bfloat16, other_hidden_size=512))
    if card.arch == "sm_75":
        # Turing's own 16-bit type.
        found.append(Variant(card, "logprobs", torch.float16))
    return found


def compile_variant(variant: Variant) -> list[dict[str, Any]]:
    return [
        {
            "arch": variant.card.arch,
            "op": variant.kernel,
            "kernel": launch.kernel.__name__,
            "dtype": str(variant.dtype).removeprefix("torch."),
            "extras": variant.extras,
            "variance": variant.variance,
            "one_hidden_size": variant.other_hidden_size is None,
            "tile": asdict(variant.tile()),
            **asdict(read_machine_code(compile_launch(launch, variant.card))),
        }
        for launch in variant.launches()
    ]


def print_scans(rows: list[dict[str, Any]]) -> None:
    facts = ["shared_memory", "registers", "spilled_bytes", "tensor_cores", "prefetch"]
    table = Table("arch", "op", "dtype", "tile", *facts, box=None)
    for row in rows:
        if row["kernel"].startswith("scan"):
            tile = "{rows}×{columns}×{depth}".format(**row["tile"]) + " bias, cap" * row["extras"]
            op = row["op"] + ", variance" * row["variance"]
            table.add_row(row["arch"], op, row["dtype"], tile, *(str(row[fact]) for fact in facts))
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
        compiled = pool.map(compile_variant, [variant for card in cards for variant in variants(card)])
        rows = [row for variant_rows in compiled for row in variant_rows]
    if arguments.json:
        print(json.dumps(rows))
    else:
        print_scans(rows)


if __name__ == "__main__":
    main()
