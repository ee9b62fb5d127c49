"""A leaderboard's tables, and the notes under them."""

from collections.abc import Iterator, Sequence

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.comparison import Comparison
from ppl.report.characters import printable
from ppl.report.notation import NO_FIGURE, counted, figure, fixed, interval
from ppl.report.tables import Table, group_name, largest_groups
from ppl.results import binary_units, mean

_TIE = "≈"
_PERCENTILES = {"50": "Median", "99": "99%", "99.9": "99.9%", "100": "Max"}


def tables(board_rows: Sequence[LeaderboardRow]) -> Iterator[Table]:
    yield _ranking(board_rows)
    compared = [(_name(each), each.comparison) for each in board_rows if each.comparison]
    if rows := [(label, *_divergence(each)) for label, each in compared if each.kl is not None]:
        header = "Mean KL", "95% interval", *_PERCENTILES.values(), "Top-1", "Mean Δp", "RMS Δp"
        yield Table(("Model", *header), rows, title="Divergence from the base")
    for field in next((each.groups or () for _, each in compared), ()):
        yield _groups(field, compared)


def notes(board_rows: Sequence[LeaderboardRow]) -> Iterator[str]:
    """Sentences that go under the tables. They are printable too."""
    if any(each.tied_with_above for each in board_rows):
        has_intervals = any(each.comparison and each.comparison.ratio_interval for each in board_rows)
        yield f"{_TIE} marks a model that cannot be told from the one above it" + (
            ", by the paired 95% interval." if has_intervals else ": an interval needs about 5 KB of text."
        )
    if by_byte := next((each.comparison for each in board_rows if each.is_by_byte), None):
        yield (
            "A model with another tokenizer has its ratio per byte, and no KL. All are ranked by their bits per byte "
            f"less the base's on the same bytes. On every byte, the base has {figure(by_byte.base.bits_per_byte, 5)}."
        )
    for each in board_rows:
        if each.error is not None:
            yield printable(f"{each.model} failed: {each.error}")
    for warning in dict.fromkeys(warning for each in board_rows for warning in each.warnings):
        yield printable(f"Warning: {warning}")


def _name(board_row: LeaderboardRow) -> str:
    return printable(board_row.model) + " (base)" * board_row.is_base


def _ranking(board_rows: Sequence[LeaderboardRow]) -> Table:
    has_bytes = any(each.is_by_byte for each in board_rows)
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
    for each in board_rows:
        if (result := each.result) is None:
            rows.append(["failed", _name(each), *[NO_FIGURE] * (len(header) - 2)])
            continue
        rows.append(
            [
                f"{each.rank} {_TIE}" if each.tied_with_above else str(each.rank),
                _name(each),
                NO_FIGURE if result.model_bytes is None else binary_units(result.model_bytes),
                NO_FIGURE if result.bits_per_weight is None else f"{result.bits_per_weight:.2f}",
                # Its tokens are not the base's, so its perplexity would mislead beside the others.
                NO_FIGURE if each.is_by_byte else _fixed(result.perplexity),
                *[figure(result.bits_per_byte, 5)] * has_bytes,
                *((NO_FIGURE, NO_FIGURE) if each.comparison is None else _ratio(each.comparison)),
            ]
        )
    return Table(header, rows, names=2, title="Ranking")


def _ratio(comparison: Comparison) -> tuple[str, str]:
    unit = " per byte" * (comparison.per == "byte")
    return _fixed(comparison.ratio) + unit, interval(comparison.ratio_interval, _fixed)


def _divergence(comparison: Comparison) -> Iterator[str]:
    yield _kl(comparison.kl)
    yield interval(comparison.kl_interval, _kl)
    yield from (_kl((comparison.kl_percentiles or {}).get(percent)) for percent in _PERCENTILES)
    yield f"{comparison.top1_agreement:.2%}"
    yield f"{comparison.delta_p_mean:+.3%}"
    yield f"{comparison.delta_p_rms:.3%}"


def _groups(field: str, compared: Sequence[tuple[str, Comparison]]) -> Table:
    """The largest groups, each with every model, and then each model's plain mean over all the groups."""
    by_model = [(label, (each.groups or {}).get(field, {})) for label, each in compared]
    sizes = {value: group.base.tokens for _, groups in by_model for value, group in groups.items()}
    shown = largest_groups(sizes)
    rows = [
        (group_name(value), label, *_of_group(groups[value]))
        for value in shown
        for label, groups in by_model
        if value in groups
    ]
    rows += [("Macro average", label, *_averages(list(groups.values()))) for label, groups in by_model]
    title = f"By {printable(field)}"
    if len(sizes) > len(shown):
        title += f": the largest {len(shown)} of {counted(len(sizes), 'group')}"
    header = "Group", "Model", "Tokens", "Perplexity", "Bits/byte", "Ratio", "95% interval", "Mean KL"
    return Table(header, rows, names=2, title=title)


def _perplexity(group: Comparison) -> float | None:
    return group.other.perplexity if group.per == "token" else None


def _of_group(group: Comparison) -> tuple[str, ...]:
    losses = _fixed(_perplexity(group)), figure(group.other.bits_per_byte, 5)
    return f"{group.other.tokens:,}", *losses, *_ratio(group), _kl(group.kl)


def _averages(groups: Sequence[Comparison]) -> tuple[str, ...]:
    perplexity = mean([_perplexity(group) for group in groups])
    bits = mean([group.other.bits_per_byte for group in groups])
    return "", _fixed(perplexity), figure(bits, 5), "", "", _kl(mean([group.kl for group in groups]))


def _fixed(value: float | None) -> str:
    """An infinite figure looks like those in the columns beside it."""
    return fixed(value) if value is not None and value < 1e9 else figure(value)


def _kl(value: float | None) -> str:
    return figure(value, 3)
