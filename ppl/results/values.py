"""The arithmetic and the conversions that all results share."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Interval = tuple[float, float]

_From = TypeVar("_From")
_To = TypeVar("_To")


def exp(value: float) -> float:
    """The exponential, which is infinite and not an error past the largest float."""
    try:
        return math.exp(value)
    except OverflowError:
        return math.inf


def each_group(
    convert: Callable[[_From], _To], groups: Mapping[str, Mapping[str, _From]] | None
) -> dict[str, dict[str, _To]] | None:
    """The same fields and values, with each group converted."""
    if groups is None:
        return None
    return {name: {value: convert(it) for value, it in by_value.items()} for name, by_value in groups.items()}


def mean(values: list[Any]) -> float | None:
    """The mean, or None unless every value is there."""
    return sum(values) / len(values) if values and None not in values else None


def binary_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return (
        f"{size / 1024**power:.{2 if power > 2 else 1}f} {'KMGT'[power - 1]}iB" if power else f"{size} bytes"
    )


def json_ready(value: Any) -> Any:
    """The value for strict JSON, which has no infinity: that is spelled out, and NaN is None."""
    if isinstance(value, Mapping):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [json_ready(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
