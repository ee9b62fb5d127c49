"""The tables of a summary: its groups, and its loss by the length of context."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, TypeVar

from rich.cells import cell_len
from typer import Option

from ppl.comparison import Comparison
from ppl.report.characters import printable
from ppl.results import Interval, Result, exp

_MOST_ROWS = 50
_LONGEST_NAME = 48

ByPosition = Annotated[
    bool, Option("--by-position", help="Give the loss by the length of context.", rich_help_panel="Output")
]
Cells = Sequence[str]
Group = TypeVar("Group", Result, Comparison)


def tables(outcome: Result | Comparison) -> Iterator[str]:
    """As lines of text, with an empty one before each table."""
    for field in outcome.groups or ():
        rows = _groups(outcome, field) if isinstance(outcome, Result) else _compared_groups(outcome, field)
        yield from _aligned(list(rows))
    sides = {"": outcome} if isinstance(outcome, Result) else {"Base ": outcome.base, "Other ": outcome.other}
    for side, result in sides.items():
        if result.by_position:
            yield from _aligned(list(_positions(result, side)))


def _groups(result: Result, field: str) -> Iterator[Cells]:
    assert result.groups
    assert result.macro_average
    yield field, "Documents", "Tokens", "Perplexity", "95% interval", "Bits per byte"
    for name, group in _largest(result.groups[field]):
        figures = _figure(group.perplexity), _interval(group.interval), _figure(group.bits_per_byte)
        yield name, f"{group.documents - group.empty_documents:,}", f"{group.tokens:,}", *figures
    yield from _rest(len(result.groups[field]))
    average = result.macro_average[field]
    yield "Macro average", "", "", _figure(average["perplexity"]), "", _figure(average["bits_per_byte"])


def _compared_groups(comparison: Comparison, field: str) -> Iterator[Cells]:
    assert comparison.groups
    measure = "perplexity" if comparison.per == "token" else "byte_perplexity"
    yield field, "Tokens", "Base", "Other", "Ratio", "95% interval", "Mean KL", "Winner"
    groups = comparison.groups[field]
    for name, group in _largest(groups):
        sides = (_figure(getattr(side, measure)) for side in (group.base, group.other))
        ratio = _figure(group.ratio), _interval(group.ratio_interval)
        kl = "-" if group.kl is None else f"{group.kl:.4g}"
        yield name, f"{group.base.tokens:,}", *sides, *ratio, kl, group.winner or "-"
    yield from _rest(len(groups))
    averages = (
        sum(getattr(getattr(group, side), measure) for group in groups.values()) / len(groups)
        for side in ("base", "other")
    )
    yield "Macro average", "", *map(_figure, averages)


def _positions(result: Result, side: str) -> Iterator[Cells]:
    yield f"{side}context".capitalize(), "Tokens", "Mean loss, nats", "Perplexity"
    for bin in result.by_position or ():
        last = f" to {bin.last_context:,}" if bin.last_context > bin.context else ""
        yield f"{bin.context:,}{last}", f"{bin.tokens:,}", _figure(bin.mean_nll), _figure(exp(bin.mean_nll))


def _largest(groups: Mapping[str, Group]) -> list[tuple[str, Group]]:
    """The groups that are shown, in their own order."""
    tokens = {name: (it if isinstance(it, Result) else it.base).tokens for name, it in groups.items()}
    shown = set(sorted(groups, key=tokens.__getitem__, reverse=True)[:_MOST_ROWS])
    return [(name, group) for name, group in groups.items() if name in shown]


def _rest(count: int) -> Iterator[Cells]:
    if count > _MOST_ROWS:
        yield (f"({count - _MOST_ROWS:,} more in --json)",)


def _aligned(rows: list[Cells]) -> Iterator[str]:
    rows = [(_name(name), *cells, *[""] * (len(rows[0]) - 1 - len(cells))) for name, *cells in rows]
    first, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    yield ""
    for name, *cells in rows:
        yield "  ".join([name + " " * (first - cell_len(name)), *map(str.rjust, cells, widths)]).rstrip()


def _name(name: str) -> str:
    """The end of a long one is kept, since that is where paths differ."""
    name = printable(name.replace("\n", "\\n").replace("\t", "\\t"))
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if value < 1e9 else f"{value:.4e}"


def _interval(interval: Interval | None) -> str:
    return "-" if interval is None else " to ".join(map(_figure, interval))
