"""The tables of a summary: its groups, and its loss by the length of context."""

from collections.abc import Iterator, Mapping, Sequence

from ppl.comparison import Comparison
from ppl.report.groups import macro_averages, perplexities
from ppl.report.notation import NO_FIGURE, fixed, interval
from ppl.report.tables import MOST_GROUPS, Table, group_name, largest_groups
from ppl.results import PositionBin, Result, exp


def breakdown_tables(outcome: Result | Comparison) -> Iterator[Table]:
    if isinstance(outcome, Result):
        for field, average in (outcome.macro_average or {}).items():
            yield _groups(field, (outcome.groups or {})[field], average)
        sides = {"Context": outcome}
    else:
        for field, groups in (outcome.groups or {}).items():
            yield _compared_groups(field, groups)
        sides = {"Base context": outcome.base, "Other context": outcome.other}
    for label, result in sides.items():
        if result.by_position:
            header = label, "Tokens", "Mean loss, nats", "Perplexity"
            yield Table(header, list(map(_position, result.by_position)))


def _groups(field: str, groups: Mapping[str, Result], average: Mapping[str, float | None]) -> Table:
    rows: list[Sequence[str]] = []
    for name in largest_groups({name: group.tokens for name, group in groups.items()}):
        group = groups[name]
        counts = f"{group.documents - group.empty_documents:,}", f"{group.tokens:,}"
        figures = fixed(group.perplexity), interval(group.interval), fixed(group.bits_per_byte)
        rows.append((group_name(name), *counts, *figures))
    perplexity, bits = fixed(average["perplexity"]), fixed(average["bits_per_byte"])
    rows += [*_rest(len(groups)), ("Macro average", "", "", perplexity, "", bits)]
    header = "Documents", "Tokens", "Perplexity", "95% interval", "Bits per byte"
    return Table((group_name(field), *header), rows)


def _compared_groups(field: str, groups: Mapping[str, Comparison]) -> Table:
    rows: list[Sequence[str]] = []
    for name in largest_groups({name: group.base.tokens for name, group in groups.items()}):
        group = groups[name]
        figures = *map(fixed, perplexities(group)), fixed(group.ratio), interval(group.ratio_interval)
        kl = NO_FIGURE if group.kl is None else f"{group.kl:.4g}"
        rows.append((group_name(name), f"{group.base.tokens:,}", *figures, kl, group.winner or NO_FIGURE))
    rows += [*_rest(len(groups)), ("Macro average", "", *map(fixed, macro_averages(groups)))]
    header = "Tokens", "Base", "Other", "Ratio", "95% interval", "Mean KL", "Winner"
    return Table((group_name(field), *header), rows)


def _position(bin: PositionBin) -> Sequence[str]:
    last = f" to {bin.last_context:,}" if bin.last_context > bin.context else ""
    return f"{bin.context:,}{last}", f"{bin.tokens:,}", fixed(bin.mean_nll), fixed(exp(bin.mean_nll))


def _rest(count: int) -> Iterator[Sequence[str]]:
    if count > MOST_GROUPS:
        yield (f"({count - MOST_GROUPS:,} more in --json)",)
