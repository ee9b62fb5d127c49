"""A chunk's token ids and windows, as flat arrays from which batches are gathered."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import chain

import numpy as np

from ppl.core.intervals import BYTES_PER_ID
from ppl.core.protocols import Rules
from ppl.core.utf8 import text_between
from ppl.core.windows import Window, sequence_length
from ppl.errors import PplError, option
from ppl.inputs.chunks import Grouping
from ppl.scoring.counts import Counts
from ppl.tokenizing.ids import Tokenized

NO_PREFIX = -1
_COUNTED_BYTES = 1 << 20


class WindowTable:
    """All the windows of some documents. Their bounds count tokens from the start of the first document."""

    def __init__(self, tokenized: Sequence[Tokenized], rules: Rules, places: Grouping | None = None) -> None:
        """`places` says where the documents lie in their files. Only `targets` needs it."""
        self.documents = [item.document for item in tokenized]
        counts = np.array([len(item.ids) for item in tokenized], np.int64)
        sizes = np.array([document.size for document in self.documents], np.int64)
        self.token_starts = counts.cumsum() - counts
        self._indices = np.array([document.index for document in self.documents], np.int64)
        self._places, self._byte_starts = places, sizes.cumsum() - sizes
        self._is_text = np.array([item.edges is not None for item in tokenized])
        self.ids = _concatenate([item.ids for item in tokenized])
        self._edges = _concatenate([_edges(item) for item in tokenized])
        self._prefix_tails = np.array([item.prefix_tail for item in tokenized], np.int64)
        self._margins = np.array([item.margins or (0, 0) for item in tokenized], np.int64).reshape(-1, 2)
        self.mask = None
        if any(item.mask is not None for item in tokenized):
            masks = [np.ones(len(item.ids), bool) if item.mask is None else item.mask for item in tokenized]
            self.mask = _concatenate(masks)

        # Short documents come in few lengths, and those of one length have the same windows.
        windows_of = cache(partial(_windows, rules))
        listed = [
            windows_of(len(it.ids), _has_prompt(it), _prompt(it), it.bos_rule, it.prefix, it.prefix_tail)
            for it in tokenized
        ]
        owners = np.repeat(np.arange(len(listed)), [len(windows) for windows in listed])
        table = np.column_stack([owners, _concatenate(listed)])
        table[:, 1:4] += self.token_starts[table[:, :1]]
        scored = table[:, 3] - table[:, 2]
        if self.mask is not None:
            scored_before = np.concatenate([[0], self.mask.cumsum()])
            scored = scored_before[table[:, 3]] - scored_before[table[:, 2]]
            table = table[scored > 0]
        self.scored_tokens = int(scored.sum())
        # `owner` is the place of each window's document in `documents`.
        self.owner, self.start, self.first_target, self.stop, self.prefix = table.T
        # How many tokens the model reads in each window.
        self.lengths = self.stop - 1 - self.start + (self.prefix != NO_PREFIX)
        self._tokenized, self._rules = tokenized, rules

    @cached_property
    def counts(self) -> Counts:
        tokenized = self._tokenized
        words = sum(_words(item.document.text) for item in tokenized if len(item.ids))
        bos_rules = sorted({item.bos_rule for item in tokenized if item.bos_rule})
        needed = [
            sequence_length(len(item.ids), item.bos_rule or "never")
            for item in tokenized
            if _has_prompt(item)
        ]
        window = self._rules.for_prompts.window
        cut = sum(length > window for length in needed)
        readings = [item.is_markup for item in tokenized]
        tokens = len(self.ids) - int(self._prefix_tails.sum() + self._margins.sum())
        spelling = readings.count(True), readings.count(False)
        return Counts(tokens, words, len(self), bos_rules, cut, max(needed, default=0), *spelling)

    def settled(self) -> tuple[int, int]:
        """How many windows the rest of a half-tokenized last document cannot change, and the bytes so far."""
        is_settled = (self.owner < len(self.documents) - 1) | (
            self._edges[self.stop + self.owner] < self._edges[-1]
        )
        return int(is_settled.sum()), int(self._byte_starts[-1] + self._edges[-1])

    def beginnings(self) -> np.ndarray:
        """Where each window's first target lies, as a `RankSlice` measures it."""
        return self._byte_starts[self.owner] + self.owner + self._edges[self.first_target + self.owner]

    def digest(self) -> str:
        """A digest of all that decides what the model reads in each window, and which tokens it scores."""
        digest = hashlib.sha256()
        for array in (self.ids, self.start, self.first_target, self.stop, self.prefix):
            digest.update(np.ascontiguousarray(array, np.int64).data)
        digest.update(b"" if self.mask is None else self.mask.tobytes())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.start)

    def check_ids(self, readable: int, predictable: int) -> None:
        """Refuse ids outside the vocabulary. On a GPU they would crash the process, or give NaN much later."""
        limit = min(readable, predictable)
        outside = np.flatnonzero((self.ids < 0) | (self.ids >= limit))
        if len(outside):
            at = outside[0]
            owner = np.searchsorted(self.token_starts, at, side="right") - 1
            raise PplError(
                f"Token id {self.ids[at]} at position {at - self.token_starts[owner] - self._margins[owner, 0]} of "
                f"{self.documents[owner].name} is outside the model's vocabulary (0 to {limit - 1}). "
                "Use the tokenizer that belongs to this model."
            )
        if len(self) and self.prefix.max() >= readable:
            raise PplError(
                f"The prefix token ({self.prefix.max()}) is outside the model's vocabulary (0 to {readable - 1}). "
                f"Use the tokenizer that belongs to this model, or {option('bos', 'never')}."
            )

    def inputs_as_bytes(self, windows: np.ndarray) -> Iterator[bytes]:
        """The ids that the model reads in each window, in int32."""
        ids = self.ids.astype(np.int32, copy=False)
        columns = (self.start, self.stop, self.prefix, self.owner)
        for window, start, stop, prefix, owner in zip(
            windows, *(it[windows].tolist() for it in columns), strict=True
        ):
            if prefix == NO_PREFIX:
                yield ids[start : stop - 1].tobytes()
            elif not self._prefix_tails[owner]:
                yield prefix.to_bytes(4, sys.byteorder) + ids[start : stop - 1].tobytes()
            else:
                yield self.inputs(window[None]).astype(np.int32).tobytes()

    def inputs(self, windows: np.ndarray, width: int | None = None) -> np.ndarray:
        """The windows' inputs, each padded on the right with its own last token, to the longest or to `width`."""
        prefix = self.prefix[windows]
        prefixed = prefix != NO_PREFIX
        at = (self.start[windows] - prefixed)[:, None] + np.arange(width or self.lengths[windows].max())
        inputs = self.ids[np.minimum(at, self.stop[windows, None] - 1)].astype(np.int64)
        inputs[prefixed, 0] = prefix[prefixed]
        for row in np.flatnonzero(prefixed & (self._prefix_tails[self.owner[windows]] > 0)):
            owner = self.owner[windows[row]]
            tail = self.ids[self.token_starts[owner] :][: min(self._prefix_tails[owner], inputs.shape[1] - 1)]
            inputs[row, 1 : 1 + len(tail)] = tail
        return inputs

    def targets(self, windows: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of `TokenTable` that are known before the model runs."""
        assert self._places is not None
        counts = self.stop[windows] - self.first_target[windows]
        window = np.repeat(windows, counts)
        at = np.arange(len(window)) + np.repeat(self.stop[windows] - counts.cumsum(), counts)
        if self.mask is not None:
            window, at = window[self.mask[at]], at[self.mask[at]]
        owner = self.owner[window]
        # Each document has one more edge than it has tokens.
        offset = self._edges[at + owner].astype(np.int64)
        start, prefixed = self.start[window], self.prefix[window] != NO_PREFIX
        first_read = start + prefixed * self._prefix_tails[owner]
        return {
            "window": window,
            "document": self._indices[owner],
            "block": self._places.blocks(owner, offset),
            "tokens": np.ones_like(at),
            "bytes": (self._edges[at + owner + 1] - offset) * self._is_text[owner],
            "position": at - self.token_starts[owner] - self._margins[owner, 0],
            "offset": offset,
            "token": self.ids[at].astype(np.int64),
            "context": at - start + prefixed,
            "window_offset": (self._edges[first_read + owner] * (start > self.token_starts[owner])).astype(
                np.int64
            ),
        }


def _windows(
    rules: Rules,
    count: int,
    has_prompt: bool,
    prompt: int | None,
    bos_rule: str | None,
    prefix: int | None,
    prefix_tail: int,
) -> np.ndarray:
    """A row for each window of one document: its start, first target, stop and prefix token."""
    windows: Iterable[Window] = ()
    rules = rules.for_prompts if has_prompt else rules
    if bos_rule is not None and prompt is not None:
        windows = rules.completion_windows(count, prompt, bos_rule, 1 + prefix_tail)
    elif bos_rule is not None:
        windows = rules.windows(count, bos_rule, 1 + prefix_tail)
    token = NO_PREFIX if prefix is None else prefix
    rows = ((it.start, it.first_target, it.stop, token if it.prefixed else NO_PREFIX) for it in windows)
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 4)


def _prompt(item: Tokenized) -> int | None:
    """How many tokens come before a completion. None for any other kind of document."""
    if item.mask is None or item.document.kind != "completion":
        return None
    return len(item.ids) - int(np.count_nonzero(item.mask))


def _has_prompt(item: Tokenized) -> bool:
    """Whether it is a chat or a completion, as text or as token ids with a mask."""
    return item.mask is not None and item.document.kind != "text" and item.margins is None


def _words(text: bytes) -> int:
    """How many pieces a split on white space gives, empty ends included."""
    if len(text) <= _COUNTED_BYTES:
        # Between two letters, an empty end is a piece too.
        return len(f"a{text.decode()}a".split())
    # A huge text's pieces are not all held at once.
    runs, previous = 0, ""
    for at in range(0, len(text), _COUNTED_BYTES):
        part = text_between(text, at, at + _COUNTED_BYTES)
        runs += len(f"a{part}a".split()) - 1 - (previous.isspace() and part[:1].isspace())
        previous = part[-1:]
    return 1 + runs


def _edges(item: Tokenized) -> np.ndarray:
    if item.edges is not None:
        return item.edges
    places = np.arange(len(item.ids) + 1)
    return BYTES_PER_ID * (places if item.margins is None else (places - item.margins[0]).clip(0))


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    """Join the arrays. A single array is not copied, since it may be that of a huge document."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
