"""The page's charts, as inline SVG. None of a user's text goes into them."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from ppl.report import colours
from ppl.report.model_notes import MOST_BITS, ModelNotes

_GREY = "#55555e"
_STYLE = {
    "figure.figsize": (4.6, 2.7),
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": _GREY,
    "axes.labelcolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e4e4e8",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "ytick.major.size": 0,
    "legend.frameon": False,
}
# The models differ in line and marker too, for print and for readers who see no colour.
_PAIR = (("base", colours.BASE, "-", "o"), ("other", colours.OTHER, "--", "s"))
_ALONE = (("", colours.OTHER, "-", "o"),)


def spread_chart(models: Sequence[ModelNotes]) -> Markup:
    shares = [notes.spread / notes.spread.sum() for notes in models]
    edges = np.arange(MOST_BITS + 2)
    with new_axes("spread") as axes:
        if len(shares) == 1:
            fills = [colours.surprise_shade(bits).background for bits in edges[:-1]]
            axes.bar(edges[:-1] + 0.5, shares[0], 0.84, color=fills, edgecolor=_GREY, linewidth=0.6)
        else:
            for share, (label, colour, line, _) in zip(shares, _PAIR, strict=True):
                axes.stairs(share, edges, color=colour, linestyle=line, linewidth=1.7, label=label)
            axes.legend()
        ticks = range(0, MOST_BITS + 1, 4)
        axes.set_xticks(ticks, [f"{tick}{'+' * (tick == MOST_BITS)}" for tick in ticks])
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.locator_params(axis="y", nbins=5, steps=[1, 2, 5, 10])
        axes.set(xlabel="bits", ylabel="share of the tokens")
        return svg_of(axes)


def context_chart(models: Sequence[ModelNotes], per: str) -> Markup:
    curves, looks = [notes.by_context(per) for notes in models], _PAIR if len(models) == 2 else _ALONE
    with new_axes("context") as axes:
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
            axes.legend()
        return svg_of(axes)


@contextmanager
def new_axes(name: str) -> Iterator[Axes]:
    """Axes that use neither pyplot nor the caller's style. The salt keeps two charts' SVG ids apart."""
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": name}]):
        yield Figure(layout="constrained").subplots()


def svg_of(axes: Axes) -> Markup:
    file = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    drawing = file.getvalue()
    # Inside HTML it needs no prologue or namespaces, and its groups' ids would repeat in the next chart.
    return Markup(re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", drawing[drawing.index("<svg") :]))
