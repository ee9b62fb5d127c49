"""The tables that the terminal and the pages both show: by group, by position, and a leaderboard's."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import nlargest

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.report.characters import make_printable, shorten_from_left
from ppl.report.notation import (
    NO_VALUE,
    format_count,
    format_fixed,
    format_interval,
    format_number,
    format_ratio,
    name_winner,
)
from ppl.results.comparison import Comparison
from ppl.results.corpus import Result
from ppl.results.values import binary_units, exp, mean
from ppl.table import Table

_MOST_GROUPS = 50
_MOST_IN_GROUP_NAME = 48
_TIE = "≈"
_PERCENTILES = {"50": "Median", "99": "99%", "99.9": "99.9%", "100": "Max"}


def tabulate_breakdowns(outcome: Result | Comparison) -> Iterator[Table]:
    """A summary's tables: the largest groups of each field, and each model's loss by the length of context."""
    for field, groups in (outcome.groups or {}).items():
        sizes = {name: (it.base if isinstance(it, Comparison) else it).tokens for name, it in groups.items()}
        yield _tabulate_groups(outcome, field, _pick_largest(sizes), _MOST_GROUPS, format_fixed, format_fixed)
    if isinstance(outcome, Result):
        sides = {"Context": outcome}
    else:
        sides = {"Base context": outcome.base, "Other context": outcome.other}
    for label, result in sides.items():
        rows = []
        for bin in result.by_position or ():
            last = f" to {bin.last_context:,}" if bin.last_context > bin.context else ""
            losses = format_fixed(bin.mean_nll), format_fixed(exp(bin.mean_nll))
            rows.append((f"{bin.context:,}{last}", f"{bin.tokens:,}", *losses))
        if rows:
            yield Table(rows, (label, "Tokens", "Mean loss, nats", "Perplexity"))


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
            rows.append((_shorten_name(name), *counts, *perplexity, write(result.bits_per_byte)))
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
            rows.append((_shorten_name(name), *sides, *ratio, kl, write_winner(pair)))
        averages = [write(mean(list(side))) for side in zip(*perplexities.values(), strict=True)]
    if left_out := len((outcome.groups or {})[field]) - len(shown):
        rows.insert(gap_at, (f"({left_out:,} more in --json)",))
    return Table([*rows, ("Macro average", "", *averages)], (_shorten_name(field), *header))


def _get_perplexities(pair: Comparison) -> list[float]:
    """Each model's perplexity, per token or per byte as they are compared."""
    return [it.byte_perplexity or math.nan if pair.per == "byte" else it.perplexity for it in pair.results]


def _pick_largest(tokens: Mapping[str, int]) -> list[str]:
    """The groups that a table has room for, in their own order."""
    shown = set(nlargest(_MOST_GROUPS, tokens, key=tokens.__getitem__))
    return [name for name in tokens if name in shown]


def _shorten_name(name: str) -> str:
    """A group's name. The end of a long one is kept, since that is where paths differ."""
    return shorten_from_left(name, _MOST_IN_GROUP_NAME)


def tabulate_leaderboard(board: Sequence[LeaderboardRow]) -> Iterator[Table]:
    """A leaderboard's tables: the ranking, the divergence from the base, and one for each field of groups."""
    yield _tabulate_ranking(board)
    compared = [(_name_model(each), each.comparison) for each in board if each.comparison]
    if rows := [(label, *_format_divergence(each)) for label, each in compared if each.kl is not None]:
        header = "Mean KL", "95% interval", *_PERCENTILES.values(), "Top-1", "Mean Δp", "RMS Δp"
        yield Table(rows, ("Model", *header), "Divergence from the base")
    for field in next((each.groups or () for _, each in compared), ()):
        yield _tabulate_models_by_group(field, compared)


def list_leaderboard_notes(board: Sequence[LeaderboardRow]) -> Iterator[str]:
    """The printable sentences that go under a leaderboard's tables."""
    if any(each.tied_with_above for each in board):
        has_intervals = any(each.comparison and each.comparison.ratio_interval for each in board)
        yield f"{_TIE} marks a model that cannot be told from the one above it" + (
            ", by the paired 95% interval." if has_intervals else ": an interval needs about 5 KB of text."
        )
    if by_byte := next((each.comparison for each in board if each.is_by_byte), None):
        bits = format_number(by_byte.base.bits_per_byte, 5)
        yield (
            "A model with another tokenizer has its ratio per byte, and no KL. All are ranked by their bits per byte "
            f"less the base's on the same bytes. On every byte, the base has {bits}."
        )
    for each in board:
        if each.error is not None:
            yield make_printable(f"{each.model} failed: {each.error}")


