"""Percentiles of a stream of values, in fixed memory."""

import math

import numpy as np

# The bins divide the logarithm of a value's size, and are 0.23% wide.
_LEAST_POWER, _MOST_POWER = -10, 4
_BINS_PER_POWER = 1000
_BINS = (_MOST_POWER - _LEAST_POWER) * _BINS_PER_POWER


class Histogram:
    """Counts values of either sign. The middle bin holds those too small to tell from 0. The extremes are exact."""

    def __init__(self) -> None:
        self._counts = np.zeros(2 * _BINS + 1, np.int64)
        self._least, self._most = math.inf, -math.inf

    def add(self, values: np.ndarray) -> None:
        with np.errstate(divide="ignore"):
            sizes = np.ceil((np.log10(np.abs(values)) - _LEAST_POWER) * _BINS_PER_POWER).clip(0, _BINS)
        np.add.at(self._counts, _BINS + np.copysign(sizes, values).astype(np.int64), 1)
        self._least, self._most = min(self._least, float(values.min())), max(self._most, float(values.max()))

    def merge(self, other: "Histogram") -> None:
        self._counts += other._counts
        self._least, self._most = min(self._least, other._least), max(self._most, other._most)

    def percentile(self, percent: float) -> float:
        """The smallest value that this share of the values does not exceed."""
        return self._value_at(math.ceil(percent * self._counts.sum() / 100) - 1)

    def interpolated_percentile(self, percent: float) -> float:
        """The percentile as numpy and llama.cpp define it, between two neighbouring values."""
        index, share = divmod(percent * int(self._counts.sum() - 1) / 100, 1)
        return (1 - share) * self._value_at(int(index)) + share * self._value_at(int(index) + 1)

    def _value_at(self, index: int) -> float:
        """The value at this index, if all were sorted."""
        if not 0 < index < self._counts.sum() - 1:
            return self._most if index > 0 else self._least
        at = int(np.searchsorted(self._counts.cumsum(), index + 1)) - _BINS
        if not self._counts[_BINS + at + 1 :].any() and math.isinf(self._most):
            return self._most
        middle = math.copysign(10 ** (_LEAST_POWER + (abs(at) - 0.5) / _BINS_PER_POWER), at) if at else 0.0
        return min(max(middle, self._least), self._most)
