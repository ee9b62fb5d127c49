"""A leaderboard's plots: KL against size for quantized models, and perplexity against step for checkpoints."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from math import isfinite
from typing import Any

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.report import colours
from ppl.report.characters import shortened_from_left
from ppl.report.charts import new_axes, svg_of
from ppl.results import Interval

_STEP = re.compile(r"(?:checkpoint|ckpt|step|(?<![a-z])iter(?:ation)?)[-_=]?(\d{1,12})", re.IGNORECASE)
_MOST_IN_LABEL = 24
# Past this, names would cover each other, and points carry their ranks.
_MOST_NAMED = 12
_MARKERS = "os^Dv"
_COLOURS = (colours.OTHER, "#1d7a5f", "#6b3fa0", colours.INK)


@dataclass(frozen=True)
class Chart:
    """A drawing, and the words around it on the page."""

    id: str
    title: str
    caption: str
    svg: Markup


@dataclass(frozen=True)
class _Point:
    x: float
    y: float
    interval: Interval | None


def charts(board_rows: Sequence[LeaderboardRow]) -> Iterator[Chart]:
    """Checkpoints that are all of one size get only the plot by step."""
    runs = _runs(board_rows)
    sized = [each for each in board_rows if _size_point(each)]
    if sized and (not runs or len({each.result.model_bytes for each in sized if each.result}) > 1):
        caption = "Lower and further left is better. Bars are 95% intervals."
        yield Chart("by-size", "Mean KL against size", caption, _by_size(sized))
    if runs:
        caption = "Bars are the paired 95% intervals against the base."
        yield Chart("by-step", "Perplexity against step", caption, _by_step(runs, board_rows))


def _size_point(board_row: LeaderboardRow) -> _Point | None:
    comparison = board_row.comparison
    if comparison is None or comparison.kl is None or comparison.other.model_bytes is None:
        return None
    point = _Point(comparison.other.model_bytes, comparison.kl, comparison.kl_interval)
    return point if isfinite(point.y) else None


def _runs(board_rows: Sequence[LeaderboardRow]) -> dict[str, list[_Point]]:
    """The models whose names differ only in a step, by what is left of the name."""
    runs = defaultdict(list)
    for each in board_rows:
        step = last_step(each.model)
        if step and each.result and not each.is_by_byte and isfinite(each.result.perplexity):
            interval = None
            if each.comparison and each.comparison.ratio_interval:
                low, high = (
                    bound * each.comparison.base.perplexity for bound in each.comparison.ratio_interval
                )
                interval = low, high
            name = each.model[: step.start(1)] + "*" + each.model[step.end(1) :]
            runs[name].append(_Point(int(step[1]), each.result.perplexity, interval))
    return dict(sorted(runs.items())) if sum(map(len, runs.values())) > 1 else {}


def _by_size(board_rows: Sequence[LeaderboardRow]) -> Markup:
    points = list(filter(None, map(_size_point, board_rows)))
    power = min((int(max(point.x for point in points)).bit_length() - 1) // 10, 3)
    points = [_Point(point.x / 1024**power, point.y, point.interval) for point in points]
    names = _distinct_parts([each.model for each in board_rows])
    with _axes("by-size") as axes:
        _plot(axes, points, color=colours.OTHER, marker="o", linestyle="none")
        for point, name, each in zip(points, names, board_rows, strict=True):
            label = name if len(points) <= _MOST_NAMED else str(each.rank)
            axes.annotate(
                label, (point.x, point.y), (7, 0), textcoords="offset points", va="center", fontsize=9
            )
        lowest, highest = min(point.y for point in points), max(point.y for point in points)
        if lowest > 0 and highest > 10 * lowest:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1,) if highest > 1000 * lowest else (1, 3)))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
            axes.tick_params(axis="y", which="minor", length=0)
        axes.margins(0.1)
        axes.set(xlabel=f"size on disk, {('bytes', 'KiB', 'MiB', 'GiB')[power]}", ylabel="mean KL, nats")
        return svg_of(axes)


def last_step(name: str) -> re.Match[str] | None:
    """An earlier one, as in step1000-sft/checkpoint-200, belongs to the name of the run."""
    return next(reversed(list(_STEP.finditer(name))), None)


def _by_step(runs: dict[str, list[_Point]], board_rows: Sequence[LeaderboardRow]) -> Markup:
    (base,) = (each.result for each in board_rows if each.is_base and each.result)
    with _axes("by-step") as axes:
        lines = [
            _plot(axes, sorted(points, key=lambda point: point.x), color=colour, marker=marker)
            for points, colour, marker in zip(runs.values(), cycle(_COLOURS), cycle(_MARKERS))
        ]
        labels = [shortened_from_left(name, _MOST_IN_LABEL) for name in runs]
        if isfinite(base.perplexity):
            lines.append(axes.axhline(base.perplexity, color=colours.BASE, linestyle="--", linewidth=1))
            labels.append("base")
        axes.legend(lines, labels, fontsize=9)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.set(xlabel="step", ylabel="perplexity")
        return svg_of(axes)


def _plot(axes: Axes, points: Sequence[_Point], **look: Any) -> Any:
    bounds = [point.interval or (point.y, point.y) for point in points]
    xs, ys = [point.x for point in points], [point.y for point in points]
    axes.vlines(xs, *zip(*bounds, strict=True), color=look["color"], linewidth=1)
    return axes.plot(xs, ys, markersize=5, **look)[0]


def _distinct_parts(names: list[str]) -> list[str]:
    """Without the folder, the stem and the suffix that all share: of "gguf/smol-Q4_0.gguf", "Q4_0"."""
    # Of characters, and not of a path's parts.
    shared = os.path.commonprefix(names)  # noqa: RUF071
    start = max(shared.rfind(mark) for mark in "/\\-@") + 1
    return [shortened_from_left(name[start:].removesuffix(".gguf") or name, _MOST_IN_LABEL) for name in names]


@contextmanager
def _axes(name: str) -> Iterator[Axes]:
    """A name is no formula. The browser draws the text, so it needs no glyph from matplotlib's font."""
    with new_axes(name) as axes, warnings.catch_warnings(), rc_context({"text.parse_math": False}):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        axes.figure.set_size_inches(5.6, 3.6)  # type: ignore[union-attr]
        yield axes
