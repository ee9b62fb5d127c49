"""The two ways to analyse a run: a reduction over all its tokens, and a score of each whole document."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from ppl.inputs.chunks import Chunk
from ppl.inputs.documents import Document
from ppl.inputs.ledger import Ledger
from ppl.scoring.token_table import TokenTable


class Accumulator:
    """A reduction over the corpus. It sees every scored token once, in no set order, in a resumed run too."""

    # The columns of the token table that it reads. With none, it may get rows that are sums over several tokens.
    needs: frozenset[str] = frozenset()

    def update(self, chunk: Chunk, tokens: TokenTable) -> None:
        """Take in the tokens of some of the chunk's windows. There is at least one."""

    def place(self, ledger: Ledger) -> None:
        """Number any sums by block through the corpus, now that every file's size is known. `merge` follows."""

    def merge(self, other: Self) -> None:
        """Take in the accumulator of another process, at the end of the run."""


class Metric(ABC):
    """A score of one whole document. In a run folder, it becomes a column of documents.parquet."""

    name: str
    # The columns of the token table that it reads.
    needs: frozenset[str]

    @property
    def settings(self) -> Mapping[str, Any]:
        """The options that change its value, as JSON. A run folder refuses other ones."""
        return {}

    @abstractmethod
    def __call__(self, document: Document, tokens: TokenTable) -> float:
        """Score a document. `tokens` has one model's row for each scored token, in order, and at least one row."""


class IsGreedy(Metric):
    """1 if every token was the model's first choice, and otherwise 0."""

    name, needs = "is_greedy", frozenset({"argmax", "token"})

    def __call__(self, document: Document, tokens: TokenTable) -> float:
        return float((tokens["argmax"] == tokens["token"]).all())
