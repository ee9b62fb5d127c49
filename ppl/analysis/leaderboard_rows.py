"""Rank models against one base, by KL or by loss, and find the pairs that are tied."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from ppl.core.intervals import BlockSums, Per, mean_interval
from ppl.core.signature import signature_fields
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.results.values import json_ready

MEASURES = ("kl", "perplexity")
# A model counts as near the base up to this ratio of perplexities.
NEAR_RATIO = 1.02
_ROUNDING = 1e-9
# Below this many bits a model is quantized, even if an earlier release did not record how.
_LEAST_PLAIN_BITS = 12
# Converting a model to another 16-bit type stays below this KL, and training does not.
_MOST_KL_OF_CONVERSION = 0.002
# A number with a unit is no step, as in ckpt-4bit, ckpt-4-bit or checkpoint-1.5B.
_STEP = re.compile(
    r"(?:checkpoint|ckpt|step|(?<![a-z])iter(?:ation)?)[-_=]?(\d{1,12})(?![a-z\d]|\.\d|[-_ ](?:bit|bpw))",
    re.IGNORECASE,
)
_OF_RESULT = ("model_bytes", "bits_per_weight", "perplexity", "bits_per_byte", "tokens")
_OF_COMPARISON = (
    *("per", "ratio", "ratio_interval", "kl", "kl_interval", "kl_percentiles"),
    *("top1_agreement", "delta_p_mean", "delta_p_rms"),
)


@dataclass(frozen=True)
class LeaderboardRow:
    """One row of a leaderboard. The base has no comparison, and a model that failed has only its error."""

    model: str
    result: Result | None = None
    comparison: Comparison | None = None
    error: str | None = None
    # From 1. The noise floor has none, and nor has a model that lacks the measure.
    rank: int | None = None
    # The ranks of the models whose gap to this one has a paired 95% interval that holds 0, or no interval.
    tied_with: tuple[int, ...] = ()
    is_noise_floor: bool = False
    # Whether `model` is a path, which a model card must not show.
    is_local: bool = False
    # The version of fused-ppl that scored it, if that was recorded.
    version: str | None = None
    # The training step in its name, if the names on its leaderboard have two or more.
    step: int | None = None

    @property
    def is_base(self) -> bool:
        return self.result is not None and self.comparison is None

    @property
    def is_by_byte(self) -> bool:
        return self.comparison is not None and self.comparison.per == "byte"

    @property
    def tied_with_above(self) -> bool:
        return self.rank is not None and self.rank - 1 in self.tied_with

    @property
    def kl(self) -> float | None:
        return self.comparison.kl if self.comparison else 0.0 if self.is_base else None

    @property
    def dtype(self) -> str | None:
        return signature_fields(self.result.signature).get("dtype") if self.result else None

    @property
    def warnings(self) -> tuple[str, ...]:
        return () if self.result is None else self.result.warnings

    def to_dict(self) -> dict[str, Any]:
        """The row's metrics, ready for strict JSON. Every row has the same keys."""

        def take(source: object, *names: str) -> dict[str, Any]:
            return {name: getattr(source, name, None) for name in names}

        return json_ready(
            take(self, "rank", "model", "is_base", "tied_with_above")
            | take(self.result, *_OF_RESULT)
            | take(self.comparison, *_OF_COMPARISON)
            | take(self, "error", "warnings", "tied_with", "is_noise_floor", "dtype", "step")
            | take(self.result, "quantization", "mean_nll")
        )


@dataclass(frozen=True)
class Ranking:
    """The rows of a leaderboard, and what follows from them."""

    base: Result
    # All the models and the base, best first.
    rows: tuple[LeaderboardRow, ...]
    # The measure that ranks: "kl" or "perplexity".
    rank_by: str
    # The name of the text, without its folder. Python objects have none.
    text: str | None
    group_by: tuple[str, ...]
    # Whether only each chat's last assistant turn was scored.
    last_turn: bool
    # The local folders that a warning may name.
    private_folders: tuple[str, ...]

    @property
    def noise_floor(self) -> Comparison | None:
        """The base in bfloat16 against the base, if that was asked for."""
        return next((row.comparison for row in self.rows if row.is_noise_floor), None)

    @property
    def ties(self) -> list[tuple[str, str]]:
        """Every pair of models that the measure cannot tell apart, the better one first."""
        pairs = combinations(self.rows, 2)
        return [(first.model, second.model) for first, second in pairs if second.rank in first.tied_with]

    @property
    def sized_rows(self) -> list[LeaderboardRow]:
        """The whole models that have a size and the base's tokens, smallest first. An adapter is no whole model."""
        sizes = [
            (row.result.model_bytes, row)
            for row in self.rows
            if row.rank and row.result and row.result.model_bytes and row.result.bits_per_weight
        ]
        return [row for _, row in sorted(sizes, key=lambda each: each[0]) if not row.is_by_byte]

    @property
    def smallest_near_base(self) -> LeaderboardRow | None:
        """The smallest model, other than the base, whose perplexity is at most 2% above the base's."""
        return next(
            (it for it in self.sized_rows if it.comparison and it.comparison.ratio <= NEAR_RATIO), None
        )


