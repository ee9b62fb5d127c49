"""Rank models by their loss against one base, and find the neighbours that are tied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ppl.core.intervals import BlockSums, Per, mean_interval
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.results.values import json_ready

_ROUNDING = 1e-9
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
    # From 1, for the lowest loss.
    rank: int | None = None
    # Whether the paired 95% interval of its gap to the row above holds 0, or there is no interval.
    tied_with_above: bool = False

    @property
    def is_base(self) -> bool:
        return self.result is not None and self.comparison is None

    @property
    def is_by_byte(self) -> bool:
        return self.comparison is not None and self.comparison.per == "byte"

    @property
    def warnings(self) -> tuple[str, ...]:
        return () if self.result is None else self.result.warnings

    def to_dict(self) -> dict[str, Any]:
        """The row's metrics, ready for strict JSON. Every row has the same keys."""
        scores = {name: getattr(self, name) for name in ("rank", "model", "is_base", "tied_with_above")}
        scores |= {name: getattr(self.result, name, None) for name in _OF_RESULT}
        scores |= {name: getattr(self.comparison, name, None) for name in _OF_COMPARISON}
        return json_ready(scores | {"error": self.error, "warnings": self.warnings})


@dataclass(frozen=True)
class Entry:
    """A row without its rank, with the sums by block of its model and of the base on the same bytes."""

    board_row: LeaderboardRow
    blocks: BlockSums | None = None
    base_blocks: BlockSums | None = None


def ranked(entries: Sequence[Entry]) -> tuple[LeaderboardRow, ...]:
    """The rows of a leaderboard: the best model first, and the failures last.

    Each loss is taken less the base's on the same bytes, since a model with another tokenizer scores the first
    token of each document, which the others may leave out.
    """
    per: Per = "bytes" if any(entry.board_row.is_by_byte for entry in entries) else "tokens"
    scored = sorted((each for each in entries if each.board_row.result), key=lambda each: _order(each, per))
    board_rows = [
        replace(entry.board_row, rank=at + 1, tied_with_above=at > 0 and _is_tie(scored[at - 1], entry, per))
        for at, entry in enumerate(scored)
    ]
    return (*board_rows, *(entry.board_row for entry in entries if entry.board_row.result is None))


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


def _is_tie(first: Entry, second: Entry, per: Per) -> bool:
    added, subtracted = (second.blocks, first.base_blocks), (second.base_blocks, first.blocks)
    interval = mean_interval(list(filter(None, added)), list(filter(None, subtracted)), per)
    if interval is None:
        return math.isinf(_gap(first, per)) == math.isinf(_gap(second, per))
    # The same model twice differs only by the rounding of this sum.
    return interval[0] <= _ROUNDING and interval[1] >= -_ROUNDING
