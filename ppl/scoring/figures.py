"""The table that scoring produces, and its running totals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ppl.core.intervals import BlockSums, exp

_KEYS = ("window", "document", "block")
_SUMS = ("tokens", "bytes", "nll", "squares")


@dataclass(frozen=True)
class Scores:
    """Columns with a row for each scored token. A window's rows are together, in the text's order.

    Always there:
      window     the window's number in its unit
      document   the document's index in the input
      block      the block of the corpus in which the token starts
      tokens     1
      bytes      the token's share of the document's UTF-8 text; 0 for token ids
      nll        in nats
      squares    nll²
    Unless compacted:
      position   the token's index in its document, without the prefix
      offset     where its bytes start in its document
      token      its id
      context    how many tokens the model read before it
    With statistics: entropy, rank, argmax, and misses (whether argmax is another token).
    For a pair of models: kl, argmax, and the base model's figures as base_nll, base_argmax and so on.
    """

    columns: dict[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self["nll"])

    @classmethod
    def empty(cls) -> "Scores":
        return cls(
            {name: np.zeros(0, float if name in ("nll", "squares") else int) for name in _KEYS + _SUMS}
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Scores"]) -> "Scores":
        parts = [part for part in parts if len(part)]
        if not parts:
            return cls.empty()
        return cls({name: np.concatenate([part[name] for part in parts]) for name in parts[0].columns})

    def take(self, rows: np.ndarray | slice) -> "Scores":
        return Scores({name: column[rows] for name, column in self.columns.items()})

    def in_text_order(self) -> "Scores":
        return self.take(np.argsort(self["window"], kind="stable"))

    def compacted(self) -> "Scores":
        """One row of sums for each run of tokens in the same window and block."""
        if not len(self):
            return self
        starts = run_starts(self["window"], self["block"])
        keys = {name: self[name][starts] for name in _KEYS}
        return Scores(keys | {name: np.add.reduceat(self[name], starts) for name in _SUMS})

    def of_base(self) -> "Scores":
        """A pair's rows, as the base model alone would have given them."""
        if not len(self):
            return self
        own = {name: column for name, column in self.columns.items() if name not in ("kl", "misses")}
        for name in [name for name in own if name.startswith("base_")]:
            own[name.removeprefix("base_")] = own.pop(name)
        return Scores(own | {"squares": np.square(own["nll"])})


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """The rows at which any of the keys changes, and the first."""
    changed = np.zeros(len(keys[0]), dtype=bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changed)


@dataclass
class Tally:
    """Float64 totals. Tallies of any split of the rows add up to that of the whole."""

    nll: float = 0.0
    squares: float = 0.0
    tokens: int = 0
    bytes: int = 0
    blocks: BlockSums = field(default_factory=BlockSums)

    def add(self, scores: Scores) -> None:
        self.nll += float(scores["nll"].sum())
        self.squares += float(scores["squares"].sum())
        self.tokens += int(scores["tokens"].sum())
        self.bytes += int(scores["bytes"].sum())
        self.blocks.add(scores["block"], scores["nll"], scores["tokens"], scores["bytes"])

    def merge(self, other: "Tally") -> None:
        self.nll += other.nll
        self.squares += other.squares
        self.tokens += other.tokens
        self.bytes += other.bytes
        self.blocks.merge(other.blocks)

    def llama_cpp_error(self) -> float | None:
        """One standard error of the perplexity, if tokens were independent."""
        if self.tokens < 2 or not math.isfinite(self.squares):
            return None
        mean = self.nll / self.tokens
        variance = self.squares / self.tokens - mean * mean
        return exp(mean) * math.sqrt(variance / (self.tokens - 1)) if variance > 0 else 0.0
