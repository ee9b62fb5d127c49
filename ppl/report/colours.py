"""The scales of colour. They run from light to dark, in blue and orange, which colour-blind readers tell apart."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

INK = "#1b1b1f"
PAPER = "#ffffff"
BASE = "#1c5fa8"
OTHER = "#b04a00"


@dataclass(frozen=True)
class Shade:
    """A background, and the ink that can be read on it."""

    # Its class on the page.
    name: str
    background: str
    ink: str = INK


SURPRISE = (
    Shade("s0", PAPER),
    Shade("s1", "#ffefb0"),
    Shade("s2", "#fdcb5c"),
    Shade("s3", "#f59a2e"),
    Shade("s4", "#bf4d08", PAPER),
    Shade("s5", "#6e2306", PAPER),
)
# The bits at which each shade gives way to the next.
SURPRISE_EDGES = (2, 5, 8, 12, 16)
SURPRISE_LABELS = (
    f"<{SURPRISE_EDGES[0]}",
    *(f"{low}–{high}" for low, high in pairwise(SURPRISE_EDGES)),
    f"≥{SURPRISE_EDGES[-1]}",
)

EVEN = Shade("even", PAPER)
BASE_BETTER = (Shade("b1", "#d3e6f8"), Shade("b2", "#8dbcea"), Shade("b3", BASE, PAPER))
OTHER_BETTER = (Shade("o1", "#fde0bd"), Shade("o2", "#f7ac58"), Shade("o3", OTHER, PAPER))
SHADES = (*SURPRISE, EVEN, *BASE_BETTER, *OTHER_BETTER)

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
