"""The scores of single tokens and words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from ppl.results.corpus import Result
from ppl.results.values import exp


@dataclass(frozen=True)
class TokenScore:
    """One token. Its scores are None if it is not scored, as a document's first often is not."""

    # Where several tokens make one character, the last of them gets it and the others get no text.
    text: str
    id: int
    logprob: float | None = None
    entropy: float | None = None
    rank: int | None = None
    first_choice: str | None = None
    # In characters, so that `text` is document[start:end]. Token ids have no text to count in.
    start: int | None = None
    end: int | None = None

    @property
    def probability(self) -> float | None:
        return None if self.logprob is None else exp(self.logprob)

    @property
    def bits(self) -> float | None:
        return None if self.logprob is None else abs(self.logprob) / math.log(2)


@dataclass(frozen=True)
class TokenScores(Sequence[TokenScore]):
    """A sequence of a text's tokens, whose texts join to the text. Each field is also there as a list."""

    tokens: tuple[TokenScore, ...]
    result: Result

    @overload
    def __getitem__(self, at: int) -> TokenScore: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[TokenScore]: ...
    def __getitem__(self, at: int | slice) -> TokenScore | Sequence[TokenScore]:
        return self.tokens[at]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def text(self) -> list[str]:
        return [token.text for token in self.tokens]

    @property
    def logprob(self) -> list[float | None]:
        return [token.logprob for token in self.tokens]

    @property
    def entropy(self) -> list[float | None]:
        return [token.entropy for token in self.tokens]

    @property
    def rank(self) -> list[int | None]:
        return [token.rank for token in self.tokens]

    @property
    def first_choice(self) -> list[str | None]:
        return [token.first_choice for token in self.tokens]

    @property
    def start(self) -> list[int | None]:
        return [token.start for token in self.tokens]

    @property
    def end(self) -> list[int | None]:
        return [token.end for token in self.tokens]


@dataclass(frozen=True, slots=True)
class WordScore:
    """One word, and its log-probability in nats given the text before it."""

    # The document's index in the input.
    document: int
    word: str
    # In characters, so that `word` is text[start:end].
    start: int
    end: int
    logprob: float
    # How many tokens it takes, those of the white space before it included.
    tokens: int
    # The document's id.
    id: str | None = None
    # With `join_by`, the cells of the word's row. A word that has no probability of its own then has NaN.
    row: Mapping[str, Any] | None = field(default=None, hash=False)

    @property
    def bits(self) -> float:
        return abs(self.logprob) / math.log(2)
