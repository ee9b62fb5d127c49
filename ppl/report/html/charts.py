"""The pages' charts, as inline SVG."""

import io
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

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import (
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    NullLocator,
    PercentFormatter,
)

from ppl.analysis.leaderboard_rows import LeaderboardRow
from ppl.report import colours
from ppl.report.characters import shorten_from_left
from ppl.report.html.notes import MOST_BITS, ModelNotes
from ppl.results.values import Interval

_STYLE = {
    # A model's name is no formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 11,
    "text.color": colours.INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": colours.GREY,
    "axes.labelcolor": colours.GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": colours.LINE,
    "xtick.color": colours.GREY,
    "ytick.color": colours.GREY,
    "ytick.major.size": 0,
    "legend.frameon": False,
}
_VARIABLES = {light: f"var(--{name})" for name, (light, _) in reversed(colours.THEMES.items())}
# The models differ in line and marker too, for print and for readers who see no colour.
_PAIR = (("base", colours.BASE, "-", "o"), ("other", colours.OTHER, "--", "s"))
_ALONE = (("", colours.OTHER, "-", "o"),)
_STEP = re.compile(r"(?:checkpoint|ckpt|step|(?<![a-z])iter(?:ation)?)[-_=]?(\d{1,12})", re.IGNORECASE)
_LEADERBOARD_INCHES = (5.6, 3.6)
_MOST_IN_LABEL = 24
# Past this, names would cover each other, and points carry their ranks.
_MOST_NAMED = 12
_MARKERS = "os^Dv"
_COLOURS = (colours.OTHER, "#1d7a5f", "#6b3fa0", colours.INK)


def draw_spread(models: Sequence[ModelNotes]) -> Markup:
    shares = [notes.spread / notes.spread.sum() for notes in models]
    edges = np.arange(MOST_BITS + 2)
    with open_axes("spread") as axes:
        if len(shares) == 1:
            fills = [colours.shade_surprise(bits).background for bits in edges[:-1]]
            axes.bar(edges[:-1] + 0.5, shares[0], 0.84, color=fills, edgecolor=colours.GREY, linewidth=0.6)
        else:
            for share, (label, colour, line, _) in zip(shares, _PAIR, strict=True):
                axes.stairs(share, edges, color=colour, linestyle=line, linewidth=1.7, label=label)
            _place_legend(axes)
        ticks = range(0, MOST_BITS + 1, 4)
        axes.set_xticks(ticks, [f"{tick}{'+' * (tick == MOST_BITS)}" for tick in ticks])
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.locator_params(axis="y", nbins=5, steps=[1, 2, 5, 10])
        axes.set(xlabel="bits", ylabel="share of the tokens")
        return save_svg(axes)


