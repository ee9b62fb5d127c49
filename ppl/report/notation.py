"""Figures as they are written for a reader. Losses come in nats."""

import math
from collections.abc import Callable

from ppl.results import Interval

LN2 = math.log(2)
NO_FIGURE = "–"
_LEAST_PERCENTAGE = 1e-5
_LARGE_NUMBERS = ((1e12, "trillion"), (1e9, "billion"), (1e6, "million"))


def figure(value: float | None, digits: int = 4) -> str:
    """To at least `digits` significant digits."""
    if value is None or math.isnan(value):
        return NO_FIGURE
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if not value:
        return "0"
    scientific = f"{value:.{digits - 1}e}"
    if not 1e-4 <= abs(value) < 1e9:
        return scientific
    # The exponent after rounding, so that 99.999 gives 100.0 and not 100.00.
    exponent = int(scientific.partition("e")[2])
    return f"{value:,.{max(digits - 1 - exponent, 0)}f}"


def fixed(value: float | None) -> str:
    """To four decimal places, so that a column lines up."""
    return NO_FIGURE if value is None else f"{value:.4f}" if value < 1e9 else f"{value:.4e}"


def interval(bounds: Interval | None, write: Callable[[float], str] = fixed) -> str:
    return NO_FIGURE if bounds is None else " to ".join(map(write, bounds))


def ratio(value: float) -> str:
    """With enough digits to show how far it is from 1."""
    return figure(value, 4 + _nines(value))


def bits(nats: float) -> str:
    return f"{nats / LN2:,.2f}" if abs(nats) < 1e6 else gap(nats)


def gap(nats: float) -> str:
    """In bits. Between a model and its quantized copy it can be very small."""
    return figure(nats / LN2, 3)


def signed_gap(nats: float) -> str:
    return "+" * (nats > 0) + gap(nats)


def percent(share: float | None) -> str:
    """A share that would take many zeros is given as odds: "1 in 35 million"."""
    if share is None:
        return NO_FIGURE
    if not 0 < share < _LEAST_PERCENTAGE:
        return figure(100 * share, max(_nines(share) + 1, 3)) + "%"
    odds = float(f"{1 / max(share, 1e-300):.3g}")
    if odds >= 1e15:
        return f"1 in 10^{round(-math.log10(share))}"
    size, name = next(((size, name) for size, name in _LARGE_NUMBERS if odds >= size), (1, ""))
    return f"1 in {odds / size:,g} {name}".rstrip()


def probability(nll: float) -> str:
    return percent(math.exp(-nll))


def place(rank: int) -> str:
    """Rank 0 is the model's first choice: "1st"."""
    number = rank + 1
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _nines(value: float) -> int:
    """In how many decimal places a value agrees with 1, up to five, beyond which float32 is noise."""
    distance = abs(value - 1)
    return min(math.floor(-math.log10(distance)), 5) if 0 < distance < 1 else 0
