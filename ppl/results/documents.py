"""The scores of single documents, and what a filter kept of them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ppl.results.values import Interval, exp, json_ready


@dataclass(frozen=True)
class DocumentScore:
    """One document's summed loss in nats, and its count of scored tokens."""

    index: int
    nll: float
    tokens: int
    id: str | None = None
    # Those that were asked for, by name. Each is None if no token was scored.
    metrics: Mapping[str, float | None] = field(default_factory=dict, hash=False)

    @property
    def perplexity(self) -> float | None:
        return exp(self.nll / self.tokens) if self.tokens else None


@dataclass(frozen=True)
class CompletionScore:
    """A completion's log-probability given its prompt, in nats."""

    logprob: float
    tokens: int
    # Whether every token was the model's first choice.
    is_greedy: bool


@dataclass(frozen=True)
class Filtered:
    """What a filter kept of a corpus. Tokens are those that the run scored."""

    rows: int
    kept_rows: int
    tokens: int
    kept_tokens: int
    # Those with no score or too few tokens, which are dropped before percentiles are taken.
    unscored_rows: int
    measure: str
    # The lowest and the highest score among the kept rows.
    kept_range: Interval | None

    def to_dict(self) -> dict[str, Any]:
        return json_ready(asdict(self))
