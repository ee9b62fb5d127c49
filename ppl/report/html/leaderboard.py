"""The leaderboard's page, and its charts by size and by step."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from ppl.analysis.leaderboard_rows import NEAR_RATIO, LeaderboardRow, Ranking, find_last_step
from ppl.report import colours, verdict
from ppl.report.characters import shorten_from_left
from ppl.report.html.charts import open_axes, save_svg
from ppl.report.html.kl_charts import (
    Chart,
    add_legend,
    cycle_looks,
    draw_divergence,
    scale_kl_axis,
    size_with_legend,
)
from ppl.report.html.page import load_templates
from ppl.report.leaderboard_tables import list_groups, tabulate_leaderboard
from ppl.report.tables import pick_largest, shorten_group_name
from ppl.report.text.leaderboard import state_signature
from ppl.results.values import Interval

_SCATTER_INCHES = (4.4, 3.6)
_MOST_IN_LABEL = 20
# Past this, names would cover each other: points carry their ranks, and only the best models get a curve.
_MOST_NAMED = 12
# Where a point's label may go, in points, and how it is aligned there. The first that is free is taken.
_LABEL_PLACES = [(x, y, side) for y in (0, 9, -9, 18, -18) for x, side in ((7, "left"), (-7, "right"))]
_PERCENT_TICKS = (-50, -20, -10, -5, -2, 0, 2, 5, 10, 20, 50, 100, 1000, 10_000, 100_000)


@dataclass(frozen=True)
class _Point:
    x: float
    y: float
    interval: Interval | None = None


def render_leaderboard(board: Ranking) -> bytes:
    scored = [row for row in board.rows if row.result]
    labels = _label_rows(scored)
    ranked = [row for row in scored if row.rank]
    shows_ties = board.ties and len(ranked) <= _MOST_NAMED and not verdict.lacks_intervals(board)
    compared = {labels[row.model]: row.comparison for row in scored[: _MOST_NAMED + 1] if row.comparison}
    page = load_templates().get_template("leaderboard.html")
    return page.render(
        board=board,
        results=[replace(board.base, signature=state_signature(board))],
        comparison=None,
        count=sum(not (row.is_base or row.is_noise_floor) for row in board.rows),
        verdict=verdict.state_verdict(board),
        measure=verdict.name_measure(board),
        plots=[*_draw_by_size(board, labels), *_draw_by_step(board)],
        tie_rows=[(row, labels[row.model]) for row in ranked] if shows_ties else [],
        divergence_plots=list(draw_divergence(compared)),
        group_plots={field: list(_draw_groups(board, field)) for field in board.base.groups or ()},
        # On a phone, any cell after the model's name needs its label.
        tables=[replace(table, names=min(table.names, 2)) for table in tabulate_leaderboard(board)],
        notes=list(verdict.list_notes(board)),
        warnings=verdict.list_warnings(board),
    ).encode()


def _label_rows(rows: Sequence[LeaderboardRow]) -> dict[str, str]:
    """Short names, without the stem and suffix that the models share: of "gguf/smol-Q4_0.gguf", "Q4_0"."""
    models = [row.model for row in rows if row.comparison and not row.is_noise_floor]
    labels = {row.model: "base" if row.is_base else "noise floor" for row in rows}
    for names in ([name.rstrip("/").rpartition("/")[2] for name in models], models):
        # Of characters, and not of a path's parts.
        shared = os.path.commonprefix(names)  # noqa: RUF071
        start = max(shared.rfind(mark) for mark in "/\\-@") + 1
        short = [shorten_from_left(it[start:].removesuffix(".gguf") or it, _MOST_IN_LABEL) for it in names]
        if len({*short, "base", "noise floor"}) == len(set(models)) + 2:
            return labels | dict(zip(models, short, strict=True))
    return labels | {row.model: f"rank {row.rank}" for row in rows if row.model in models}


def _draw_by_size(board: Ranking, labels: Mapping[str, str]) -> Iterator[Chart]:
    if not verdict.compares_sizes(board):
        return
    rows = board.sized_rows
    sizes = [row.result.model_bytes or 0 for row in rows if row.result]
    power = min((max(sizes).bit_length() - 1) // 10, 3)
    names = [labels[row.model] if len(rows) <= _MOST_NAMED or row.is_base else str(row.rank) for row in rows]

    def draw(
        id: str, place: Callable[[LeaderboardRow, float], _Point], set_up: Callable[..., None]
    ) -> Markup:
        placed = [
            (place(row, size / 1024**power), row, name)
            for row, size, name in zip(rows, sizes, names, strict=True)
        ]
        placed = [each for each in placed if isfinite(each[0].y)]
        with open_axes(id, _SCATTER_INCHES) as axes:
            for point, row, _ in placed:
                is_pick = row is board.smallest_near_base
                colour = colours.BASE if row.is_base else colours.SERIES[is_pick]
                _plot(axes, [point], color=colour, marker="s" if row.is_base else "D" if is_pick else "o")
            axes.margins(0.12)
            set_up(axes, [point.y for point, _, _ in placed])
            axes.set_xlabel(f"size on disk, {('bytes', 'KiB', 'MiB', 'GiB')[power]}")
            _label_points(axes, [(point, name) for point, _, name in placed])
            return save_svg(axes)

    caption = (
        f"Models under the dashed line are within {NEAR_RATIO - 1:.0%} of the base."
        + " The diamond is the smallest of them." * (board.smallest_near_base is not None)
        + " Bars are the paired 95% intervals against the base."
    )
    yield Chart(
        "perplexity-by-size",
        "Perplexity against size",
        caption,
        draw("change", _place_change, _set_up_change),
    )
    if any(row.comparison and row.kl is not None and isfinite(row.kl) for row in rows):
        floor = board.noise_floor and board.noise_floor.kl

        def set_up_kl(axes: Axes, kls: list[float]) -> None:
            if floor:
                axes.plot([0, 1], [floor] * 2, ":", color=colours.BASE, transform=axes.get_yaxis_transform())
            scale_kl_axis(axes, [*kls, floor] if floor else kls)

        caption = "Lower and further left is better. Bars are 95% intervals."
        caption += " The dotted line is the noise floor: the base itself in bfloat16." * bool(floor)
        yield Chart("by-size", "Mean KL against size", caption, draw("by-size", _place_kl, set_up_kl))


def _place_change(row: LeaderboardRow, size: float) -> _Point:
    """The perplexity above the base's, in percent."""
    if (pair := row.comparison) is None:
        return _Point(size, 0)
    low, high = (100 * (ratio - 1) for ratio in pair.ratio_interval or (pair.ratio, pair.ratio))
    return _Point(size, 100 * (pair.ratio - 1), (low, high))


