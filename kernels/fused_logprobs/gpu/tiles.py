"""The static tile table: tiles.json, after any file that FUSED_LOGPROBS_TILES names."""

import fnmatch
import functools
import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from fused_logprobs.errors import InputError
from fused_logprobs.gpu.cards import Card

SHIPPED_TABLE = Path(__file__).with_name("tiles.json")
TABLE_VARIABLE = "FUSED_LOGPROBS_TILES"

Kernel = Literal["logprobs", "stats", "divergence"]


@dataclass(frozen=True)
class Tile:
    """A program holds `rows` × `columns` logits, and multiplies `depth` hidden features at a step."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    flatten: bool = False
    """Load the next tile's operands during this tile's softmax. Two heads of one hidden size then share a loop."""
    registers: int | None = None
    """A cap for each thread, so that two programs share a processor: one's softmax overlaps the other's matmul."""
    tf32x3: bool = False
    """Multiply float32 as three TF32 matmuls on tensor cores, which keeps its accuracy."""

    def operand_bytes(self, kernel: Kernel, itemsize: int) -> int:
        """The shared memory that the pipeline's buffers take. Without TMA one stage is often in registers."""
        buffers = self.stages if self.tma else max(1, self.stages - 1)
        heads = 2 if kernel == "divergence" and self.flatten else 1
        return (self.rows + self.columns) * self.depth * itemsize * buffers * heads


@dataclass(frozen=True)
class Problem:
    """What a tile is chosen for."""

    kernel: Kernel
    dtype: torch.dtype
    rows: int
    hidden_size: int
    tma_aligned: bool
    plain: bool = False
    """Whether no head has a bias or a softcap, which take more registers."""


@dataclass(frozen=True)
class Rule:
    """One line of the table. The first rule that covers a problem gives its tile."""

    archs: list[str]
    """Shell patterns, such as "sm_1??"."""
    kernels: list[Kernel]
    bits: int
    tile: Tile
    max_rows: int | None = None
    max_hidden_size: int | None = None
    measured: str | None = None
    """The card and date on which this tile won. Without it, the tile was chosen from compiled code."""
    plain: bool = False
    """Whether it covers plain heads alone."""

    def fitted_to(self, card: Card) -> "Rule":
        """This rule, for those of its kernels whose buffers fit the card."""
        sizes = {kernel: self.tile.operand_bytes(kernel, self.bits // 8) for kernel in self.kernels}
        return replace(self, kernels=[kernel for kernel, size in sizes.items() if size <= card.shared_memory])

    def covers(self, problem: Problem) -> bool:
        return (
            problem.kernel in self.kernels
            and problem.dtype.itemsize * 8 == self.bits
            and problem.rows <= (self.max_rows or problem.rows)
            and problem.hidden_size <= (self.max_hidden_size or problem.hidden_size)
            and (problem.tma_aligned or not self.tile.tma)
            and (problem.plain or not self.plain)
        )


@dataclass(frozen=True)
class TorchRule:
    """A line that names the torch backend for a card, unless a `Rule` for that card and `bits` comes before it."""

    archs: list[str]
    bits: int
    measured: str | None = None
    backend: Literal["torch"] = "torch"


Table = list[Rule | TorchRule]


def choose_tile(card: Card, problem: Problem) -> Tile:
    for rule in rules_for(card):
        if rule.covers(problem):
            return rule.tile
    raise InputError(f'No tile fits {card.arch} for {problem.dtype}. Use the "torch" backend.')


@functools.cache
def has_tiles(card: Card, dtype: torch.dtype) -> bool:
    """Whether every kernel has a tile on this card, for inputs of any size and alignment."""
    kernels: tuple[Kernel, ...] = ("logprobs", "stats", "divergence")
    problems = [Problem(kernel, dtype, 2**31, 2**31, tma_aligned=False) for kernel in kernels]
    return all(any(rule.covers(problem) for rule in rules_for(card)) for problem in problems)


def prefers_torch(card: Card, dtype: torch.dtype) -> bool:
    first = next((rule for rule in table_for(card) if rule.bits == dtype.itemsize * 8), None)
    return isinstance(first, TorchRule)


def rules_for(card: Card) -> list[Rule]:
    return [rule for rule in table_for(card) if isinstance(rule, Rule)]


@functools.cache
def table_for(card: Card) -> Table:
    own_table = os.environ.get(TABLE_VARIABLE)
    table = (read_rules(Path(own_table)) if own_table else []) + read_rules(SHIPPED_TABLE)
    own = [rule for rule in table if any(fnmatch.fnmatchcase(card.arch, pattern) for pattern in rule.archs)]
    fitted = [rule if isinstance(rule, TorchRule) else rule.fitted_to(card) for rule in own]
    return [rule for rule in fitted if isinstance(rule, TorchRule) or rule.kernels]


def write_rules(path: Path, rules: Table) -> None:
    """One rule a line, without the fields that are unset."""

    def set_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if value}

    lines = [json.dumps(asdict(rule, dict_factory=set_fields)) for rule in rules]
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def read_rules(path: Path) -> Table:
    try:
        return [_parse_rule(line) for line in json.loads(path.read_text())]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{path} is not a tile table ({error}). Unset {TABLE_VARIABLE}, or point it to the "
            "tiles.json that `python -m benchmarks` writes."
        ) from error


def _parse_rule(line: dict[str, Any]) -> Rule | TorchRule:
    if "backend" in line and line["backend"] == "torch":
        return TorchRule(**line)
    fields: dict[str, Any] = line | {"tile": Tile(**line["tile"])}
    return Rule(**fields)
