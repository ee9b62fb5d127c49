"""The pages' charts, as inline SVG."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import (
    NullLocator,
    PercentFormatter,
)

from ppl.report import colours
from ppl.report.html.notes import MOST_BITS, ModelNotes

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
