"""Figures as they are written for a reader. Losses come in nats."""

import math

LN2 = math.log(2)
NO_FIGURE = "–"


def figure(value: float | None, digits: int = 4) -> str:
    """To at least `digits` significant digits."""
    if value is None or math.isnan(value):
        return NO_FIGURE
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if not value:
        return "0"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def bits(nats: float, places: int = 2) -> str:
    return f"{nats / LN2:,.{places}f}" if abs(nats) < 1e6 else figure(nats / LN2, 3)


def percent(share: float | None) -> str:
    return NO_FIGURE if share is None else figure(100 * share, 3) + "%"


def probability(nll: float) -> str:
    return percent(math.exp(-nll))


def place(rank: int) -> str:
    """Rank 0 is the model's first choice: "1st"."""
    number = rank + 1
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
