"""The static tile table: tiles.json, after any file that FUSED_LOGPROBS_TILES names."""

import fnmatch
import functools
import json
import os
from dataclasses import asdict, dataclass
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
    """Load the next tile's operands during this tile's softmax."""
    registers: int | None = None
    """A cap for each thread, so that two programs can share a processor."""
    tf32x3: bool = False
    """Multiply float32 as three TF32 products on tensor cores, which keeps its accuracy."""

    def operand_bytes(self, itemsize: int) -> int:
        """The shared memory that the pipeline's buffers take. Without TMA one stage is often in registers."""
        buffers = self.stages if self.tma else max(1, self.stages - 1)
        return (self.rows + self.columns) * self.depth * itemsize * buffers


@dataclass(frozen=True)
class Job:
    """What a tile is chosen for."""

    kernel: Kernel
    dtype: torch.dtype
    rows: int
    hidden_size: int
    tma_aligned: bool


@dataclass(frozen=True)
class Rule:
    """One line of the table. The first rule that covers a job gives its tile."""

    archs: list[str]
    """Shell patterns, such as "sm_1??"."""
    kernels: list[Kernel]
    bits: int
    tile: Tile
    max_rows: int | None = None
    max_hidden_size: int | None = None
    measured: str | None = None
    """The card and date on which this tile won. Without it, the tile was chosen from compiled code."""

    def serves(self, card: Card) -> bool:
        return (
            any(fnmatch.fnmatchcase(card.arch, pattern) for pattern in self.archs)
            and self.tile.operand_bytes(self.bits // 8) <= card.shared_memory
        )

    def covers(self, job: Job) -> bool:
        return (
            job.kernel in self.kernels
            and job.dtype.itemsize * 8 == self.bits
            and job.rows <= (self.max_rows or job.rows)
            and job.hidden_size <= (self.max_hidden_size or job.hidden_size)
            and (job.tma_aligned or not self.tile.tma)
        )


def choose_tile(card: Card, job: Job) -> Tile:
    for rule in rules_for(card):
        if rule.covers(job):
            return rule.tile
    raise InputError(f'No tile fits {card.arch} for {job.dtype}. Use the "torch" backend.')


@functools.cache
def has_tiles(card: Card, dtype: torch.dtype) -> bool:
    """Whether every kernel has a tile on this card, for inputs of any size and alignment."""
    kernels: tuple[Kernel, ...] = ("logprobs", "stats", "divergence")
    jobs = [Job(kernel, dtype, 2**31, 2**31, tma_aligned=False) for kernel in kernels]
    return all(any(rule.covers(job) for rule in rules_for(card)) for job in jobs)


@functools.cache
def rules_for(card: Card) -> list[Rule]:
    own_table = os.environ.get(TABLE_VARIABLE)
    rules = (read_rules(Path(own_table)) if own_table else []) + read_rules(SHIPPED_TABLE)
    return [rule for rule in rules if rule.serves(card)]


def write_rules(path: Path, rules: list[Rule]) -> None:
    """One rule a line, without the fields that are unset."""

    def set_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if value}

    lines = [json.dumps(asdict(rule, dict_factory=set_fields)) for rule in rules]
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def read_rules(path: Path) -> list[Rule]:
    try:
        return [Rule(**line | {"tile": Tile(**line["tile"])}) for line in json.loads(path.read_text())]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{path} is not a tile table ({error}). Unset {TABLE_VARIABLE}, or point it to the "
            "tiles.json that `python -m benchmarks` writes."
        ) from error