@dataclass(frozen=True)
class Entry:
    """A row without its rank. Unless it is the base, it has its loss, the base's and its KL by block."""

    board_row: LeaderboardRow
    blocks: BlockSums | None = None
    base_blocks: BlockSums | None = None
    kl_blocks: BlockSums | None = None
    has_base_shape: bool = True


def find_last_step(name: str) -> re.Match[str] | None:
    """The last step number in a model's name. An earlier one, as in step1000-sft/checkpoint-200, names the run."""
    return next(reversed(list(_STEP.finditer(name))), None)


def _list_steps(rows: Sequence[LeaderboardRow]) -> list[int | None]:
    """Each row's step. A number that all names share, as copies of SPPO-Iter3 do, is part of the model's name."""
    steps = [found and int(found[1]) for found in (find_last_step(row.model) for row in rows)]
    return steps if len(set(steps) - {None}) > 1 else [None] * len(rows)


def choose_measure(entries: Sequence[Entry]) -> str:
    """KL for quantized copies of the base, which should match it and not beat it. Otherwise perplexity."""
    candidates = [it for it in entries if it.board_row.comparison and not it.board_row.is_noise_floor]
    rows = [entry.board_row for entry in candidates]
    are_copies = all(entry.has_base_shape for entry in candidates) and all(
        row.kl is not None and (_is_quantized(row) or row.kl < _MOST_KL_OF_CONVERSION) for row in rows
    )
    is_series = any(_list_steps(rows))
    return "kl" if are_copies and any(map(_is_quantized, rows)) and not is_series else "perplexity"


def _is_quantized(row: LeaderboardRow) -> bool:
    """An adapter has no bits per weight, and is no copy even if its base is quantized."""
    if row.result is None or row.result.bits_per_weight is None:
        return False
    return row.result.quantization is not None or row.result.bits_per_weight < _LEAST_PLAIN_BITS


def ranked(entries: Sequence[Entry], rank_by: str) -> tuple[LeaderboardRow, ...]:
    """The rows of a leaderboard: the best model first, and the failures last.

    Each loss is taken less the base's on the same bytes, since a model with another tokenizer scores the first
    token of each document, which the others may leave out.
    """
    per: Per = "bytes" if any(entry.board_row.is_by_byte for entry in entries) else "tokens"
    by_kl = rank_by == "kl"
    scored = sorted((each for each in entries if each.board_row.result), key=lambda each: _order(each, per))
    if by_kl:
        scored.sort(key=lambda it: (it.board_row.kl is None, not it.board_row.is_base, it.board_row.kl or 0))
    rows = [entry.board_row for entry in scored]
    rows = [replace(row, step=step) for row, step in zip(rows, _list_steps(rows), strict=True)]
    places = [at for at, row in enumerate(rows) if not (row.is_noise_floor or (by_kl and row.kl is None))]
    ties: dict[int, list[int]] = {at: [] for at in places}
    for (rank, at), (later_rank, later) in combinations(enumerate(places, 1), 2):
        if _is_kl_tie(scored[at], scored[later]) if by_kl else _is_loss_tie(scored[at], scored[later], per):
            ties[at].append(later_rank)
            ties[later].append(rank)
    for rank, at in enumerate(places, 1):
        rows[at] = replace(rows[at], rank=rank, tied_with=tuple(ties[at]))
    return (*rows, *(entry.board_row for entry in entries if entry.board_row.result is None))


def _order(entry: Entry, per: Per) -> tuple[float, float]:
    """The sort key. Against a base of infinite loss, all gaps are alike, and each model's own loss decides."""
    result = entry.board_row.result
    assert result is not None
    return _gap(entry, per), result.nll / getattr(result, per)


def _gap(entry: Entry, per: Per) -> float:
    if (comparison := entry.board_row.comparison) is None:
        return 0.0
    base, other = (side.nll / getattr(side, per) for side in (comparison.base, comparison.other))
    return math.inf if math.isnan(other - base) else other - base


def _is_loss_tie(first: Entry, second: Entry, per: Per) -> bool:
    added, subtracted = (second.blocks, first.base_blocks), (second.base_blocks, first.blocks)
    interval = mean_interval(list(filter(None, added)), list(filter(None, subtracted)), per)
    if interval is None:
        return math.isinf(_gap(first, per)) == math.isinf(_gap(second, per))
    # The same model twice differs only by the rounding of this sum.
    return interval[0] <= _ROUNDING and interval[1] >= -_ROUNDING


def _is_kl_tie(better: Entry, worse: Entry) -> bool:
    blocks = [it.kl_blocks for it in (better, worse) if it.kl_blocks and it.kl_blocks.interval()]
    if len(blocks) == 2 and (paired := mean_interval(blocks[1:], blocks[:1], "tokens")):
        return paired[0] <= _ROUNDING
    # The base's KL is exactly 0. A row of an earlier release has no KL by block, but only its own interval.
    rows = better.board_row, worse.board_row
    first, second = (row.comparison.kl_interval if row.comparison else (0.0, 0.0) for row in rows)
    if first is None or second is None:
        return (rows[0].kl == math.inf) == (rows[1].kl == math.inf)
    return second[0] - first[1] <= _ROUNDING
