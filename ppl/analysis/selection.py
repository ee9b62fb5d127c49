"""Which rows have a score in a range, over the whole corpus or within each group."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ppl.errors import PplError, option

MEASURES = ("perplexity", "loss", "bits-per-byte")


@dataclass(frozen=True)
class Range:
    """A range of percentiles or of values. Both ends belong to it."""

    low: float
    high: float
    are_percentiles: bool

    @classmethod
    def parse(cls, percentiles: str | None, values: str | None) -> "Range":
        """Parse LOW:HIGH, in which either end may be left out."""
        if (percentiles is None) == (values is None):
            raise PplError(
                f"Say which rows to keep with one of {option('keep', '20:80')}, in percentiles, "
                f"and {option('keep_values', '10:200')}."
            )
        least, most = (0, 100) if values is None else (-math.inf, math.inf)
        given = percentiles if values is None else values
        try:
            first, last = ends = [
                end.strip().removesuffix("%" if values is None else "") for end in str(given).split(":")
            ]
            low, high = float(first or least), float(last or most)
        except ValueError:
            low = high = math.nan
        if not least <= low <= high <= most:
            name, what = (
                ("keep", "percentiles from 0 to 100") if values is None else ("keep_values", "numbers")
            )
            raise PplError(
                f'{option(name)} takes two {what} with the lower first, as in 20:80 or :80, and not "{given}".'
            )
        if values is None and "%" not in str(given) and 0 < max(float(end or 0) for end in ends) <= 1:
            scaled = ":".join(end and f"{100 * float(end):g}" for end in ends)
            marked = ":".join(end and f"{end}%" for end in ends)
            raise PplError(
                f'{option("keep")} takes percentiles from 0 to 100, and "{given}" looks like fractions. '
                f"For those, write {scaled}. For percentiles this small, write {marked}."
            )
        return cls(low, high, values is None)

    def holds(self, scores: np.ndarray) -> np.ndarray:
        low, high = self.low, self.high
        if self.are_percentiles and len(scores):
            # The nearest scores within the range keep the same rows as interpolated percentiles, and may be
            # infinite. Fractions, since in floats the 7th percentile of 101 rows lies just past row 7.
            first, last = (Fraction(str(end)) * (len(scores) - 1) / 100 for end in (low, high))
            ranks = [math.ceil(first), math.floor(last)]
            if ranks[0] > ranks[1]:
                # The range falls between two rows. The nearer is kept, or both if they are equally near.
                ranks = [math.ceil((first + last - 1) / 2), math.floor((first + last + 1) / 2)]
            low, high = np.sort(scores)[ranks]
        return (scores >= low) & (scores <= high)


def measured(measure: str, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Each row's score, or NaN if it has none. `columns` has the rows' nll, tokens, bytes and metrics."""
    if measure not in MEASURES:
        return columns[measure].copy()
    count = columns["bytes"] * math.log(2) if measure == "bits-per-byte" else columns["tokens"]
    scores = np.divide(columns["nll"], count, out=np.full(len(count), np.nan), where=count > 0)
    with np.errstate(over="ignore"):
        return np.exp(scores, out=scores) if measure == "perplexity" else scores


def selected(scores: np.ndarray, groups: np.ndarray, wanted: Range) -> np.ndarray:
    """A flag for each row. One without a score is not kept, and moves no percentile."""
    kept = np.zeros(len(scores), bool)
    for rows in np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1]):
        members = rows[~np.isnan(scores[rows])]
        kept[members] = wanted.holds(scores[members])
    return kept
