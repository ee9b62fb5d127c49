"""A leaderboard's tables, which the terminal, Markdown and the page all show."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from ppl.analysis.leaderboard_rows import LeaderboardRow, Ranking
from ppl.analysis.positions import merge_bins
from ppl.report.characters import make_printable
from ppl.report.notation import NO_VALUE, format_count, format_fixed, format_interval, format_number
from ppl.report.tables import format_contexts, pick_largest, shorten_group_name
from ppl.report.verdict import lacks_intervals, name_measure
from ppl.results.comparison import Comparison
from ppl.results.values import binary_units, mean
from ppl.table import Table

_PERCENTILES = {"50": "Median", "99": "99%", "99.9": "99.9%", "100": "Max"}
_MOST_CONTEXT_COLUMNS = 7
_AVERAGE = "Macro average"

# A row's cells by the name of their column. A cell that does not apply is left out.
_Cells = Mapping[str, str]


def tabulate_leaderboard(board: Ranking, with_dtypes: bool = False) -> list[Table]:
    """The ranking, the divergence and where it lies, and a table for each field of groups."""
    compared = [(name_row(row), row.comparison) for row in board.rows if row.comparison]
    divergences = (_format_divergence(name, pair) for name, pair in compared if pair.kl is not None)
    confidences = (
        {"Model": name} | {it.label: _format_kl(it.mean_kl) for it in pair.kl_by_confidence}
        for name, pair in compared
        if pair.kl_by_confidence
    )
    tables = [
        _tabulate_ranking(board, with_dtypes or len({row.dtype for row in board.rows if row.result}) > 1),
        _tabulate("Divergence from the base", divergences),
        _tabulate("Mean KL by the base's probability of the true token", confidences),
        _tabulate_by_context(board),
        *(_tabulate_by_group(board, field) for field in board.base.groups or ()),
    ]
    return [table for table in tables if table.rows]


def name_row(row: LeaderboardRow) -> str:
    return make_printable(row.model) + " (base)" * row.is_base + " (noise floor)" * row.is_noise_floor


def list_groups(row: LeaderboardRow, field: str) -> dict[str, LeaderboardRow]:
    """The row as it would be on each group of the field alone."""
    if row.comparison:
        sides = {value: (it.other, it) for value, it in (row.comparison.groups or {}).get(field, {}).items()}
        return {
            it: LeaderboardRow(row.model, *sides[it], is_noise_floor=row.is_noise_floor, step=row.step)
            for it in sides
        }
    results = ((row.result and row.result.groups) or {}).get(field, {})
    return {value: LeaderboardRow(row.model, result, step=row.step) for value, result in results.items()}


def _tabulate(title: str, rows: Iterable[_Cells], names: Sequence[str] = ("Model",)) -> Table:
    """A table without the columns in which no row has a value. `names` are the first columns, which hold words."""
    rows = list(rows)
    columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    header = [name for name in columns if any(row.get(name, "") not in ("", NO_VALUE) for row in rows)]
    cells = [[row.get(name, NO_VALUE) for name in header] for row in rows]
    return Table(cells, header, title, names=sum(name in names for name in header))


def _tabulate_ranking(board: Ranking, with_dtypes: bool) -> Table:
    has_bytes, has_ties = any(row.is_by_byte for row in board.rows), not lacks_intervals(board)

    def format_cells(row: LeaderboardRow) -> _Cells:
        if (result := row.result) is None:
            return {"Rank": "failed", "Model": name_row(row)}
        return {
            "Rank": str(row.rank or NO_VALUE),
            "Model": name_row(row),
            "Quantization": make_printable(result.quantization or NO_VALUE),
            "Dtype": (with_dtypes and row.dtype) or NO_VALUE,
            "Step": NO_VALUE if row.step is None else f"{row.step:,}",
            "Size": NO_VALUE if result.model_bytes is None else binary_units(result.model_bytes),
            "Bits/weight": NO_VALUE if result.bits_per_weight is None else f"{result.bits_per_weight:.2f}",
            "Mean KL": _format_kl(row.kl if board.rank_by == "kl" else None),
            **_format_losses([row], _shows_loss(board), has_bytes),
            **_format_ratio(row.comparison),
            "Tied with": _format_ranks(row.tied_with if has_ties else ()),
        }

    title = f"Ranking by {name_measure(board)}"
    return _tabulate(title, map(format_cells, board.rows), ("Rank", "Model", "Quantization", "Dtype"))


def _shows_loss(board: Ranking) -> bool:
    """Training is followed by its loss, so checkpoints get that beside the perplexity."""
    return any(row.step is not None for row in board.rows) or not any(
        row.comparison and row.kl is not None for row in board.rows
    )


def _format_ranks(ranks: Sequence[int]) -> str:
    """Such as "2, 4–7"."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda it: it[1] - it[0])]
    parts = (f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return ", ".join(parts) or NO_VALUE


def _format_losses(rows: Sequence[LeaderboardRow], with_loss: bool, with_bytes: bool) -> _Cells:
    """The plain means over these rows. With another tokenizer, a loss per token would mislead beside the others."""
    results = [row.result for row in rows if row.result]
    by_token = [row.result for row in rows if row.result and not row.is_by_byte]
    return {
        "Loss": _format_score(mean([it.mean_nll for it in by_token if with_loss])),
        "Perplexity": _format_score(mean([it.perplexity for it in by_token])),
        "Bits/byte": format_number(mean([it.bits_per_byte for it in results if with_bytes]), 5),
    }


def _format_ratio(pair: Comparison | None) -> _Cells:
    if pair is None:
        return {"Ratio": NO_VALUE, "95% interval": NO_VALUE}
    return {
        "Ratio": _format_score(pair.ratio) + " per byte" * (pair.per == "byte"),
        "95% interval": format_interval(pair.ratio_interval, _format_score),
    }


def _format_divergence(name: str, pair: Comparison) -> _Cells:
    shares = {
        "Top-1": (pair.top1_agreement, ".2%"),
        "Mean Δp": (pair.delta_p_mean, "+.3%"),
        "RMS Δp": (pair.delta_p_rms, ".3%"),
    }
    return {
        "Model": name,
        "Mean KL": _format_kl(pair.kl),
        "95% interval": format_interval(pair.kl_interval, _format_kl),
        **{label: _format_kl((pair.kl_percentiles or {}).get(it)) for it, label in _PERCENTILES.items()},
        **{label: format(share, form) for label, (share, form) in shares.items() if share is not None},
    }


def _tabulate_by_context(board: Ranking) -> Table:
    """Each model's KL by the length of context, or its loss if there is no KL."""
    curves = [
        (row, [(it.context, it.last_context, it.tokens, it.mean_kl) for it in row.comparison.kl_by_position])
        for row in board.rows
        if row.comparison and row.comparison.kl_by_position
    ]
    title, write = ("Mean KL", _format_kl) if curves else ("Loss", _format_score)
    curves = curves or [
        (row, [(it.context, it.last_context, it.tokens, it.mean_nll) for it in row.result.by_position])
        for row in board.rows
        if row.result and row.result.by_position and not row.is_by_byte
    ]
    rows = (
        {"Model": name_row(row)}
        | {format_contexts(*it[:2]): write(it[3]) for it in merge_bins(bins, _MOST_CONTEXT_COLUMNS)}
        for row, bins in curves
    )
    return _tabulate(f"{title} by tokens of context", rows)


def _tabulate_by_group(board: Ranking, field: str) -> Table:
    """The largest groups, each with every model, and then each model's plain mean over all the groups."""
    by_model = [(name_row(row), groups) for row in board.rows if (groups := list_groups(row, field))]
    sizes = {value: group.tokens for value, group in (board.base.groups or {})[field].items()}
    shown, with_loss = pick_largest(sizes), _shows_loss(board)

    def format_cells(group: str, model: str, rows: Sequence[LeaderboardRow], is_mean: bool = False) -> _Cells:
        first = rows[0]
        return {
            "Group": group,
            "Model": model,
            "Tokens": "" if is_mean or not first.result else f"{first.result.tokens:,}",
            **_format_losses(rows, with_loss, with_bytes=True),
            **{name: "" if is_mean else cell for name, cell in _format_ratio(first.comparison).items()},
            "Mean KL": _format_kl(mean([row.comparison and row.kl for row in rows])),
        }

    rows = [
        format_cells(shorten_group_name(value), model, [groups[value]])
        for value in shown
        for model, groups in by_model
        if value in groups
    ]
    rows += [format_cells(_AVERAGE, model, [*groups.values()], is_mean=True) for model, groups in by_model]
    title = f"By {make_printable(field)}"
    if len(sizes) > len(shown):
        title += f": the largest {len(shown)} of {format_count(len(sizes), 'group')}"
    return _tabulate(title, rows, ("Group", "Model"))


def _format_score(value: float | None) -> str:
    """To four decimal places, though an infinite score looks like those in the columns beside it."""
    return format_fixed(value) if value is not None and value < 1e9 else format_number(value)


def _format_kl(value: float | None) -> str:
    return format_number(value, 3)
