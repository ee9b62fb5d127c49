"""The result of multiple choice."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from ppl.results.values import Interval, json_ready

_ACCURACIES = ("accuracy", "interval", "accuracy_per_byte", "margin", "ties")
_ABOUT = ("signature", "model", "skipped_rows", "cut_documents", "warnings")


@dataclass(frozen=True, slots=True)
class ItemScore:
    """One item. `logprobs`, in nats, and `bytes` have an entry for each choice."""

    # The row's number in the input, from 0.
    index: int
    logprobs: tuple[float, ...]
    bytes: tuple[int, ...]
    answer: int
    id: str | None = None

    @property
    def picked(self) -> int:
        """The likeliest choice. Of equals it is the first, as in lm-eval."""
        return self.logprobs.index(max(self.logprobs))

    @property
    def picked_per_byte(self) -> int:
        per_byte = [logprob / size for logprob, size in zip(self.logprobs, self.bytes, strict=True)]
        return per_byte.index(max(per_byte))

    @property
    def margin(self) -> float:
        """The right choice's log-probability less that of the best wrong one."""
        right = self.logprobs[self.answer]
        wrong = max(logprob for at, logprob in enumerate(self.logprobs) if at != self.answer)
        return 0.0 if right == wrong else right - wrong

    def to_dict(self) -> dict[str, Any]:
        names = ("index", "id", "answer", "picked", "picked_per_byte", "margin", "logprobs", "bytes")
        return {name: json_ready(getattr(self, name)) for name in names}


@dataclass(frozen=True, repr=False)
class Choices:
    """The result of multiple choice: how often the model found the right choice the likeliest."""

    items: Sequence[ItemScore]
    signature: str
    model: str | None = None
    skipped_rows: int = 0
    # The choices that did not fit in one window together with their prompt.
    cut_documents: int = 0
    # For each field of `group_by`, the items of each of its values.
    groups: Mapping[str, Mapping[str, "Choices"]] = field(default_factory=dict)
    warnings: tuple[str, ...] = field(default=(), compare=False)

    @property
    def accuracy(self) -> float:
        return sum(item.picked == item.answer for item in self.items) / len(self.items)

    @property
    def accuracy_per_byte(self) -> float:
        """The accuracy with each log-probability divided by its choice's bytes, so that long choices can win."""
        return sum(item.picked_per_byte == item.answer for item in self.items) / len(self.items)

    @property
    def interval(self) -> Interval:
        """Wilson's 95% interval of `accuracy`."""
        share, spread = self.accuracy, NormalDist().inv_cdf(0.975) ** 2 / len(self.items)
        half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        low, high = ((share + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1))
        return max(0.0, min(low, share)), min(1.0, max(high, share))

    @property
    def margin(self) -> float:
        return sum(item.margin for item in self.items) / len(self.items)

    @property
    def ties(self) -> int:
        """The items in which a wrong choice is exactly as likely as the right one, so that their order decides."""
        return sum(item.margin == 0 for item in self.items)

    def to_dict(self) -> dict[str, Any]:
        """Every field and metric, ready for strict JSON."""
        groups = {
            name: {value: group._get_metrics() for value, group in groups.items()}
            for name, groups in self.groups.items()
        }
        about = {name: json_ready(getattr(self, name)) for name in _ABOUT}
        return (
            self._get_metrics() | about | {"groups": groups, "items": [item.to_dict() for item in self.items]}
        )

    def _get_metrics(self) -> dict[str, Any]:
        return {name: json_ready(getattr(self, name)) for name in _ACCURACIES} | {"count": len(self.items)}

    def __repr__(self) -> str:
        return f"Choices(accuracy={self.accuracy:.4f}, items={len(self.items)}, signature={self.signature!r})"
