"""The colours of both themes. The scales vary in lightness, and use hues that colour-blind readers tell apart."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

INK = "#1b1b1f"
PAPER = "#ffffff"
GREY = "#5c5c66"
LINE = "#e0e0e5"
BASE = "#1c5fa8"
OTHER = "#b04a00"
# For the curves of a chart that has several.
SERIES = (OTHER, "#1d7a5f", "#6b3fa0", INK)
_DARK_PAPER, _DARK_BASE, _DARK_OTHER = "#1e1e23", "#8fc1f5", "#ffa862"


@dataclass(frozen=True)
class Shade:
    """A background in the light theme and in the dark one."""

    # Its class on the page.
    name: str
    background: str
    dark: str
    # Whether it is so far from the paper that its text takes the paper's colour.
    is_strong: bool = False

    @property
    def ink(self) -> str:
        return PAPER if self.is_strong else INK


SURPRISE = (
    Shade("s0", PAPER, _DARK_PAPER),
    Shade("s1", "#ffefb0", "#3b3322"),
    Shade("s2", "#fdcb5c", "#624616"),
    Shade("s3", "#f59a2e", "#935f00"),
    Shade("s4", "#bf4d08", "#f59a2e", True),
    Shade("s5", "#6e2306", "#ffe9a8", True),
)
# The bits at which each shade gives way to the next.
SURPRISE_EDGES = (2, 5, 8, 12, 16)
SURPRISE_LABELS = (
    f"<{SURPRISE_EDGES[0]}",
    *(f"{low}–{high}" for low, high in pairwise(SURPRISE_EDGES)),
    f"≥{SURPRISE_EDGES[-1]}",
)

EVEN = Shade("even", PAPER, _DARK_PAPER)
BASE_BETTER = (
    Shade("b1", "#d3e6f8", "#1f3854"),
    Shade("b2", "#8dbcea", "#265f9e"),
    Shade("b3", BASE, _DARK_BASE, True),
)
OTHER_BETTER = (
    Shade("o1", "#fde0bd", "#4d331a"),
    Shade("o2", "#f7ac58", "#914c0c"),
    Shade("o3", OTHER, _DARK_OTHER, True),
)
SHADES = (*SURPRISE, EVEN, *BASE_BETTER, *OTHER_BETTER)
# A page's CSS variables, each light and dark. A chart that is drawn in these light colours follows the theme.
THEMES = {
    "ink": (INK, "#f0f0f3"),
    "paper": (PAPER, _DARK_PAPER),
    "desk": ("#f6f6f4", "#141417"),
    "grey": (GREY, "#a9a9b4"),
    "line": (LINE, "#3a3a42"),
    "base": (BASE, _DARK_BASE),
    "other": (OTHER, _DARK_OTHER),
    "green": (SERIES[1], "#5fd0aa"),
    "purple": (SERIES[2], "#c3a2f0"),
} | {shade.name: (shade.background, shade.dark) for shade in SHADES}

_GAP_STEPS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def shade_surprise(bits: float) -> Shade:
    return SURPRISE[bisect_right(SURPRISE_EDGES, bits)]


def choose_gap_edges(gaps: Iterable[float]) -> tuple[float, ...]:
    """The shades' edges for these gaps: a quantized copy differs far less than another model does."""
    typical = median([abs(gap) for gap in gaps] or [0.0])
    step = _GAP_STEPS[max(bisect_right(_GAP_STEPS, typical) - 1, 0)]
    return step, 3 * step, 8 * step


def shade_gap(edges: Sequence[float], gap: float) -> Shade:
    """The shade for the bits that the other model loses against the base."""
    level = bisect_right(edges, abs(gap))
    return (BASE_BETTER if gap > 0 else OTHER_BETTER)[level - 1] if level else EVEN