def _place_kl(row: LeaderboardRow, size: float) -> _Point:
    """A logarithmic axis has no place for the base."""
    pair = row.comparison
    return (
        _Point(size, float("nan"))
        if pair is None or pair.kl is None
        else _Point(size, pair.kl, pair.kl_interval)
    )


def _set_up_change(axes: Axes, changes: Sequence[float]) -> None:
    limit = 100 * (NEAR_RATIO - 1)
    axes.axhline(limit, color=colours.GREY, linestyle="--", linewidth=1)
    # Linear around the limit, which a single bad model would otherwise squeeze against 0.
    axes.set_yscale("symlog", linthresh=2.5 * limit)
    axes.autoscale_view()
    low, high = axes.get_ylim()
    if max(map(abs, changes), default=0) > 2.5 * limit:
        axes.set_yticks([tick for tick in _PERCENT_TICKS if low <= tick <= high])
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:+,g}%" if value else "0"))
    axes.set_ylabel("perplexity over the base's")


def _label_points(axes: Axes, points: Sequence[tuple[_Point, str]]) -> None:
    """Put each label where it covers the fewest other labels, points and bars, and stays in the chart."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    frame, taken = axes.get_window_extent().padded(6), list[Any]()
    marks = axes.transData.transform([(point.x, point.y) for point, _ in points])
    ends = ([(point.x, y) for y in point.interval] for point, _ in points if point.interval)
    bars = [Bbox(axes.transData.transform(each)).padded(1) for each in ends]
    for point, name in points:
        label = axes.annotate(
            name, (point.x, point.y), (0, 0), textcoords="offset points", va="center", size=10
        )
        label.set_in_layout(False)
        tried = []
        for x, y, side in _LABEL_PLACES:
            label.set(position=(x, y), horizontalalignment=side)
            box = label.get_window_extent()
            is_outside = box.x0 < frame.x0 or box.x1 > frame.x1
            hidden = box.count_overlaps(taken) + box.padded(4).count_contains(marks)
            faults = 9 * is_outside + 3 * hidden + box.count_overlaps(bars)
            tried.append((faults, (x, y), side, box))
            if not faults:
                break
        _, position, side, box = min(tried, key=lambda each: each[0])
        label.set(position=position, horizontalalignment=side)
        # Two labels side by side need a gap, or they read as one.
        taken.append(box.padded(10, 1))
        if position[1]:
            line = {"arrowstyle": "-", "color": colours.GREY, "linewidth": 0.6, "shrinkA": 0}
            axes.annotate("", (point.x, point.y), position, textcoords="offset points", arrowprops=line)


def _draw_by_step(board: Ranking) -> Iterator[Chart]:
    if svg := _draw_steps("by-step", board.rows):
        caption = "The dashed line is the base. Bars are the paired 95% intervals against it."
        yield Chart("by-step", "Perplexity against step", caption, svg)


def _draw_groups(board: Ranking, field: str) -> Iterator[Chart]:
    by_model = [list_groups(row, field) for row in board.rows]
    sizes = {value: group.tokens for value, group in (board.base.groups or {})[field].items()}
    stem = f"field-{list(board.base.groups or ()).index(field) + 1}"
    for number, value in enumerate(pick_largest(sizes), 1):
        if svg := _draw_steps(f"{stem}-{number}", [groups[value] for groups in by_model if value in groups]):
            yield Chart(f"{stem}-group-{number}", shorten_group_name(value), "", svg)


def _draw_steps(id: str, rows: Sequence[LeaderboardRow]) -> Markup | None:
    """A curve for the models whose names differ only in a step. None without two steps."""
    runs = defaultdict(list)
    for row in rows:
        step, pair = find_last_step(row.model), row.comparison
        if step and row.result and not row.is_by_byte and isfinite(row.result.perplexity):
            interval = None
            if pair and pair.ratio_interval:
                low, high = (ratio * pair.base.perplexity for ratio in pair.ratio_interval)
                interval = low, high
            name = row.model[: step.start(1)] + "*" + row.model[step.end(1) :]
            runs[name].append(_Point(int(step[1]), row.result.perplexity, interval))
    if len({point.x for points in runs.values() for point in points}) < 2:
        return None
    with open_axes(id, size_with_legend(len(runs) * (len(runs) > 1))) as axes:
        lines = [
            _plot(axes, sorted(runs[name], key=lambda point: point.x), **look)
            for name, look in zip(sorted(runs), cycle_looks(), strict=False)
        ]
        for row in rows:
            if row.is_base and row.result and isfinite(row.result.perplexity):
                axes.axhline(row.result.perplexity, color=colours.BASE, linestyle="--", linewidth=1)
        if len(runs) > 1:
            add_legend(axes, lines, [shorten_from_left(name, 2 * _MOST_IN_LABEL) for name in sorted(runs)])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.set(xlabel="step", ylabel="perplexity")
        return save_svg(axes)


def _plot(axes: Axes, points: Sequence[_Point], **look: Any) -> Any:
    bounds = [point.interval or (point.y, point.y) for point in points]
    xs, ys = [point.x for point in points], [point.y for point in points]
    axes.vlines(xs, *zip(*bounds, strict=True), color=look["color"], linewidth=1)
    return axes.plot(xs, ys, **look)[0]
