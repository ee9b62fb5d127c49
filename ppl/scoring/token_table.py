"""The token table, which scoring produces and every analysis reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The columns that say which token a row is. Every other column has an entry for each model.
TARGETS = (
    "window",
    "document",
    "block",
    "tokens",
    "bytes",
    "position",
    "offset",
    "token",
    "context",
    "window_offset",
)
# The head computes these together, if any is needed.
STATISTICS = frozenset({"entropy", "rank", "argmax"})
# A token with more context than this no longer counts as at a window's start.
SHORT_CONTEXT = 8
_KEYS = ("window", "document", "block")
_SUMS = ("tokens", "bytes", "nll", "squares")


@dataclass(frozen=True)
class TokenTable:
    """Columns with a row for each scored token. A window's rows are together, in the text's order.

    These say which token a row is:
      window     the window's number in its chunk
      document   the document's index in the input
      block      the block of the corpus in which the token starts
      tokens     1, or in a compacted table the count of tokens that the row stands for
      bytes      the token's share of the document's UTF-8 text; 0 for token ids
      position   the token's index in its document, without the prefix
      offset     where its bytes start in its document
      token      its id
      context    how many tokens the model read before it
      window_offset   where the text that it read starts; 0 if the window begins with the document
    These have the shape (rows, models):
      nll            in nats
      squares        nll²
      entropy, rank  if they are needed
      variance       of log p under the model's own distribution; if it is needed
      argmax         the first choice; if it is needed, or with several models
      kl             KL(first model ‖ this model); with several models
      word_start_mass   the log of the probability that a word starts here; if it is needed
    """

    columns: dict[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __len__(self) -> int:
        return len(self["nll"])

    @classmethod
    def concatenate(cls, tables: Sequence["TokenTable"]) -> "TokenTable":
        tables = [table for table in tables if len(table)]
        if not tables:
            return cls({name: np.zeros(0, int) for name in _KEYS + _SUMS})
        # A run may have been resumed with fewer needs.
        names = (name for name in tables[0].columns if all(name in table for table in tables))
        return cls({name: np.concatenate([table[name] for table in tables]) for name in names})

    def take(self, rows: np.ndarray | slice) -> "TokenTable":
        return TokenTable({name: column[rows] for name, column in self.columns.items()})

    def of_model(self, model: int) -> "TokenTable":
        """One model's table, in which every column is flat."""
        return TokenTable({name: it[:, model] if it.ndim == 2 else it for name, it in self.columns.items()})

    def in_text_order(self) -> "TokenTable":
        return self.take(np.argsort(self["window"], kind="stable"))

    def window_numbers(self) -> np.ndarray:
        return self["window"][run_starts(self["window"])]

    def short_contexts(self) -> np.ndarray:
        """Each row's tokens of context if a window's start left it only a few, and otherwise 0."""
        return np.where((self["window_offset"] > 0) & (self["context"] <= SHORT_CONTEXT), self["context"], 0)

    def sum_by_document(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """One model's loss, tokens and bytes for each document in `indices`, which is sorted."""
        owners = np.searchsorted(indices, self["document"])
        return {name: np.bincount(owners, self[name], len(indices)) for name in ("nll", "tokens", "bytes")}

    def compacted(self, by: Sequence[str] = ("window", "block")) -> "TokenTable":
        """One row of sums for each stretch of tokens that agree in the columns `by`."""
        starts = run_starts(*(self[name] for name in by))
        keys = {name: self[name][starts] for name in _KEYS}
        summed = (*_SUMS, "kl") if "kl" in self else _SUMS
        sums = {
            name: np.add.reduceat(self[name], starts, dtype=float if name == "kl" else None)
            for name in summed
        }
        return TokenTable(keys | sums)


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """The first row, and each row at which any of the keys changes."""
    changed = np.zeros(len(keys[0]), dtype=bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changed)