def draw_context(models: Sequence[ModelNotes], per: str) -> Markup:
    curves, looks = [notes.bin_by_context(per) for notes in models], _PAIR if len(models) == 2 else _ALONE
    with open_axes("context") as axes:
        for bins, (label, colour, line, marker) in zip(curves, looks, strict=True):
            points = [each.mean_context for each in bins], [each.bits for each in bins]
            axes.plot(*points, color=colour, linestyle=line, marker=marker, markersize=4, label=label)
        longest = max((each.most for bins in curves for each in bins), default=1)
        doublings = max((longest - 1).bit_length(), 1)
        ticks = [2**power for power in range(0, doublings + 1, 1 + doublings // 8)]
        axes.set_xlim(0.8, 1.25 * 2**doublings)
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.set(xlabel="tokens of context", ylabel=f"bits per {per}")
        if len(curves) == 2:
            _place_legend(axes)
        return save_svg(axes)


def _place_legend(axes: Axes) -> None:
    """A legend in one row above the axes, where it covers no curve."""
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderpad=0, borderaxespad=0.2)


@contextmanager
def open_axes(name: str, inches: tuple[float, float] = (4.4, 2.8)) -> Iterator[Axes]:
    """Axes that use neither pyplot nor the caller's style. The salt keeps two charts' SVG ids apart."""
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": name}]), warnings.catch_warnings():
        # The browser draws the text, so it needs no glyph from matplotlib's font.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure(inches, layout="constrained").subplots()


def save_svg(axes: Axes) -> Markup:
    """The chart as inline SVG. What is drawn in a light colour of `colours.THEMES` follows the page's theme."""
    file = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    drawing = file.getvalue()
    # Tags only, since the text between them may be a user's.
    return Markup(re.sub("<[^>]*>", lambda tag: _inline_tag(tag[0]), drawing[drawing.index("<svg") :]))


def _inline_tag(tag: str) -> str:
    # Inside HTML it needs no namespaces, and its groups' ids would repeat in the next chart.
    tag = re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", tag)
    return re.sub(r"(?<=: )#\w{6}", lambda colour: _VARIABLES.get(colour[0], colour[0]), tag)


_open_axes, _save_svg = open_axes, save_svg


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


def draw_leaderboard(board: Sequence[LeaderboardRow]) -> Iterator[Chart]:
    """KL against size, and perplexity against step. Checkpoints that are all of one size get only the second."""
    runs = _group_checkpoints(board)
    sized = [each for each in board if _make_size_point(each)]
    if sized and (not runs or len({each.result.model_bytes for each in sized if each.result}) > 1):
        caption = "Lower and further left is better. Bars are 95% intervals."
        yield Chart("by-size", "Mean KL against size", caption, _draw_by_size(sized))
    if runs:
        caption = "Bars are the paired 95% intervals against the base."
        yield Chart("by-step", "Perplexity against step", caption, _draw_by_step(runs, board))


def _make_size_point(row: LeaderboardRow) -> _Point | None:
    comparison = row.comparison
    if comparison is None or comparison.kl is None or comparison.other.model_bytes is None:
        return None
    point = _Point(comparison.other.model_bytes, comparison.kl, comparison.kl_interval)
    return point if isfinite(point.y) else None


def _group_checkpoints(board: Sequence[LeaderboardRow]) -> dict[str, list[_Point]]:
    """The models whose names differ only in a step, by what is left of the name."""
    runs = defaultdict(list)
    for each in board:
        step = find_last_step(each.model)
        if step and each.result and not each.is_by_byte and isfinite(each.result.perplexity):
            interval = None
            if each.comparison and each.comparison.ratio_interval:
                (low, high), base = each.comparison.ratio_interval, each.comparison.base.perplexity
                interval = low * base, high * base
            name = each.model[: step.start(1)] + "*" + each.model[step.end(1) :]
            runs[name].append(_Point(int(step[1]), each.result.perplexity, interval))
    return dict(sorted(runs.items())) if sum(map(len, runs.values())) > 1 else {}


def _draw_by_size(board: Sequence[LeaderboardRow]) -> Markup:
    points = list(filter(None, map(_make_size_point, board)))
    power = min((int(max(point.x for point in points)).bit_length() - 1) // 10, 3)
    points = [_Point(point.x / 1024**power, point.y, point.interval) for point in points]
    names = _drop_shared_parts([each.model for each in board])
    with _open_axes("by-size", _LEADERBOARD_INCHES) as axes:
        _plot(axes, points, color=colours.OTHER, marker="o", linestyle="none")
        for point, name, each in zip(points, names, board, strict=True):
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
        return _save_svg(axes)


def find_last_step(name: str) -> re.Match[str] | None:
    """The last step number in a model's name. An earlier one, as in step1000-sft/checkpoint-200, names the run."""
    return next(reversed(list(_STEP.finditer(name))), None)


def _draw_by_step(runs: dict[str, list[_Point]], board: Sequence[LeaderboardRow]) -> Markup:
    (base,) = (each.result for each in board if each.is_base and each.result)
    with _open_axes("by-step", _LEADERBOARD_INCHES) as axes:
        lines = [
            _plot(axes, sorted(points, key=lambda point: point.x), color=colour, marker=marker)
            for points, colour, marker in zip(runs.values(), cycle(_COLOURS), cycle(_MARKERS))
        ]
        labels = [shorten_from_left(name, _MOST_IN_LABEL) for name in runs]
        if isfinite(base.perplexity):
            lines.append(axes.axhline(base.perplexity, color=colours.BASE, linestyle="--", linewidth=1))
            labels.append("base")
        axes.legend(lines, labels, fontsize=9)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.set(xlabel="step", ylabel="perplexity")
        return _save_svg(axes)


def _plot(axes: Axes, points: Sequence[_Point], **look: Any) -> Any:
    bounds = [point.interval or (point.y, point.y) for point in points]
    xs, ys = [point.x for point in points], [point.y for point in points]
    axes.vlines(xs, *zip(*bounds, strict=True), color=look["color"], linewidth=1)
    return axes.plot(xs, ys, markersize=5, **look)[0]


def _drop_shared_parts(names: list[str]) -> list[str]:
    """The names without the folder, stem and suffix that all share: of "gguf/smol-Q4_0.gguf", "Q4_0"."""
    # Of characters, and not of a path's parts.
    shared = os.path.commonprefix(names)  # noqa: RUF071
    start = max(shared.rfind(mark) for mark in "/\\-@") + 1
    return [shorten_from_left(name[start:].removesuffix(".gguf") or name, _MOST_IN_LABEL) for name in names]
