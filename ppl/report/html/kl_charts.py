"""Charts of where the divergence lies, for one comparison or for all those of a leaderboard."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from math import isfinite
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from ppl.analysis.positions import merge_bins
from ppl.report import colours
from ppl.report.html.charts import open_axes, save_svg
from ppl.report.notation import format_number
from ppl.report.tables import format_contexts
from ppl.results.comparison import Comparison
from ppl.table import Table

_MOST_CONTEXT_POINTS = 14
_WIDTH, _HEIGHT, _HEIGHT_OF_LEGEND_ROW = 4.4, 3.0, 0.22


@dataclass(frozen=True)
class Chart:
    """A drawing, and the words around it on the page."""

    id: str
    title: str
    caption: str
    svg: Markup
    # Its numbers, unless a table on the page has them.
    figures: Table | None = None


def draw_divergence(pairs: Mapping[str, Comparison]) -> Iterator[Chart]:
    """KL by the base's confidence and by context, with a curve for each of these names."""
    by_confidence = {
        name: [((it.low, it.high), it.label, it.tokens, it.mean_kl) for it in pair.kl_by_confidence]
        for name, pair in pairs.items()
        if pair.kl_by_confidence
    }
    by_position = {}
    for name, pair in pairs.items():
        if pair.kl_by_position:
            bins = [(it.context, it.last_context, it.tokens, it.mean_kl) for it in pair.kl_by_position]
            merged = merge_bins(bins, _MOST_CONTEXT_POINTS)
            by_position[name] = [(it[:2], format_contexts(*it[:2]), *it[2:]) for it in merged]
    if by_confidence:
        caption = "On the left the base itself was surprised. On the right it was sure of the true token."
        words = "KL against the base's confidence", caption, "base's probability of the true token"
        yield _draw_curves("kl-by-confidence", *words, by_confidence)
    if by_position:
        caption = (
            "A curve that climbs shows a model that fails on long inputs. A point of few tokens is noisy."
        )
        yield _draw_curves(
            "kl-by-position", "KL against length of context", caption, "tokens of context", by_position
        )


def _draw_curves(
    id: str,
    title: str,
    caption: str,
    across: str,
    curves: Mapping[str, Sequence[tuple[Any, str, int, float]]],
) -> Chart:
    """Each point has its bin's edges, a label, a count of tokens and their mean KL."""
    labels = [label for _, label in sorted({point[:2] for points in curves.values() for point in points})]
    with open_axes(id, size_with_legend(len(curves) * (len(curves) > 1))) as axes:
        lines = [
            axes.plot([labels.index(it[1]) for it in points], [it[3] for it in points], **look)[0]
            for points, look in zip(curves.values(), cycle_looks(), strict=False)
        ]
        axes.set_xticks(range(len(labels)), labels, rotation=35, ha="right", rotation_mode="anchor")
        scale_kl_axis(axes, [point[3] for points in curves.values() for point in points])
        axes.set_xlabel(across)
        if len(curves) > 1:
            # The worst model first, as its curve is the highest.
            add_legend(axes, lines[::-1], list(curves)[::-1])
        svg = save_svg(axes)
    (points, *others) = curves.values()
    rows = [(label, f"{tokens:,}", format_number(kl, 3)) for _, label, tokens, kl in points]
    return Chart(id, title, caption, svg, None if others else Table(rows, (across, "tokens", "mean KL")))


def scale_kl_axis(axes: Axes, kls: Sequence[float]) -> None:
    """A scale from 0, or a logarithmic one if the values span more than a factor of ten."""
    finite = list(filter(isfinite, kls)) or [0]
    lowest, highest = min(finite), max(finite)
    if lowest > 0 and highest > 10 * lowest:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if highest > 1000 * lowest else (1, 3)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set_ylabel("mean KL, nats")


def cycle_looks() -> Iterator[dict[str, Any]]:
    """Curves differ in marker too, for print and for readers who see no colour."""
    for colour, marker in zip(cycle(colours.SERIES), cycle("os^Dv")):
        yield {"color": colour, "marker": marker, "markersize": 5, "linewidth": 1.3}


def size_with_legend(entries: int) -> tuple[float, float]:
    return _WIDTH, _HEIGHT + _HEIGHT_OF_LEGEND_ROW * entries


def add_legend(axes: Axes, lines: Sequence[Any], names: Sequence[str]) -> None:
    """Below the axes, where it covers no curve."""
    axes.figure.legend(lines, names, loc="outside lower center")