def list_leaderboard_warnings(board: Sequence[LeaderboardRow]) -> list[str]:
    """The rows' distinct warnings, made printable."""
    return list(dict.fromkeys(make_printable(warning) for each in board for warning in each.warnings))


def _name_model(row: LeaderboardRow) -> str:
    return make_printable(row.model) + " (base)" * row.is_base


def _tabulate_ranking(board: Sequence[LeaderboardRow]) -> Table:
    has_bytes = any(each.is_by_byte for each in board)
    losses = ["Perplexity", "Bits/byte"] if has_bytes else ["Perplexity"]
    header = ["Rank", "Model", "Size", "Bits/weight", *losses, "Ratio", "95% interval"]
    rows = []
    for each in board:
        if (result := each.result) is None:
            rows.append(["failed", _name_model(each), *[NO_VALUE] * (len(header) - 2)])
            continue
        row = [
            f"{each.rank} {_TIE}" if each.tied_with_above else str(each.rank),
            _name_model(each),
            NO_VALUE if result.model_bytes is None else binary_units(result.model_bytes),
            NO_VALUE if result.bits_per_weight is None else f"{result.bits_per_weight:.2f}",
            # Its tokens are not the base's, so its perplexity would mislead beside the others.
            NO_VALUE if each.is_by_byte else _format_score(result.perplexity),
        ]
        if has_bytes:
            row.append(format_number(result.bits_per_byte, 5))
        row += (NO_VALUE, NO_VALUE) if each.comparison is None else _format_ratio_cells(each.comparison)
        rows.append(row)
    return Table(rows, header, "Ranking", names=2)


def _format_ratio_cells(pair: Comparison) -> tuple[str, str]:
    unit = " per byte" * (pair.per == "byte")
    return _format_score(pair.ratio) + unit, format_interval(pair.ratio_interval, _format_score)


def _format_divergence(pair: Comparison) -> Iterator[str]:
    yield _format_kl(pair.kl)
    yield format_interval(pair.kl_interval, _format_kl)
    yield from (_format_kl((pair.kl_percentiles or {}).get(percent)) for percent in _PERCENTILES)
    yield from (f"{pair.top1_agreement:.2%}", f"{pair.delta_p_mean:+.3%}", f"{pair.delta_p_rms:.3%}")


def _tabulate_models_by_group(field: str, compared: Sequence[tuple[str, Comparison]]) -> Table:
    """The largest groups, each with every model, and then each model's plain mean over all the groups."""
    by_model = [(label, (each.groups or {}).get(field, {})) for label, each in compared]
    sizes = {value: group.base.tokens for _, groups in by_model for value, group in groups.items()}
    shown, rows = _pick_largest(sizes), []
    for value in shown:
        for label, groups in by_model:
            if group := groups.get(value):
                *losses, kl = _format_means([group])
                names = _shorten_name(value), label
                rows.append((*names, f"{group.other.tokens:,}", *losses, *_format_ratio_cells(group), kl))
    for label, groups in by_model:
        *losses, kl = _format_means(list(groups.values()))
        rows.append(("Macro average", label, "", *losses, "", "", kl))
    title = f"By {make_printable(field)}"
    if len(sizes) > len(shown):
        title += f": the largest {len(shown)} of {format_count(len(sizes), 'group')}"
    header = "Group", "Model", "Tokens", "Perplexity", "Bits/byte", "Ratio", "95% interval", "Mean KL"
    return Table(rows, header, title, names=2)


def _format_means(groups: Sequence[Comparison]) -> list[str]:
    """The other model's perplexity, bits per byte and KL, as plain means over these groups."""
    perplexity = mean([group.other.perplexity if group.per == "token" else None for group in groups])
    bits, kl = mean([group.other.bits_per_byte for group in groups]), mean([group.kl for group in groups])
    return [_format_score(perplexity), format_number(bits, 5), _format_kl(kl)]


def _format_score(value: float | None) -> str:
    """To four decimal places, though an infinite score looks like those in the columns beside it."""
    return format_fixed(value) if value is not None and value < 1e9 else format_number(value)


def _format_kl(value: float | None) -> str:
    return format_number(value, 3)
