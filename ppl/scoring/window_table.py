"""A unit's token ids and windows, as flat arrays from which batches are gathered."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from ppl.core.intervals import BLOCK_BYTES, BYTES_PER_ID
from ppl.core.windows import Window
from ppl.errors import PplError
from ppl.inputs.documents import Document

NO_PREFIX = -1


@dataclass(frozen=True, slots=True)
class Tokenized:
    """One document, ready to score. Its tokens leave out the prefix."""

    document: Document
    ids: np.ndarray
    windows: Iterable[Window]
    prefix: int | None = None
    # The bytes at which the tokens start, and then the last one's end. None for token ids.
    edges: np.ndarray | None = None
    mask: np.ndarray | None = None


@dataclass
class Facts:
    """What a result needs to know of the tokenized text, beyond the scores."""

    tokens: int = 0
    words: int = 0
    windows: int = 0
    bos_rules: list[str] = field(default_factory=list)

    def merge(self, other: "Facts") -> None:
        self.tokens += other.tokens
        self.words += other.words
        self.windows += other.windows
        self.bos_rules = sorted({*self.bos_rules, *other.bos_rules})


class Plan:
    """Window bounds count tokens from the start of the first document."""

    def __init__(self, tokenized: Sequence[Tokenized], corpus_start: int = 0) -> None:
        self.documents = [item.document for item in tokenized]
        counts = np.array([len(item.ids) for item in tokenized], np.int64)
        sizes = np.array([document.size for document in self.documents], np.int64)
        self.token_starts = counts.cumsum() - counts
        self._indices = np.array([document.index for document in self.documents], np.int64)
        self._byte_starts = corpus_start + sizes.cumsum() - sizes
        self._is_text = np.array([item.edges is not None for item in tokenized])
        self.ids = _concatenate([item.ids for item in tokenized])
        self._edges = _concatenate([_edges(item) for item in tokenized])
        self.mask = None
        if any(item.mask is not None for item in tokenized):
            masks = [np.ones(len(item.ids), bool) if item.mask is None else item.mask for item in tokenized]
            self.mask = _concatenate(masks)

        listed = (
            (owner, window.start, window.first_target, window.stop, _prefix(item, window))
            for owner, item in enumerate(tokenized)
            for window in item.windows
        )
        table = np.fromiter(chain.from_iterable(listed), np.int64).reshape(-1, 5)
        table[:, 1:4] += self.token_starts[table[:, :1]]
        if self.mask is not None:
            scored_before = np.concatenate([[0], self.mask.cumsum()])
            table = table[scored_before[table[:, 3]] > scored_before[table[:, 2]]]
        self.owner, self.start, self.first_target, self.stop, self.prefix = table.T
        # How many tokens the model reads in each window.
        self.lengths = self.stop - 1 - self.start + (self.prefix != NO_PREFIX)
        # A window may take its forward pass from an earlier one with the same input.
        self.source = np.arange(len(table))

    def __len__(self) -> int:
        return len(self.start)

    def check_ids(self, readable: int, predictable: int) -> None:
        """On a GPU, a bad id would crash the process or give NaN far from its cause."""
        limit = min(readable, predictable)
        outside = np.flatnonzero((self.ids < 0) | (self.ids >= limit))
        if len(outside):
            at = outside[0]
            owner = np.searchsorted(self.token_starts, at, side="right") - 1
            raise PplError(
                f"Token id {self.ids[at]} at position {at - self.token_starts[owner]} of "
                f"{self.documents[owner].name} is outside the model's vocabulary (0 to {limit - 1}). "
                "Use the tokenizer that belongs to this model."
            )
        if len(self) and self.prefix.max() >= readable:
            raise PplError(
                f"The prefix token ({self.prefix.max()}) is outside the model's vocabulary (0 to {readable - 1}). "
                'Use the tokenizer that belongs to this model, or bos "never".'
            )

    def inputs(self, windows: np.ndarray) -> np.ndarray:
        """The windows' inputs, (windows, longest), each padded on the right with its own last token."""
        prefix = self.prefix[windows]
        prefixed = prefix != NO_PREFIX
        at = (self.start[windows] - prefixed)[:, None] + np.arange(self.lengths[windows].max())
        inputs = self.ids[np.minimum(at, self.stop[windows, None] - 1)].astype(np.int64)
        inputs[prefixed, 0] = prefix[prefixed]
        return inputs

    def targets(self, windows: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of `Scores` that are known before the model runs."""
        counts = self.stop[windows] - self.first_target[windows]
        window = np.repeat(windows, counts)
        at = np.arange(len(window)) + np.repeat(self.stop[windows] - counts.cumsum(), counts)
        if self.mask is not None:
            window, at = window[self.mask[at]], at[self.mask[at]]
        owner = self.owner[window]
        # Each document has one more edge than it has tokens.
        offset = self._edges[at + owner]
        return {
            "window": window,
            "document": self._indices[owner],
            "block": (self._byte_starts[owner] + offset) // BLOCK_BYTES,
            "tokens": np.ones_like(at),
            "bytes": (self._edges[at + owner + 1] - offset) * self._is_text[owner],
            "position": at - self.token_starts[owner],
            "offset": offset,
            "token": self.ids[at].astype(np.int64),
            "context": at - self.start[window] + (self.prefix[window] != NO_PREFIX),
        }


def _prefix(item: Tokenized, window: Window) -> int:
    return item.prefix if window.prefixed and item.prefix is not None else NO_PREFIX


def _edges(item: Tokenized) -> np.ndarray:
    return BYTES_PER_ID * np.arange(len(item.ids) + 1) if item.edges is None else item.edges


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    """Spares a lone huge document its copy."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
