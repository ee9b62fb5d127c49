"""The tables that the terminal and the pages both show: by group and by position."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import nlargest

from ppl.report.characters import shorten_from_left
from ppl.report.notation import (
    NO_VALUE,
    format_fixed,
    format_interval,
    format_number,
    format_ratio,
    name_winner,
)
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.results.values import exp, mean
from ppl.table import Table

_MOST_GROUPS = 50
_MOST_IN_GROUP_NAME = 48


def tabulate_breakdowns(outcome: Result | Comparison) -> Iterator[Table]:
    """A summary's tables: the largest groups of each field, and each model's loss by the length of context."""
    for field, groups in (outcome.groups or {}).items():
        sizes = {name: (it.base if isinstance(it, Comparison) else it).tokens for name, it in groups.items()}
        yield _tabulate_groups(outcome, field, pick_largest(sizes), _MOST_GROUPS, format_fixed, format_fixed)
    if isinstance(outcome, Result):
        sides = {"Context": outcome}
    else:
        sides = {"Base context": outcome.base, "Other context": outcome.other}
    for label, result in sides.items():
        rows = []
        for bin in result.by_position or ():
            losses = format_fixed(bin.mean_nll), format_fixed(exp(bin.mean_nll))
            rows.append((format_contexts(bin.context, bin.last_context), f"{bin.tokens:,}", *losses))
        if rows:
            yield Table(rows, (label, "Tokens", "Mean loss, nats", "Perplexity"))
    if isinstance(outcome, Comparison) and outcome.kl_by_position:
        kls = [
            (format_contexts(it.context, it.last_context), f"{it.tokens:,}", f"{it.mean_kl:.4g}")
            for it in outcome.kl_by_position
        ]
        yield Table(kls, ("Context", "Tokens", "Mean KL"))


def tabulate_ranked_groups(outcome: Result | Comparison) -> Iterator[Table]:
    """A page's tables of groups, by perplexity or by ratio, highest first. Of very many, the middle is left out."""
    half = _MOST_GROUPS // 2
    for field, groups in (outcome.groups or {}).items():
        scores = {name: it.perplexity if isinstance(it, Result) else it.ratio for name, it in groups.items()}
        # Where both models give a token probability 0, the ratio is NaN, which cannot be sorted.
        names = sorted(
            scores, key=lambda name: 1.0 if math.isnan(scores[name]) else scores[name], reverse=True
        )
        del names[half:-half]
        if names:
            yield _tabulate_groups(outcome, field, names, half, format_number, format_ratio, name_winner)


def _tabulate_groups(
    outcome: Result | Comparison,
    field: str,
    shown: Sequence[str],
    gap_at: int,
    write: Callable[[float | None], str],
    write_ratio: Callable[[float], str],
    write_winner: Callable[[Comparison], str] = lambda pair: pair.winner or NO_VALUE,
) -> Table:
    """The groups that are `shown`, and the macro average of all. Row `gap_at` counts those that are left out."""
    rows: list[Sequence[str]] = []
    header: Sequence[str]
    if isinstance(outcome, Result):
        header = "Documents", "Tokens", "Perplexity", "95% interval", "Bits per byte"
        results = (outcome.groups or {})[field]
        for name in shown:
            result = results[name]
            counts = f"{result.documents - result.empty_documents:,}", f"{result.tokens:,}"
            perplexity = write(result.perplexity), format_interval(result.interval, write)
            rows.append((shorten_group_name(name), *counts, *perplexity, write(result.bits_per_byte)))
        average = (outcome.macro_average or {})[field]
        averages = ["", write(average["perplexity"]), "", write(average["bits_per_byte"])]
    else:
        header = "Tokens", "Base", "Other", "Ratio", "95% interval", "Mean KL", "Winner"
        pairs = (outcome.groups or {})[field]
        perplexities = {name: _get_perplexities(pair) for name, pair in pairs.items()}
        for name in shown:
            pair = pairs[name]
            sides = f"{pair.base.tokens:,}", *map(write, perplexities[name])
            ratio = write_ratio(pair.ratio), format_interval(pair.ratio_interval, write_ratio)
            kl = NO_VALUE if pair.kl is None else f"{pair.kl:.4g}"
            rows.append((shorten_group_name(name), *sides, *ratio, kl, write_winner(pair)))
        averages = [write(mean(list(side))) for side in zip(*perplexities.values(), strict=True)]
    if left_out := len((outcome.groups or {})[field]) - len(shown):
        rows.insert(gap_at, (f"({left_out:,} more in --json)",))
    return Table([*rows, ("Macro average", "", *averages)], (shorten_group_name(field), *header))


def _get_perplexities(pair: Comparison) -> list[float]:
    """Each model's perplexity, per token or per byte as they are compared."""
    return [it.byte_perplexity or math.nan if pair.per == "byte" else it.perplexity for it in pair.results]


def pick_largest(tokens: Mapping[str, int]) -> list[str]:
    """The groups that a table has room for, in their own order."""
    shown = set(nlargest(_MOST_GROUPS, tokens, key=tokens.__getitem__))
    return [name for name in tokens if name in shown]


def shorten_group_name(name: str) -> str:
    """A group's name. The end of a long one is kept, since that is where paths differ."""
    return shorten_from_left(name, _MOST_IN_GROUP_NAME)


def format_contexts(first: int, last: int) -> str:
    return f"{first:,} to {last:,}" if last > first else f"{first:,}"
