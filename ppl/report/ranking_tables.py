"""A leaderboard as tables of text, which the terminal, Markdown and the page all show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ppl.analysis.standings import Standing
from ppl.comparison import Comparison
from ppl.report.characters import printable, shortened_from_left
from ppl.report.notation import NO_FIGURE, counted, figure
from ppl.results import Interval, binary_units

_TIE = "≈"
_MOST_GROUPS = 50
_MOST_IN_GROUP_NAME = 48
_PERCENTILES = {"50": "Median", "99": "99%", "99.9": "99.9%", "100": "Max"}


@dataclass(frozen=True)
class Table:
    """Every cell is printable. The first `names` columns hold names, and the others figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1


def tables(standings: Sequence[Standing]) -> Iterator[Table]:
    yield _ranking(standings)
    compared = {each.rank: (name(each), each.comparison) for each in standings if each.comparison}
    if rows := [(label, *_divergence(each)) for label, each in compared.values() if each.kl is not None]:
        header = "Mean KL", "95% interval", *_PERCENTILES.values(), "Top-1", "Mean Δp", "RMS Δp"
        yield Table("Divergence from the base", ("Model", *header), rows)
    for field in next((each.groups or () for _, each in compared.values()), ()):
        yield _groups(field, list(compared.values()))


def notes(standings: Sequence[Standing]) -> Iterator[str]:
    """Sentences that go under the tables. They are printable too."""
    if any(each.tied_with_above for each in standings):
        has_intervals = any(each.comparison and each.comparison.ratio_interval for each in standings)
        yield f"{_TIE} marks a model that cannot be told from the one above it" + (
            ", by the paired 95% interval." if has_intervals else ": an interval needs about 5 KB of text."
        )
    if by_byte := next((each.comparison for each in standings if each.is_by_byte), None):
        yield (
            "A model with another tokenizer has its ratio per byte, and no KL. All are ranked by their bits per byte "
            f"less the base's on the same bytes. On every byte, the base has {figure(by_byte.base.bits_per_byte, 5)}."
        )
    for each in standings:
        if each.error is not None:
            yield printable(f"{each.model} failed: {each.error}")


def name(standing: Standing) -> str:
    return printable(standing.model) + " (base)" * standing.is_base


def _ranking(standings: Sequence[Standing]) -> Table:
    has_bytes = any(each.is_by_byte for each in standings)
    header = [
        "Rank",
        "Model",
        "Size",
        "Bits/weight",
        "Perplexity",
        *["Bits/byte"] * has_bytes,
        "Ratio",
        "95% interval",
    ]
    rows = []
    for each in standings:
        if (result := each.result) is None:
            rows.append(["failed", name(each), *[NO_FIGURE] * (len(header) - 2)])
            continue
        rows.append(
            [
                f"{each.rank} {_TIE}" if each.tied_with_above else str(each.rank),
                name(each),
                NO_FIGURE if result.model_bytes is None else binary_units(result.model_bytes),
                NO_FIGURE if result.bits_per_weight is None else f"{result.bits_per_weight:.2f}",
                # Its tokens are not the base's, so its perplexity would mislead beside the others.
                NO_FIGURE if each.is_by_byte else _fixed(result.perplexity),
                *[figure(result.bits_per_byte, 5)] * has_bytes,
                *((NO_FIGURE, NO_FIGURE) if each.comparison is None else _ratio(each.comparison)),
            ]
        )
    return Table("Ranking", header, rows, names=2)


def _ratio(comparison: Comparison) -> tuple[str, str]:
    unit = " per byte" * (comparison.per == "byte")
    return _fixed(comparison.ratio) + unit, _interval(comparison.ratio_interval, _fixed)


def _divergence(comparison: Comparison) -> Iterator[str]:
    yield _kl(comparison.kl)
    yield _interval(comparison.kl_interval, _kl)
    yield from (_kl((comparison.kl_percentiles or {}).get(percent)) for percent in _PERCENTILES)
    yield f"{comparison.top1_agreement:.2%}"
    yield f"{comparison.delta_p_mean:+.3%}"
    yield f"{comparison.delta_p_rms:.3%}"


def _groups(field: str, compared: Sequence[tuple[str, Comparison]]) -> Table:
    """The largest groups, each with every model, and then each model's plain mean over all the groups."""
    by_model = [(label, (each.groups or {}).get(field, {})) for label, each in compared]
    sizes = {value: group.base.tokens for _, groups in by_model for value, group in groups.items()}
    shown = set(sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_GROUPS])
    rows = [
        (shortened_from_left(value, _MOST_IN_GROUP_NAME), label, *_of_group(groups[value]))
        for value in sizes
        for label, groups in by_model
        if value in shown and value in groups
    ]
    for label, groups in by_model:
        means = (_mean([each(group) for group in groups.values()]) for each in _AVERAGED)
        perplexity, bits, kl = means
        rows.append(("Macro average", label, "", _fixed(perplexity), figure(bits, 5), "", "", _kl(kl)))
    title = f"By {printable(field)}"
    if len(sizes) > len(shown):
        title += f": the largest {len(shown)} of {counted(len(sizes), 'group')}"
    header = "Group", "Model", "Tokens", "Perplexity", "Bits/byte", "Ratio", "95% interval", "Mean KL"
    return Table(title, header, rows, names=2)


def _perplexity(group: Comparison) -> float | None:
    return group.other.perplexity if group.per == "token" else None


_AVERAGED: tuple[Callable[[Comparison], float | None], ...] = (
    _perplexity,
    lambda group: group.other.bits_per_byte,
    lambda group: group.kl,
)


def _of_group(group: Comparison) -> tuple[str, ...]:
    losses = _fixed(_perplexity(group)), figure(group.other.bits_per_byte, 5)
    return f"{group.other.tokens:,}", *losses, *_ratio(group), _kl(group.kl)


def _mean(values: Sequence[float | None]) -> float | None:
    return None if None in values or not values else sum(filter(None, values)) / len(values)


def _fixed(value: float | None) -> str:
    return f"{value:.4f}" if value is not None and value < 1e9 else figure(value)


def _kl(value: float | None) -> str:
    return figure(value, 3)


def _interval(interval: Interval | None, write: Callable[[float], str]) -> str:
    return NO_FIGURE if interval is None else " to ".join(map(write, interval))
