"""The result of multiple choice."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from ppl.results.values import Interval, json_ready

_ACCURACIES = ("accuracy", "interval", "accuracy_per_byte", "accuracy_per_character", "margin", "ties")
_ABOUT = ("signature", "model", "reference", "fields", "skipped_rows", "cut_documents", "warnings")
_PICKS = ("picked", "picked_per_byte", "picked_per_character")
_EACH_CHOICE = ("logprobs", "reference_logprobs", "bytes", "characters")


@dataclass(frozen=True, slots=True)
class ItemScore:
    """One item. `logprobs`, in nats, `bytes` and `characters` have an entry for each choice."""

    # The row's number in the input, from 0.
    index: int
    logprobs: tuple[float, ...]
    bytes: tuple[int, ...]
    answer: int
    id: str | None = None
    characters: tuple[int, ...] = ()
    # The right choices after `answer`, if there are several.
    also_right: tuple[int, ...] = ()
    # Whether a tie goes to a wrong choice. It must where the right one comes first by convention.
    loses_ties: bool = field(default=False, compare=False)
    reference_logprobs: tuple[float, ...] | None = None

    @property
    def scores(self) -> tuple[float, ...]:
        """What the choices are ranked by: their log-probabilities, less the reference's if there is one."""
        if self.reference_logprobs is None:
            return self.logprobs
        pairs = zip(self.logprobs, self.reference_logprobs, strict=True)
        return tuple(0.0 if own == theirs else own - theirs for own, theirs in pairs)

    def is_right(self, choice: int) -> bool:
        return choice == self.answer or choice in self.also_right

    @property
    def picked(self) -> int:
        """The choice with the best score. Of equals it is the first, as in lm-eval, unless `loses_ties`."""
        return self._pick([1] * len(self.logprobs))

    @property
    def picked_per_byte(self) -> int:
        return self._pick(self.bytes)

    @property
    def picked_per_character(self) -> int:
        return self._pick(self.characters or self.bytes)

    def _pick(self, lengths: Sequence[int]) -> int:
        scores = [score / max(length, 1) for score, length in zip(self.scores, lengths, strict=True)]
        return max(range(len(scores)), key=lambda at: (scores[at], self.loses_ties and not self.is_right(at)))

    @property
    def margin(self) -> float:
        """The best right choice's score less that of the best wrong one. NaN if all are right."""
        right, wrong = (
            max(
                (score for at, score in enumerate(self.scores) if self.is_right(at) == side), default=math.nan
            )
            for side in (True, False)
        )
        return 0.0 if right == wrong else right - wrong

    def to_dict(self) -> dict[str, Any]:
        names = ("index", "id", "answer", "also_right", *_PICKS, "margin", *_EACH_CHOICE)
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
    # Which of the rows' fields were read as what.
    fields: Mapping[str, str] = field(default_factory=dict, compare=False)
    # The model whose log-probabilities were subtracted.
    reference: str | None = None

    @property
    def accuracy(self) -> float:
        return sum(item.is_right(item.picked) for item in self.items) / len(self.items)

    @property
    def accuracy_per_byte(self) -> float:
        """The accuracy with each log-probability divided by its choice's bytes, so that long choices can win."""
        return sum(item.is_right(item.picked_per_byte) for item in self.items) / len(self.items)

    @property
    def accuracy_per_character(self) -> float:
        """The same by characters, which is lm-eval's `acc_norm`."""
        return sum(item.is_right(item.picked_per_character) for item in self.items) / len(self.items)

    @property
    def interval(self) -> Interval:
        """Wilson's 95% interval of `accuracy`."""
        share, spread = self.accuracy, NormalDist().inv_cdf(0.975) ** 2 / len(self.items)
        half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        low, high = ((share + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1))
        return max(0.0, min(low, share)), min(1.0, max(high, share))

    @property
    def margin(self) -> float:
        margins = [item.margin for item in self.items if len(item.also_right) + 1 < len(item.logprobs)]
        return sum(margins) / len(margins) if margins else math.nan

    @property
    def ties(self) -> int:
        """The items in which a wrong choice has exactly the score of the right one."""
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
