"""The groups of a result or a comparison, in the order in which the page lists them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ppl.comparison import Comparison
from ppl.results import Result

_MOST_AT_EACH_END = 25

Group = Result | Comparison


@dataclass(frozen=True)
class GroupTable:
    """One field's groups, by perplexity or by ratio, highest first. Of very many, the middle is left out."""

    field: str
    highest: list[tuple[str, Group]]
    left_out: int
    lowest: list[tuple[str, Group]]
    # Each model's macro average of the perplexity, by the token or by the byte as the page has it.
    averages: list[float]

    @classmethod
    def of(cls, field: str, groups: Mapping[str, Group]) -> "GroupTable":
        ranked = sorted(groups.items(), key=lambda named: _figure(named[1]), reverse=True)
        highest, rest = ranked[:_MOST_AT_EACH_END], ranked[_MOST_AT_EACH_END:]
        lowest = rest[-_MOST_AT_EACH_END:]
        return cls(field, highest, len(rest) - len(lowest), lowest, macro_averages(groups))


def macro_averages(groups: Mapping[str, Group]) -> list[float]:
    """Each model's plain mean of `perplexities`."""
    return [sum(column) / len(column) for column in zip(*map(perplexities, groups.values()), strict=True)]


def perplexities(group: Group) -> list[float]:
    """Each model's, in the chunk by which they can be compared."""
    if isinstance(group, Result):
        return [group.perplexity]
    sides = group.base, group.other
    return [side.byte_perplexity or math.nan if group.per == "byte" else side.perplexity for side in sides]


def _figure(group: Group) -> float:
    """Where both models give a token probability 0, the ratio is NaN, which cannot be sorted."""
    figure = group.perplexity if isinstance(group, Result) else group.ratio
    return 1.0 if math.isnan(figure) else figure
