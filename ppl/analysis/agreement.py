"""How far two models' predictions lie apart, in fixed memory."""

import numpy as np

PERCENTILES = (50, 90, 99, 99.9, 100)
# Percentiles come from a histogram over the logarithm of KL, whose bins are 0.23% wide.
_LEAST_POWER, _MOST_POWER = -10, 4
_BINS_PER_POWER = 1000
_BINS = (_MOST_POWER - _LEAST_POWER) * _BINS_PER_POWER


class Agreement:
    """How often two models make the same first choice, and the percentiles of their KL."""

    def __init__(self) -> None:
        self._tokens = self._agreeing = 0
        self._largest = 0.0
        # The first bin stands for 0.
        self._histogram = np.zeros(_BINS + 1, np.int64)

    def add(self, kl: np.ndarray, agrees: np.ndarray) -> None:
        kl = kl.astype(np.float64)
        self._tokens += len(kl)
        self._agreeing += int(np.count_nonzero(agrees))
        self._largest = max(self._largest, float(kl.max()))
        with np.errstate(divide="ignore"):
            bins = np.ceil((np.log10(kl) - _LEAST_POWER) * _BINS_PER_POWER).clip(0, _BINS)
        self._histogram += np.bincount(bins.astype(np.int64), minlength=_BINS + 1)

    def merge(self, other: "Agreement") -> None:
        self._tokens += other._tokens
        self._agreeing += other._agreeing
        self._largest = max(self._largest, other._largest)
        self._histogram += other._histogram

    @property
    def top1(self) -> float:
        return self._agreeing / self._tokens

    @property
    def kl_percentiles(self) -> dict[str, float]:
        return {f"{percent:g}": self._percentile(percent) for percent in PERCENTILES}

    def _percentile(self, percent: float) -> float:
        """The smallest KL that this share of the tokens does not exceed."""
        at = int(np.searchsorted(self._histogram.cumsum(), percent * self._tokens / 100))
        if not self._histogram[at + 1 :].any():
            return self._largest
        return 10 ** (_LEAST_POWER + (at - 0.5) / _BINS_PER_POWER) if at else 0.0
